"""The vetting of a job's layers."""

from typing import Any

from lofistream.data.source import Source
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.features.base import FeatureMap
from lofistream.lofi.models.model import Intake
from lofistream.lofi.rank.rehearsal import Rehearsal
from lofistream.lofi.rank.vetting import Vetting
from lofistream.pipeline.estimating import estimator_task
from lofistream.pipeline.job import Job


def job_vetting(job: Job, train: Source, intake: Intake, runner: Runner, **how: Any) -> Vetting:
    """An estimator before the layers has seen the labels, so a rehearsal fits it again too.

    `how` is for `Rehearsal`.
    """
    estimator, first = estimator_task(job), (intake.first_map,)

    def begin(rows: Source) -> tuple[FeatureMap, ...]:
        if not estimator:
            return first
        with runner.checkpoints.within("estimator"):
            return (*first, *estimator.fit(Features(rows, first), runner, None).maps)

    return Vetting(Rehearsal(job.layers, train, begin, **how), fitted_input=bool(estimator))
