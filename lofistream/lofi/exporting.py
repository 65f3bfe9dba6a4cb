"""Writing what a model computes for each row, to a store or a CSV file."""

from dataclasses import replace
from pathlib import Path

from lofistream.data.csv_output import DELIMITERS, claim_csv, write_csv
from lofistream.data.places import entries, remove
from lofistream.data.source import Zip
from lofistream.data.stores import COMMIT, finished_mark, open_arrays
from lofistream.data.writing import claim_output, output_path
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import write_once


def export(
    features: Features,
    work: Pass,
    header: list[str],
    identifier: str | None,
    out: str | Path,
    execution: Execution,
) -> int:
    """`header` names the columns of `work.writes`. A CSV file is made from a store beside it."""
    kind = "prediction" if "prediction" in work.writes else "transformed"
    if "id" in features.fields:
        work, header = replace(work, writes=("id", *work.writes)), [identifier or "file", *header]
    as_csv = Path(str(out)).suffix.lower() in DELIMITERS
    table = claim_csv(out, header) if as_csv else None
    store = _claim(table.with_name(f".{table.name}.zarr") if table else out, kind, work)
    compress = kind == "prediction" and not table
    with execution.runner(features.source.device) as runner:
        write_once(features, work, runner, store, kind, "predicting", compress=compress)
        if table:
            runner.progress.step(f"writing {table}")
            try:
                write_csv(Zip(*open_arrays(str(store), {n: n for n in work.writes})), header, table)
            finally:
                remove(store)
    return features.rows


def _claim(out: str | Path, kind: str, work: Pass) -> Path:
    """Earlier output of this kind is replaced, unless something has been added to it."""
    path, ours = output_path(out), {"zarr.json", COMMIT, "id", *work.writes}
    if finished_mark(path).get("kind") == kind and {e.name for e in entries(path)} <= ours:
        return path
    return claim_output(out)
