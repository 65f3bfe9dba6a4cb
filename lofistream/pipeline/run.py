"""A whole run: check, plan, fit, evaluate, and write result.json last."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lofistream.data.generators.gaussian import Truth
from lofistream.data.lease import refuse_if_held
from lofistream.data.places import is_url, make_folder, reaching_stores, remove, root_of
from lofistream.engine.execution import Execution
from lofistream.engine.pace import measured_pace
from lofistream.engine.rates import WORKER_START_SECONDS
from lofistream.engine.runner import Runner
from lofistream.errors import LofiWarning, format_bytes, some_of
from lofistream.lofi.labelling import target_variance
from lofistream.lofi.models.model import Model
from lofistream.multiindex.estimator import hidden_basis
from lofistream.multiindex.model import RecoveredModel, describe_recovery
from lofistream.pipeline.cleaning import drop_bad_rows
from lofistream.pipeline.drafts import read_pipeline
from lofistream.pipeline.fitting.inputs import stage_inputs
from lofistream.pipeline.fitting.overlaps import overlaps
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.fitting.results import describe_model, describe_task
from lofistream.pipeline.fitting.saved import Fitting
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.folders.stages import differences, stage_names
from lofistream.pipeline.folders.usage import measuring
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.settings import Pipeline


@reaching_stores()
def plan(
    pipeline: str | Path | Pipeline, *, set: Mapping[str, Any] | None = None, **where: Any
) -> Forecast:
    """What `run` would do and use. Labels may be read, but x is not, and no worker is started.

    Returns a table that prints itself. Its `total`, and each of its `estimates` by step, has
    `passes`, `operations`, `seconds`, `memory`, `disk` and `files`. Keywords are those of `run`.
    """
    started, execution = time.monotonic(), Execution(**where)
    draft = read_pipeline(pipeline)
    settings = draft.settings(set or {})
    sources = open_sources(settings, draft.folder, execution)
    with execution.runner(start=False) as runner:
        job = make_job(settings, draft.folder, sources, runner, sketch=True)
        resources = runner.resources if execution.joins_cluster else execution.planned_resources()
        planned = forecast(job, resources)
    planned = planned.after(time.monotonic() - started)  # a run begins with the same work
    if resources.device == "cpu" and resources.worker_memory is None:  # the work is done here
        planned = replace(planned, pace=measured_pace(resources.workers * resources.threads))
    return planned.after(execution.starts_workers * WORKER_START_SECONDS * planned.pace.rest)


@reaching_stores()
def run(
    pipeline: str | Path | Pipeline,
    out: str | Path,
    *,
    set: Mapping[str, Any] | None = None,
    **where: Any,
) -> Model:
    """Fit a pipeline into the folder `out`, and evaluate it. Run again, it resumes.

    `set` overrides settings by dotted key, as {"layers.0.rank": 10}. Further keywords (`client=`,
    `cluster=`, `memory=`, `scratch=`) say where to run; see `Execution`. The model's `result`
    holds the contents of result.json.
    """
    started, execution = time.monotonic(), Execution(**where)
    draft = read_pipeline(pipeline)
    settings = draft.settings(set or {})
    folder = RunFolder(out, None if settings.keep_features else execution.scratch)
    sources = open_sources(settings, draft.folder, execution, folder.checkpoints / "tables")
    refuse_if_held(folder.path)
    with execution.runner() as runner:
        with runner.checkpoints.stage(folder.checkpoints / "rows"):
            job = make_job(settings, draft.folder, sources, runner)
            planned = forecast(job, runner.resources)
            clean = checked_job(job, runner)
        if clean is not job:
            job, planned = clean, forecast(clean, runner.resources)
        inputs = stage_inputs(job, job.train().fingerprint())
        model = run_job(job, planned, inputs, folder, runner, started)
    for text in model.result["warnings"]:
        warnings.warn(text, LofiWarning, stacklevel=2)
    return model


def checked_job(job: Job, runner: Runner) -> Job:
    """Without its bad rows, if they are to be dropped, and known to have something to learn."""
    if job.pipeline.data.drops_rows:
        clean = {role: drop_bad_rows(source, "x", runner) for role, source in job.sources.items()}
        job = replace(job, sources=clean)
    if not job.costly_labels:
        target_variance(job.train(), job.labels, runner)
    return job


def run_job(
    job: Job,
    planned: Forecast,
    inputs: dict[str, dict[str, Any]],
    folder: RunFolder,
    runner: Runner,
    started: float,
) -> Model:
    folder.refuse_as_input([at for source in job.sources.values() for at in source.locations()])
    with runner.leasing(folder.path) as lease:
        stages, effort = stage_names(inputs), runner.progress.effort
        with measuring(folder, runner, lease):
            _begin(folder, job, job.train().rows, inputs, planned, runner)
            model = runner.drive(
                lambda driver: Fitting(job, planned, inputs, folder, driver).model()
            )
            result = _evaluate(job, model, folder, runner)
        lease.check()
        if folder.shared:
            result["in_sweep"] = True
        else:
            folder.prune(stages, keep_features=job.pipeline.keep_features)
        result |= runner.progress.effort.since(effort)
        result |= {"stages": stages, "seconds": round(time.monotonic() - started, 3)}
        model.result.update(folder.write("result.json", result))
    return model


def _evaluate(job: Job, model: Model, folder: RunFolder, runner: Runner) -> dict[str, Any]:
    rows = job.train().rows
    result = describe_model(job, rows, model)
    if test := job.test():
        runner.progress.enter("test")
        with runner.checkpoints.stage(folder.checkpoints / f"test-{folder.path.name}"):
            result["test"] = model.evaluate(test, runner)
    if isinstance(truth := job.truth(), Truth):
        runner.progress.enter("truth")
        runner.progress.step("comparing with the truth")
        for index, facts in overlaps(model, truth, job.sources.get("test"), runner).items():
            result["layers"][index] |= facts
    if isinstance(model, RecoveredModel) and (task := job.estimator):
        result |= describe_recovery(model, task, hidden_basis(truth), rows)
        result["warnings"] += model.recovery.doubts
    return result


def _begin(
    folder: RunFolder,
    job: Job,
    rows: int,
    inputs: dict[str, dict[str, Any]],
    planned: Forecast,
    runner: Runner,
) -> None:
    """Announce the run, and mark the folder as unfinished before anything in it changes."""
    resources, progress = runner.resources, runner.progress
    progress.note(f"{rows:,} training rows; {describe_task(job.labels)}; {job.pipeline.precision}")
    budget = format_bytes(resources.worker_memory or resources.memory)
    where = "this process" if resources.in_process else f"{resources.workers} workers"
    budget += " a worker" if resources.worker_memory else ""
    if resources.device == "cuda":
        where += f" ({resources.card})"
        budget += f", and {format_bytes(resources.device_memory)} a GPU worker"
    progress.note(f"running on {where} with {resources.threads} thread(s); memory budget {budget}")
    if (earlier := folder.read("run.json")) and (changed := differences(earlier["inputs"], inputs)):
        progress.note(f"changed since the last run: {some_of(changed, 10)}")
    for name in ("result.json", "report.html"):
        remove(folder.path / name)
    plans = {
        name: {"route": route, **asdict(plan)} for name, (route, plan) in planned.steps.items()
    }
    asked: dict[str, Any] = {
        "settings": job.pipeline.model_dump(mode="json"),
        "folder": str(job.folder.resolve()),
    }
    asked["test"] = job.sources["test"].fingerprint() if "test" in job.sources else None
    folder.write(
        "run.json", {"inputs": inputs, "plan": plans, "scratch": folder.scratches(), **asked}
    )
    make_folder(features := folder.features)
    # An object store has no folder to see until something is in it.
    runner.require_visible([str(root_of(features) if is_url(features) else features)])
    runner.resources = planned.resources
    progress.expect(planned.nominal_seconds)
