"""The user's files -> a data set."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import Fields
from lofistream.data.labels import Label, may_be_amounts
from lofistream.data.places import remove
from lofistream.data.reading import Files
from lofistream.data.schema import Schema, lookalikes, row_numbers
from lofistream.data.source import Source, Zip
from lofistream.data.stores import finished_mark, open_arrays
from lofistream.data.writing import Draft, claim_output, output_path
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import IN_MEMORY, check_like, open_data, open_path
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import write_once
from lofistream.errors import InputError, some_of
from lofistream.lofi.labelling import MOST_CLASSES, distinct_labels
from lofistream.naming import split_seed
from lofistream.pipeline.cleaning import clean_labels, drop_bad_rows
from lofistream.pipeline.drafts import load_files
from lofistream.pipeline.splitting import split_rows, training_schema


@dataclass(frozen=True, repr=False)
class Ingested:
    stores: dict[str, int]  # the rows of each
    fields: Fields
    schema: Schema
    classes: list[Label]  # none for regression
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        shape = self.fields["x"].shape
        each = f"{'images' if len(shape) == 3 else 'rows'} of {'x'.join(map(str, shape or [1]))}"
        each += " features" * (len(shape) < 2)
        lines = [f"Wrote {rows:,} {each} to {path}." for path, rows in self.stores.items()]
        if self.schema.columns:
            lines.append(f"Features: {some_of(self.schema.features, 12)}.")
        return "\n".join([*lines, *self._about_labels(), *self.notes])

    def _about_labels(self) -> Iterator[str]:
        named = f" in {some_of(self.schema.labels)}" * bool(self.schema.labels)
        if not (y := self.fields.get("y")):
            yield "It has no labels. To train on it, name their file with --labels."
        elif classes := self.classes:
            yield f"{len(classes):,} classes{named}: {some_of(map(str, classes), 12)}."
            if len(classes) > 2 and y.dtype.kind in "iu":
                yield "Whole numbers count as classes. For amounts, give --task regression."
        elif y.dtype.kind in "iuf":
            yield f"The labels{named} are numbers, for regression (or --task classification)."


def ingest(
    source: Any,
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
    """Write the rows of a file, a folder, or a recipe to a new data set.

    `source` may also be a pandas frame, an xarray Dataset or a pair (x, y).
    `options` say how to read them, as y="species" does, and where to run; `set` overrides a
    recipe's keys. With `test_fraction`, that share of the rows, and of each class, goes to
    `test_store`, which is by default named after `store`. `like` is an earlier store, whose
    encoding is used. Run again after a kill, it resumes. Returns what was written and noticed.
    """
    where = {key: options.pop(key) for key in Execution.__dataclass_fields__ if key in options}
    execution, options = Execution(**where), {**(set or {}), **options}
    if isinstance(source, str | os.PathLike):
        files, data = load_files(os.fspath(source), options), None
    else:
        files, data = Files.parse({**options, "source": IN_MEMORY}, ""), source
    stores = _stores(store, test_fraction, test_store)
    # Of a split that was cut short, one store may be finished already.
    finished = {role: finished_mark(path).get("split") for role, path in stores.items()}
    kept = {} if all(finished.values()) else {r: name for r, name in finished.items() if name}
    for role in stores.keys() - kept.keys():
        claim_output(stores[role])
    scans = stores["train"].with_name(f"{stores['train'].name}.scans.partial")
    with execution.runner() as runner:
        with runner.checkpoints.stage(scans):
            opened = _open(files, data, labelled, like, runner, scans)
            rows, schema = _clean(opened, files, runner), opened.schema
            parts: Mapping[str, Source] = {"train": rows}
            if test_fraction:
                classes = _classes(rows, schema, runner)
                seed = split_seed(seed, "rows", "test fraction")
                # Split as classes, amounts would lose every rare value from the test rows.
                strata = [] if schema.task == "auto" and may_be_amounts(classes) else classes
                parts = split = split_rows(rows, test_fraction, seed, strata, runner)
                schema = training_schema(schema, split["train"])
        for role, part in parts.items():
            facts = {"split": part.fingerprint()} if test_fraction else {}
            if role not in kept or kept[role] != facts.get("split"):
                _write(part, schema, claim_output(stores[role]), runner, facts)
        remove(scans)
        if not test_fraction:  # labels are read faster from the store
            stored = open_arrays(str(stores["train"]), {name: name for name in rows.fields})
            classes = _classes(Zip(*stored), schema, runner)
    lost = opened.rows - rows.rows
    dropped = [f"Dropped {lost:,} row(s) with NaN or infinity."] * bool(lost)
    notes = (*opened.notes, *dropped, *lookalikes(classes, "The label"), *row_numbers(schema))
    counts = {str(stores[role]): part.rows for role, part in parts.items()}
    return Ingested(counts, rows.fields, schema, classes, notes)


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
    data: Any,
    labelled: bool | None,
    like: str | Path | None,
    runner: Runner,
    scans: Path,
) -> Source:
    if not like:
        return open_path(files, runner, scans, data, labelled=labelled)
    model = open_data(like, y=None)
    schema, shape = model.schema, model.fields["x"].shape
    opened = open_path(files, runner, scans, data, labelled=labelled, like=schema, shape=shape)
    check_like(opened, schema, shape, files.source)
    opened.schema = replace(opened.schema, task=schema.task)
    return opened


def _clean(rows: Source, files: Files, runner: Runner) -> Source:
    drop = files.missing == "drop"
    rows = clean_labels(rows, runner, drop=drop) if "y" in rows.fields else rows
    return drop_bad_rows(rows, "x", runner) if drop else rows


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
        schema=schema.as_json(),
        **facts,
    )


def _classes(rows: Source, schema: Schema, runner: Runner) -> list[Label]:
    """What a run would take the labels to be."""
    if not (y := rows.fields.get("y")) or y.width > 1 or schema.task == "regression":
        return []
    values = distinct_labels(rows, runner)
    counted = y.dtype.kind != "f" or len(values) == 2 or schema.task != "auto"
    return values if counted and len(values) <= MOST_CLASSES else []
