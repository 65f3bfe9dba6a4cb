"""From a user's model or run folder, data and keywords to what a diagnostic examines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from lofistream.data.labels import Encoded
from lofistream.data.places import reaching_stores
from lofistream.data.source import Source
from lofistream.diagnostics.subject import Subject, settings_of
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import check_like, open_data, open_path
from lofistream.errors import InputError, suggest
from lofistream.lofi.labelling import check_test_labels
from lofistream.lofi.model import Model
from lofistream.pipeline.folder import existing_folder, load
from lofistream.pipeline.reopening import code_folder, reopen_job
from lofistream.pipeline.settings import DataSettings
from lofistream.settings import Natural, Settings

_WHERE = [field.name for field in fields(Execution)]


class Common(Settings):
    """The keywords of every diagnostic, apart from those of `Execution`."""

    seed: Natural = 0
    allow_code: bool = False


def parse_options(options: dict[str, Any]) -> tuple[Common, Execution]:
    known = [*Common.model_fields, *_WHERE]
    for key in options.keys() - set(known):
        raise InputError(f"There is no keyword {key!r}. {suggest(key, known)}")
    where = {key: value for key, value in options.items() if key in _WHERE}
    own = {key: value for key, value in options.items() if key not in where}
    return Common.parse(own, ""), Execution(**where)


@contextmanager
def examined(
    model: Any, data: Any, options: dict[str, Any], own: Literal["train", "test"] = "train"
) -> Iterator[Subject]:
    """Without `data`, a run folder gives its `own` rows; its training rows if it has no others."""
    (asked, execution), folder = parse_options(options), None
    with reaching_stores():
        if isinstance(model, str | os.PathLike):
            folder = existing_folder(os.fspath(model))
            model = load(folder.path, allow_code=asked.allow_code)
        elif not isinstance(model := getattr(model, "model_", model), Model):
            raise InputError(
                f"Give a fitted model or a run's folder first, not {type(model).__name__}."
            )
        if data is None and not folder:
            raise InputError("Give the labelled rows too, or a run's folder in place of its model.")
        code = (code_folder(folder) if folder else Path()) if asked.allow_code else None
        source = None if data is None else labelled_rows(model, data, execution)
        with execution.runner(source.device if source else "cpu") as runner:
            labels, trained = model.intake.labels, False
            if source:
                check_test_labels(source, labels, runner)
                source = Encoded(source, labels)
            else:
                assert folder
                job = reopen_job(folder, runner, allow_code=asked.allow_code)
                trained = own == "train" or "test" not in job.sources
                source = job.train() if trained else Encoded(job.sources["test"], labels)
            yield Subject(model, source, runner, trained, code, asked.seed)


def labelled_rows(model: Model, data: Any, execution: Execution) -> Source:
    """Read as the model's test rows would be, with their labels as stored."""
    intake, stored = model.intake, settings_of(model)["data"]
    if isinstance(data, str | os.PathLike) or (isinstance(data, dict) and "source" in data):
        reading = DataSettings.parse({**stored, "train": data, "test": None}, "data")
        like: dict[str, Any] = {"like": intake.schema, "shape": intake.shape}
        source = open_path(reading.files(reading.train), execution, role="test", **like)
    else:
        source = open_data(data, stored["x"], stored["y"])
    check_like(source, intake.schema, intake.shape, "The data")
    return source
