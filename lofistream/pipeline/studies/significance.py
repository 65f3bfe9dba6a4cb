"""Which directions of a fitted model are real."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lofistream.diagnostics.findings import Findings, along
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.models.model import Model
from lofistream.lofi.rank.noise import DRAWS
from lofistream.lofi.rank.rehearsal import HELD_SHARE, LEAST_EXAMPLES
from lofistream.lofi.rank.replication import replication
from lofistream.lofi.rank.vetting import REFITTED, beyond_noise
from lofistream.pipeline.job import Job
from lofistream.pipeline.studies.opened import opened

if TYPE_CHECKING:
    import xarray

_QUICK_SHARE = 0.5  # of the rows, left out of a refit
_UNSEEN = "Each direction also had to hold on rows that the model never saw."


def significance(
    model: Any,
    data: Any = None,
    *,
    layer: int | None = None,
    unseen: Any = None,
    quick: bool = False,
    **options: Any,
) -> "xarray.Dataset":
    """How many of a layer's leading directions are real: the attribute `significant`.

    Also p_values, edges and strengths for each direction, and the attribute noise_edge.

    model, data: a run's folder; or a fitted model or estimator, and the data that it was given.
    layer: counted from 0; by default the first that has a filter.
    unseen: labelled rows that the fit never saw, for a deeper layer. A folder has its test rows.
        Without any, the network is fitted again on some of the rows.
    quick: put only a sample of the rows under the null labels.
    """
    with opened(model, data, options) as given:
        subject = given.subject()
        index, job = subject.layer_index(layer), given.job
        if given.data and not replace(subject, source=job.train()).operator(index).own_filter:
            raise InputError(
                f"Layer {index} was not fitted on these rows. Give the training data, and any "
                "other rows as unseen."
            )
        if unseen is not None:
            job = replace(job, sources={**job.sources, "test": given.rows(unseen)})
        test = partial(layer_significance, job, given.model, quick=quick, only=index)
        held = [rows.fingerprint() for rows in filter(None, [job.unseen()])]
        found = given.resumed(test, job.train(), "significance", index, quick, held)[index]
    if not found:
        raise InputError(
            f"Layer {index} cannot be tested: it has no eigenvector, a correction has changed its "
            f"input, or there are under {LEAST_EXAMPLES} rows to hold some out from."
        )
    arrays = {key: getattr(found, key) for key in ("p_values", "edges", "strengths")}
    facts = {"layer": index, "significant": found.count, "noise_edge": found.edge}
    facts |= {key: getattr(found, key) for key in ("level", "rows", "note")}
    return Findings(along("direction", **arrays), facts).dataset()


def layer_significance(
    job: Job, model: Model, runner: Runner, *, quick: bool = True, only: int | None = None
) -> list[Significance | None]:
    """For each layer that has eigenvectors, unless a correction has since changed its input.

    What the fit tested is reused. A `quick` test puts only a sample of the rows under the nulls.
    """
    pairs = list(zip(job.layers, model.layers, strict=True))
    # A refit takes the ranks that were chosen, but must learn any weights again.
    refits = tuple(replace(task.like(layer), weights=task.weights) for task, layer in pairs)
    job, train, unseen = replace(job, layers=refits), job.train(), job.unseen()
    vetting = job.vetting(train, model.intake, runner, share=_QUICK_SHARE if quick else HELD_SHARE)
    found: list[Significance | None] = []
    for task, layer in pairs:
        own, deep, maps = layer.filter, vetting.is_deep(task), model.maps_before(task.index)
        if own and own.significance and (quick or own.significance.rows == train.rows):
            found.append(own.significance)
            continue
        corrected = model.correction and job.correction and task.index > job.correction.first
        few = deep and not unseen and not vetting.rehearsal.possible
        if (
            corrected
            or few
            or only not in (None, task.index)
            or not (own and own.pairs.values.size)
        ):
            found.append(None)
            continue
        draws = 0 if quick else task.settings.null_draws or DRAWS
        task = task.like(layer).changed(null_draws=draws)
        test = beyond_noise(task, Features(train, maps), own, runner, deep)
        if deep and test.count and unseen:
            vectors = own.pairs.vectors[:, : test.count]
            p_values = replication(task, Features(unseen, maps), vectors, runner, copies=1)
            test = test.confirmed(p_values, _UNSEEN)
        elif deep and test.count:
            test = test.confirmed(vetting.rehearsal.rehearsed(task.index, runner)[1], REFITTED)
        found.append(test)
    return found
