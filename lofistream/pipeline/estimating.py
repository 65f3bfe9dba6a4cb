"""A job's multi-index estimator, joined to what is known of how its data was made."""

from functools import cache

import numpy as np

from lofistream.data.generators.gaussian import Truth
from lofistream.multiindex.estimator import EstimatorTask, Setup
from lofistream.pipeline.job import Job


def estimator_task(job: Job) -> EstimatorTask | None:
    pipeline = job.pipeline
    if not pipeline.estimator:
        return None
    setup = Setup(
        job.labels,
        pipeline.stream_seed,
        pipeline.solver,
        job.estimator_readout,
        job.folder,
        None,
        cache(lambda: teacher(job)),
    )
    return pipeline.estimator.task(setup)


def teacher(job: Job) -> np.ndarray | None:
    """U, if the labels were generated from a few directions of x itself."""
    truth = job.truth()
    if not (isinstance(truth, Truth) and truth.levels[0].degree == 1):
        return None
    return truth.levels[0].directions.astype(np.float64)
