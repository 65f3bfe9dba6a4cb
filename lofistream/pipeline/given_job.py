"""The job of whatever a user gives: a pipeline, a run's folder, or a model and its rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lofistream.data.writing import output_path
from lofistream.engine.execution import Execution
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.lofi.model import Model
from lofistream.pipeline.examining import labelled_rows
from lofistream.pipeline.files import Draft, read_pipeline
from lofistream.pipeline.folder import RunFolder, existing_folder, is_run_folder
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.reopening import refuse_code, reopen_job
from lofistream.pipeline.running import checked_job
from lofistream.pipeline.settings import Pipeline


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
        refuse_code(stored := model.result.get("settings", {}), allow_code=allow_code)
        if "layers" not in stored:
            raise InputError("This model holds no pipeline. Give the one that it was trained from.")
        if len(rows) == 1 or not (rows or stored["data"]["train"]):
            raise InputError("Give this model's training rows as data=, and other rows as test=.")
        unset = dict.fromkeys(("test", "test_rows", "test_fraction", "rows"))
        data = stored["data"] | (unset | {"train": {"source": "the given rows"}} if rows else {})
        draft = Draft(stored | {"data": data}, Path(), "The model's settings")
    elif rows or not isinstance(given, str | Path | Pipeline):
        raise InputError("Give a pipeline or a run's folder, or a fitted model with any data.")
    elif not isinstance(given, Pipeline) and is_run_folder(output_path(given)):
        if changes:
            raise InputError("set changes a pipeline, but this is a run. Give its pipeline.")
        return reopen_job(run := existing_folder(str(given)), runner, allow_code=allow_code), run
    else:
        draft = read_pipeline(given)
    settings = draft.settings(changes)
    sources = {role: labelled_rows(model, each, execution) for role, each in rows.items()}
    sources = sources or open_sources(settings, draft.folder, runner)
    return checked_job(make_job(settings, draft.folder, sources, runner), runner), None
