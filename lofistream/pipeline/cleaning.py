"""Leaving out the rows of arrays that lack a value. A table drops its own as it is read."""

from lofistream.data.generators.base import Generated
from lofistream.data.labels import WholeLabels
from lofistream.data.selection import Without
from lofistream.data.source import Source
from lofistream.data.tables.rows import TableRows
from lofistream.data.wrappers import Named
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.sums.rows import BadRows


def drop_bad_rows(source: Source, name: str, runner: Runner) -> Source:
    """`source` without the rows that hold NaN or infinity in one array."""
    if source.fields[name].dtype.kind != "f" or isinstance(source, Generated | TableRows):
        return source
    work = Pass((BadRows(name),), check_values=False)
    (bad,) = run_once(
        Features(source.only(name)), work, runner, step=f"scanning {name} for bad rows"
    )
    if len(bad) == source.rows:
        raise InputError(
            f"Every row of {name} holds NaN or infinity, so none is left. Clean the data."
        )
    return Without(source, bad) if len(bad) else source


def clean_labels(source: Source, runner: Runner, *, drop: bool) -> Source:
    """With its labels in the type that they were stored as, and with `drop`, none missing."""
    if isinstance(source, Named) and source.base.fields["y"].dtype.kind == "f":
        return source.over_fewer(clean_labels(source.base, runner, drop=drop))
    kept = drop_bad_rows(source, "y", runner) if drop else source
    return WholeLabels(kept) if source.whole_labels else kept
