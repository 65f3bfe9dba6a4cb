"""Fitting a job whose rows are the caller's own arrays, with no run folder to keep."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lofistream.arrays.device import array_bytes
from lofistream.arrays.tile import row_bytes
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.layers.task import LayerTask, Remember
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.models.model import Model
from lofistream.pipeline.fitting.inputs import stage_inputs
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.fitting.results import describe_model
from lofistream.pipeline.fitting.saved import fit_intake
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.job import Job
from lofistream.pipeline.run import run_job

UNSTORED = ""  # as `data.train`: the rows come with the job


def fit_arrays(job: Job, execution: Execution, runner: Runner) -> Model:
    """Filtered features go to a temporary folder only if the rows are beyond the memory budget."""
    train, resources = job.train(), runner.resources
    budget = resources.workers * (resources.worker_memory or 0) or resources.memory
    reachable = execution.scratch or not execution.joins_cluster  # by the workers
    if train.rows * row_bytes(train.fields) <= budget or not reachable:
        model = runner.drive(
            lambda driver: fit_unsaved(job, fit_intake(job, train, driver), driver)
        )
        model.result.update(
            describe_model(job, train.rows, model), **runner.progress.effort.since()
        )
        return model
    # Nothing is resumed, so arrays need not be hashed. A store is still watched for changes.
    planned, inputs = (
        forecast(job, resources),
        stage_inputs(job, train.fingerprint() if train.locations() else UNSTORED),
    )
    if execution.scratch:
        Path(execution.scratch).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="lofistream-", dir=execution.scratch) as folder:
        return run_job(job, planned, inputs, RunFolder(folder), runner, time.monotonic())


def _solve_now(solve: Callable[[], Filter]) -> Filter:
    return solve()


def fit_unsaved(job: Job, intake: Intake, runner: Runner, remember: Remember = _solve_now) -> Model:
    """Each stage's features are made again from the rows, wherever its cache has no room."""
    resources = runner.resources
    features, layers = Features(job.train(), (intake.first_map,)), []
    vetting = job.vetting(features.source, intake, runner)
    try:
        for task in job.layers:
            fit = partial(LayerTask.fit, features=features, runner=runner, remember=remember)
            layers.append(vetting.fit(task, features, runner, fit))
            features = features.then(*layers[-1].maps)
            runner.resources = runner.resources.holding(array_bytes(layers[-1]))
        readout = job.readout.fit(features, runner) if job.readout else None
        return Model(intake, tuple(layers), readout)
    finally:
        runner.resources = resources
