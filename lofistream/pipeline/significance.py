"""Which directions of a fitted model are real."""

from dataclasses import replace

from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.lofi.model import Model
from lofistream.lofi.noise import DRAWS
from lofistream.lofi.rehearsal import HELD_SHARE, LEAST_EXAMPLES
from lofistream.lofi.replication import replication
from lofistream.lofi.significance import Significance
from lofistream.lofi.vetting import REFITTED, beyond_noise
from lofistream.pipeline.job import Job
from lofistream.pipeline.vetting import job_vetting

_QUICK_SHARE = 0.5  # of the rows, left out of a refit
_UNSEEN = "Each direction also had to hold on rows that the model never saw."


def layer_significance(
    job: Job, model: Model, runner: Runner, *, quick: bool = True
) -> list[Significance | None]:
    """For each layer that has eigenvectors, unless a correction has since changed its input.

    What the fit tested is reused. A `quick` test puts only a sample of the rows under the nulls.
    """
    tasks = [task.like(layer) for task, layer in zip(job.layers, model.layers, strict=True)]
    job, train, unseen = replace(job, layers=tuple(tasks)), job.train(), job.unseen()
    vetting = job_vetting(
        job, train, model.intake, runner, share=_QUICK_SHARE if quick else HELD_SHARE
    )
    found: list[Significance | None] = []
    for task, layer in zip(tasks, model.layers, strict=True):
        own, deep, maps = layer.filter, vetting.is_deep(task), model.maps_before(task.index)
        if own and own.significance and (quick or own.significance.rows == train.rows):
            found.append(own.significance)
            continue
        corrected = model.correction and job.correction and task.index > job.correction.first
        few = deep and not unseen and train.rows // task.copies < LEAST_EXAMPLES
        if corrected or few or not (own and own.pairs.values.size):
            found.append(None)
            continue
        task = task.changed(null_draws=0 if quick else task.settings.null_draws or DRAWS)
        test = beyond_noise(task, Features(train, maps), own, runner)
        if deep and test.count and unseen:
            vectors = own.pairs.vectors[:, : test.count]
            p_values = replication(task, Features(unseen, maps), vectors, runner, copies=1)
            test = test.confirmed(p_values, _UNSEEN)
        elif deep and test.count:
            test = test.confirmed(vetting.rehearsal.rehearsed(task.index, runner)[1], REFITTED)
        found.append(test)
    return found
