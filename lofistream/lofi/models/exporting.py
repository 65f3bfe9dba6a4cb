"""Writing what a model computes for each row, to a store or a CSV file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lofistream.data.csv_output import DELIMITERS, claim_csv, write_csv
from lofistream.data.files.formats import kind_by_name
from lofistream.data.places import is_url, place, remove
from lofistream.data.source import Zip
from lofistream.data.stores import open_arrays
from lofistream.data.writing import claim_output, output_path
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import write_once
from lofistream.errors import InputError
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.outputs import Predictions


def export_predictions(
    scores: Features, intake: Intake, identifier: str | None, out: str | Path, execution: Execution
) -> int:
    """With probabilities too, if the features have them."""
    labels, header, facts = intake.labels, ["prediction"], {}
    if (count := labels.predicted.width) > 1:
        header = [f"prediction_{name}" for name in intake.schema.labels or range(count)]
    work = Pass(maps=(Predictions(labels),), writes=("prediction",))
    if "probability" in scores.fields:
        work = replace(work, writes=("prediction", "probability"))
        facts["classes"] = labels.answers.tolist()
        header += [f"probability_{name}" for name in facts["classes"]]
    return _export(scores, work, header, identifier, out, execution, **facts)


def export_features(
    features: Features, identifier: str | None, out: str | Path, execution: Execution
) -> int:
    header = [f"feature_{index}" for index in range(features.fields["x"].width)]
    return _export(features, Pass(writes=("x",)), header, identifier, out, execution)


def _export(
    features: Features,
    work: Pass,
    header: list[str],
    identifier: str | None,
    out: str | Path,
    execution: Execution,
    **facts: Any,
) -> int:
    """`header` names the columns of `work.writes`. A CSV file is made from a store beside it.

    `facts` go into a store's mark.
    """
    _check_output(out, features.source.locations())
    kind = "prediction" if "prediction" in work.writes else "transformed"
    if "id" in features.fields:
        work, header = replace(work, writes=("id", *work.writes)), [identifier or "file", *header]
    table = claim_csv(out, header) if _suffix(out) in DELIMITERS else None
    at = table.with_name(f".{table.name}.zarr") if table else out
    store = claim_output(at, kind, ("id", "probability", *work.writes))
    compress = kind == "prediction" and not table
    with execution.runner(features.source.device) as runner:
        write_once(features, work, runner, store, kind, "predicting", compress=compress, **facts)
        if table:
            runner.progress.step(f"writing {table}")
            try:
                write_csv(Zip(*open_arrays(str(store), {n: n for n in work.writes})), header, table)
            finally:
                remove(store)
    return features.rows


def _check_output(out: str | Path, inputs: list[str]) -> None:
    if kind_by_name(str(out)) not in (None, "zarr") and _suffix(out) not in DELIMITERS:
        raise InputError(f"Cannot write {out} in that format. End its name in .csv, .tsv or .zarr.")
    path = output_path(out)
    if any(f"{at if is_url(at) else place(at)}/".startswith(f"{path}/") for at in inputs):
        raise InputError(f"{path} is the data that is being read. Choose another path.")


def _suffix(out: str | Path) -> str:
    return Path(str(out)).suffix.lower()
