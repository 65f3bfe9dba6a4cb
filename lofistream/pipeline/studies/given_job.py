"""The job of whatever a user gives: a pipeline, a run's folder, or a model and its rows."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lofistream.data.source import Source
from lofistream.data.writing import output_path
from lofistream.diagnostics.subject import settings_of
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import check_like, open_data, open_path
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.lofi.models.model import Model
from lofistream.pipeline.drafts import Draft, read_pipeline
from lofistream.pipeline.folders.folder import RunFolder, existing_folder, is_run_folder
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.run import checked_job
from lofistream.pipeline.settings import DataSettings, Pipeline
from lofistream.pipeline.studies.reopened_job import refuse_code, reopen_job, stored_data


def given_job(
    given: Any,
    changes: Mapping[str, Any],
    rows: dict[str, Any],
    execution: Execution,
    runner: Runner,
    *,
    allow_code: bool,
) -> tuple[Job, RunFolder | None]:
    """With the run's folder, if that is what was given."""
    if isinstance(model := getattr(given, "model_", given), Model):
        if len(rows) == 1 or not (rows or settings_of(model)["data"]["train"]):
            raise InputError("Give this model's training rows as data=, and other rows as test=.")
        sources = {role: labelled_rows(model, each, execution) for role, each in rows.items()}
        return model_job(model, sources, runner, changes=changes, allow_code=allow_code), None
    if rows or not isinstance(given, str | Path | Pipeline):
        raise InputError("Give a pipeline or a run's folder, or a fitted model with any data.")
    if isinstance(given, Pipeline) or not is_run_folder(output_path(given)):
        return _drafted_job(read_pipeline(given), changes, {}, runner), None
    if changes:
        raise InputError("set changes a pipeline, but this is a run. Give its pipeline.")
    return reopen_job(run := existing_folder(str(given)), runner, allow_code=allow_code), run


def model_job(
    model: Model,
    sources: dict[str, Source],
    runner: Runner,
    *,
    changes: Mapping[str, Any] = {},
    home: Path = Path(),
    allow_code: bool,
) -> Job:
    """On any `sources` in place of its own. Training rows alone are cut down as the fit's were."""
    refuse_code(stored := settings_of(model), allow_code=allow_code)
    if "layers" not in stored:
        raise InputError("This model holds no pipeline. Give the one that it was trained from.")
    data = stored_data(stored)
    if "test" in sources:
        data |= dict.fromkeys(("train", "test", "test_rows", "test_fraction", "rows"))
    data["train"] = data["train"] or {"source": "the given rows"}
    draft = Draft(stored | {"data": data}, home, "The model's settings")
    return _drafted_job(draft, changes, sources, runner)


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


def _drafted_job(
    draft: Draft, changes: Mapping[str, Any], sources: dict[str, Source], runner: Runner
) -> Job:
    settings = draft.settings(changes)
    sources = sources or open_sources(settings, draft.folder, runner)
    return checked_job(make_job(settings, draft.folder, sources, runner), runner)
