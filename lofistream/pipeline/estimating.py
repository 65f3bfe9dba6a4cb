"""A job's multi-index estimator, joined to what is known of how its data was made."""

from functools import cache

from lofistream.data.generators.base import Generated
from lofistream.data.generators.link import Link
from lofistream.data.generators.multi_index import MultiIndexRecipe, MultiIndexRows
from lofistream.data.generators.recipes import parse_recipe
from lofistream.data.stores import origin_of
from lofistream.multiindex.estimator import EstimatorTask, Setup, hidden_basis
from lofistream.pipeline.job import Job


def estimator_task(job: Job) -> EstimatorTask | None:
    pipeline = job.pipeline
    if not pipeline.estimator:
        return None
    known = (_known_link(job), cache(lambda: hidden_basis(job.truth())))
    how = (pipeline.stream_seed, pipeline.solver, job.estimator_readout, job.folder)
    generated = bool(known[0]) or isinstance(job.sources["train"], Generated)
    setup = Setup(job.labels, *how, *known, 1 + pipeline.data.flip, generated)
    return pipeline.estimator.task(setup)


def _known_link(job: Job) -> Link | None:
    """A store names its link too, but no code is run on a store's word."""
    data, source = job.pipeline.data, job.sources["train"]
    if data.positive or (data.x, data.y) != ("x", "y"):
        return None
    if isinstance(source, MultiIndexRows):
        return source.link
    made = origin_of(data.train) if data.train and isinstance(data.train, str) else {}
    if not made:
        return None
    recipe = parse_recipe({**made["recipe"], "rows": 1}, data.train)
    if not isinstance(recipe, MultiIndexRecipe):
        return None
    code = (recipe.sampler, recipe.log_likelihood, recipe.denoiser, ":" in (recipe.link or ""))
    return None if any(code) else recipe.build()
