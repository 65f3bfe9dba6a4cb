"""The user's files -> a data set."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import Fields
from lofistream.data.labels import Label
from lofistream.data.reading import Files
from lofistream.data.schema import Schema, lookalikes, row_numbers
from lofistream.data.selection import split_rows
from lofistream.data.source import Source
from lofistream.data.stores import finished_mark, open_arrays
from lofistream.data.writing import Draft, claim_output, output_path
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import check_like, open_data, open_path
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import write_once
from lofistream.errors import InputError
from lofistream.lofi.labelling import MOST_CLASSES, distinct_labels
from lofistream.naming import split_seed
from lofistream.pipeline.drafts import load_files
from lofistream.pipeline.job import drop_bad_rows, held_out_whole


@dataclass(frozen=True)
class Ingested:
    stores: dict[str, int]  # the rows of each
    fields: Fields
    schema: Schema
    classes: list[Label]  # none for regression
    notes: tuple[str, ...]


def ingest(
    source: str | Path,
    store: str | Path,
    *,
    labelled: bool | None = None,
    test_fraction: float | None = None,
    test_store: str | Path | None = None,
    seed: int = 0,
    like: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> Ingested:
    """Write the rows of a file, a folder or a recipe to a new data set. Run again, it resumes.

    `options` are those of docs/ingest.md, such as y="species", and of `Execution`; `set` overrides
    a recipe's keys. With `test_fraction`, that share of the rows goes to `test_store`, which is
    by default named after `store`. `like` is an earlier store, whose encoding is used.
    """
    where = {key: options.pop(key) for key in Execution.__dataclass_fields__ if key in options}
    execution, files = Execution(**where), load_files(source, {**(set or {}), **options})
    stores = _stores(store, test_fraction, test_store)
    # Of a split that was cut short, one store may be finished already.
    finished = {role: finished_mark(path).get("split") for role, path in stores.items()}
    kept = {} if all(finished.values()) else {r: name for r, name in finished.items() if name}
    for role in stores.keys() - kept.keys():
        claim_output(stores[role])
    with execution.runner() as runner:
        split = (
            (test_fraction, split_seed(seed, "rows", "test fraction")) if test_fraction else None
        )
        opened, rows = _open(files, labelled, like, split, runner)
        parts: Mapping[str, Source] = split_rows(rows, *split) if split else {"train": rows}
        for role, part in parts.items():
            facts = {"split": part.fingerprint()} if len(parts) > 1 else {}
            if role not in kept or kept[role] != facts.get("split"):
                _write(part, opened.schema, claim_output(stores[role]), runner, facts)
        classes = _classes(stores["train"], rows.fields, opened.schema, runner)
        tested = _classes(stores["test"], rows.fields, opened.schema, runner) if split else []
        doubts = row_numbers(opened.schema) + held_out_whole(tested * bool(classes), classes)
    lost = [f"Dropped {opened.rows - rows.rows:,} row(s) with NaN or infinity."]
    notes = (
        *opened.notes,
        *lost * (rows is not opened),
        *lookalikes(classes, "The label"),
        *doubts,
    )
    counts = {str(stores[role]): part.rows for role, part in parts.items()}
    return Ingested(counts, rows.fields, opened.schema, classes, notes)


def _stores(store: str | Path, fraction: float | None, test: str | Path | None) -> dict[str, Path]:
    path = output_path(store)
    if fraction is None:
        if test:
            raise InputError("--test-store needs --test-fraction, to say how many rows it gets.")
        return {"train": path}
    if not 0 < fraction < 1:
        raise InputError(f"--test-fraction must lie between 0 and 1, as 0.2, not {fraction:g}.")
    other = output_path(test or path.with_name(f"{path.name.removesuffix('.zarr')}-test.zarr"))
    if other == path or path in other.parents or other in path.parents:
        raise InputError("--test-store must lie apart from the training store. Give another path.")
    return {"train": path, "test": other}


def _open(
    files: Files,
    labelled: bool | None,
    like: str | Path | None,
    split: tuple[float, int] | None,
    runner: Runner,
) -> tuple[Source, Source]:
    """The rows as they were opened, and without those that are to be dropped."""
    if like:
        model = open_data(like, y=None)
        shape = model.fields["x"].shape
        opened = open_path(files, runner, labelled=labelled, like=model.schema, shape=shape)
        check_like(opened, model.schema, shape, files.source)
        opened.schema = replace(opened.schema, task=model.schema.task)
    else:
        opened = open_path(files, runner, labelled=labelled, split=split)
    rows = opened
    for name in opened.fields if files.missing == "drop" else ():
        rows = drop_bad_rows(rows, name, runner)
    return opened, rows


def _write(rows: Source, schema: Schema, path: Path, runner: Runner, facts: dict[str, Any]) -> None:
    def name_features(draft: Draft) -> None:
        """As a coordinate, which xarray shows and keeps in step with a subset."""
        if names := schema.features:
            draft.add(
                "feature", np.array(names, np.dtypes.StringDType()), dimension_names=["feature"]
            )

    # Measured values hardly shrink, and compressing them would take longer than all the rest.
    compress = rows.fields["x"].dtype.kind != "f" or len(schema.features) > len(schema.columns)
    write_once(
        Features(rows),
        Pass(writes=tuple(rows.fields)),
        runner,
        path,
        "data",
        f"writing {path.name}",
        compress=compress,
        finish=name_features,
        schema=asdict(schema),
        **facts,
    )


def _classes(store: Path, fields: Fields, schema: Schema, runner: Runner) -> list[Label]:
    """What a run would take the labels to be."""
    if "y" not in fields or fields["y"].width > 1 or schema.task == "regression":
        return []
    values = distinct_labels(open_arrays(str(store), {"y": "y"})[0], runner)
    counted = fields["y"].dtype.kind != "f" or len(values) == 2 or schema.task != "auto"
    return values if counted and len(values) <= MOST_CLASSES else []
