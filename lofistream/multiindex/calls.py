"""The estimators as plain calls. docs/methods/multi-index.md explains each keyword.

`data` is a store's path, an xarray Dataset, a pair (x, y), or rows from `synthetic`. Further
keywords are those of the estimator's table in a pipeline, those of `Execution`, and:

truth: the hidden directions [feature, rank], to measure the overlap against.
readout: a kind of readout, or its table, so that the model can predict.
solver: the [solver] table. seed, precision, task, x, y, absent: as in a pipeline.

Each returns a `RecoveredModel`, and warns if nothing was recovered.
"""

from dataclasses import replace
from typing import Any

from lofistream.data.generators.link import Link
from lofistream.multiindex.model import RecoveredModel
from lofistream.multiindex.without_folder import estimate


def amp(
    data: Any,
    link: Link | str | None = None,
    *,
    start: Any = "random",
    side: Any = None,
    **options: Any,
) -> RecoveredModel:
    """Approximate message passing, for a known link: one pass an iteration.

    start: "random", "spectral", "informed", or directions [feature, rank] found without these
        rows, whose overlap is about `start_overlap`.
    side: S = √λ·W + √(1 − λ)·noise, for side_information=λ. By default it is drawn from the truth.
    """
    guess = None if isinstance(start, str) else start
    table = {"kind": "amp", "start": start if guess is None else "informed"}
    options.setdefault("readout", "none")
    return estimate(
        data, table, "amp", link=link, adapt=lambda t: replace(t, guess=guess, side=side), **options
    )


def spectral(data: Any, link: Link | str | None = None, **options: Any) -> RecoveredModel:
    """The spectral estimator with a known link's optimal weights, in "matrix" or "scalar" form."""
    return estimate(data, {"kind": "spectral"}, "spectral", link=link, **options)


def learned(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """The spectral estimator with weights that are learned from held-out rows, for any link."""
    return estimate(data, {"kind": "learned", "rank": rank}, "learned", **options)


def sir(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Sliced inverse regression: eigenvectors of Σ p_h m_h m_hᵀ, for the slices' means m_h."""
    return estimate(data, {"kind": "sir", "rank": rank}, "sir", **options)


def save(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Sliced average variance estimation: eigenvectors of Σ p_h (I − Σ_h)²."""
    return estimate(data, {"kind": "save", "rank": rank}, "save", **options)


def phd(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Principal Hessian directions: eigenvectors of Ê[(y − ȳ) x xᵀ], by magnitude."""
    return estimate(data, {"kind": "phd", "rank": rank}, "phd", **options)
