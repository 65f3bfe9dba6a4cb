"""A whole run: check, plan, fit, evaluate, and write result.json last."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lofistream.data.source import Source
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import LofiWarning, format_bytes, some_of
from lofistream.lofi.labelling import constant_label
from lofistream.lofi.model import Model
from lofistream.lofi.outputs import Targets
from lofistream.pipeline.files import load_pipeline
from lofistream.pipeline.fitting import Fitting
from lofistream.pipeline.folder import RunFolder
from lofistream.pipeline.forecast import Forecast, forecast
from lofistream.pipeline.job import Job, drop_bad_rows, make_job, open_sources
from lofistream.pipeline.results import describe_model, describe_task
from lofistream.pipeline.settings import Pipeline
from lofistream.pipeline.stages import differences, stage_inputs, stage_names
from lofistream.sums.spread import Spread


def plan(
    pipeline: str | Path | Pipeline, *, set: Mapping[str, Any] | None = None, **where: Any
) -> Forecast:
    """What `run` would do and use. Labels may be read, but x is not, and no worker is started."""
    execution = Execution(**where)
    settings, code_folder = load_pipeline(pipeline, set or {})
    sources = open_sources(settings)
    with execution.runner(start=False) as runner:
        job = make_job(settings, code_folder, sources, runner, sketch=True)
        return forecast(
            job, execution.local_resources() if execution.starts_workers else runner.resources
        )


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
    settings, code_folder = load_pipeline(pipeline, set or {})
    sources = open_sources(settings)
    folder = RunFolder(out, None if settings.keep_features else execution.scratch)
    with execution.runner() as runner:
        job = make_job(settings, code_folder, sources, runner)
        planned = forecast(job, runner.resources)
        if settings.data.bad_rows == "drop":
            clean = {role: drop_bad_rows(s, "x", runner) for role, s in job.sources.items()}
            job = replace(job, sources=clean)
            planned = forecast(job, runner.resources)
        train = job.train()
        variance = _label_variance(job, train, runner)
        inputs = stage_inputs(job, train.fingerprint())
        stages = stage_names(inputs)
        with folder.locked():
            _begin(folder, job, train, inputs, planned, runner)
            model = Fitting(job, train, variance, planned, stages, folder, runner).model()
            result = describe_model(job, train.rows, model)
            if test := job.test():
                result["test"] = model.evaluate(test, runner)
            folder.prune(stages, keep_features=settings.keep_features)
            result |= {"stages": stages, "seconds": round(time.monotonic() - started, 3)}
            model.result.update(folder.write("result.json", result))
    for text in result["warnings"]:
        warnings.warn(text, LofiWarning, stacklevel=2)
    return model


def _label_variance(job: Job, train: Source, runner: Runner) -> float:
    """Of the rows that are trained on: a subset can have a constant label too."""
    work = Pass((Spread("target"),), (Targets(job.labels),))
    (targets,) = run_once(Features(train.only("y")), work, runner)
    if not targets.variance.any():
        raise constant_label(job.labels.decode(targets.mean[None]).tolist()[0])
    return float(targets.variance.mean())


def _begin(
    folder: RunFolder,
    job: Job,
    train: Source,
    inputs: dict[str, dict[str, Any]],
    planned: Forecast,
    runner: Runner,
) -> None:
    """Announce the run, and mark the folder as unfinished before anything in it changes."""
    resources, progress = runner.resources, runner.progress
    progress.note(
        f"{train.rows:,} training rows; {describe_task(job.labels)}; {job.pipeline.precision}"
    )
    budget = format_bytes(resources.worker_memory or resources.memory)
    where = (
        "this process"
        if resources.in_process
        else f"{resources.workers} {resources.device} workers"
    )
    each = " a worker" if resources.worker_memory else ""
    progress.note(
        f"running on {where} with {resources.threads} thread(s); memory budget {budget}{each}"
    )
    if (earlier := folder.read("run.json")) and (changed := differences(earlier["inputs"], inputs)):
        progress.note(f"changed since the last run: {some_of(changed, 10)}")
    (folder.path / "result.json").unlink(missing_ok=True)
    plans = {
        name: {"route": route, **asdict(plan)} for name, (route, plan) in planned.steps.items()
    }
    folder.write("run.json", {"inputs": inputs, "plan": plans})
    runner.resources = planned.resources
    progress.expect(planned.total.seconds)
