"""A job's multi-index estimator, joined to what is known of how its data was made."""

from functools import cache

from lofistream.data.generators.base import Generated
from lofistream.multiindex.estimator import EstimatorTask, Setup, hidden_basis
from lofistream.multiindex.truth import known_link
from lofistream.pipeline.job import Job


def estimator_task(job: Job) -> EstimatorTask | None:
    pipeline = job.pipeline
    if not pipeline.estimator:
        return None
    data, source = pipeline.data, job.sources["train"]
    own = not data.positive and (data.x, data.y) == ("x", "y")
    link = known_link(source, data.train if isinstance(data.train, str) else None) if own else None
    known = (link, cache(lambda: hidden_basis(job.truth())))
    how = (pipeline.stream_seed, pipeline.solver, job.estimator_readout, job.folder)
    generated = bool(link) or isinstance(source, Generated)
    setup = Setup(job.labels, *how, *known, 1 + data.flip, generated, gaussian=bool(link))
    return pipeline.estimator.task(setup)
