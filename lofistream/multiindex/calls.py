"""The estimators as plain calls. docs/methods/multi-index.md explains each keyword.

`data` is a store's path, an xarray Dataset, a pair (x, y), or rows from `synthetic`. Further
keywords are those of the estimator's table in a pipeline, those of `Execution`, and:

truth: the hidden directions [feature, rank], to measure the overlap against.
readout: a kind of readout, or its table, so that the model can predict.
solver: the [solver] table. seed, precision, task, x, y, absent: as in a pipeline.

Each returns a `RecoveredModel`, and warns if nothing was recovered.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from lofistream.data.generators.link import Link
from lofistream.errors import InputError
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

    Returns a model with the directions as `basis`, and with `facts` and `transform`.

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
    """The spectral estimator with a known link's optimal weights, in "matrix" or "scalar" form.

    Returns a model with the directions as `basis`, and with `facts` and `transform`.
    """
    return estimate(data, {"kind": "spectral"}, "spectral", link=link, **options)


def learned(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """The spectral estimator with weights that are learned from held-out rows, for any link.

    Returns a model with the directions as `basis`, and with `facts` and `transform`.
    """
    return estimate(data, {"kind": "learned", "rank": rank}, "learned", **options)


def sir(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Sliced inverse regression: eigenvectors of Σ p_h m_h m_hᵀ, for the slices' means m_h.

    Returns a model with the directions as `basis`, and with `facts` and `transform`.
    """
    return estimate(data, {"kind": "sir", "rank": rank}, "sir", **options)


def save(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Sliced average variance estimation: eigenvectors of Σ p_h (I − Σ_h)², for covariances Σ_h.

    Returns a model with the directions as `basis`, and with `facts` and `transform`.
    """
    return estimate(data, {"kind": "save", "rank": rank}, "save", **options)


def phd(data: Any, rank: int = 1, **options: Any) -> RecoveredModel:
    """Principal Hessian directions: eigenvectors of Ê[(y − ȳ) x xᵀ], by magnitude.

    Returns a model with the directions as `basis`, and with `facts` and `transform`.
    """
    return estimate(data, {"kind": "phd", "rank": rank}, "phd", **options)


def random_features(
    data: Any, width: int, *, penalty: Any = None, **options: Any
) -> RecoveredModel:
    """A model that is ridge regression on σ(Fx)/√width, for a fixed Gaussian F, in one pass.

    `penalty` is α in Σ(y − aᵀz − b)² + α‖a‖²: a number, a list, or by default "gcv".
    """
    table = {"kind": "random-features", "width": width}
    return estimate(data, table, "random_features", **_with_penalty(options, penalty))


def giant_step(
    data: Any, width: int, rate: float, *, penalty: Any = None, start: Any = None, **options: Any
) -> RecoveredModel:
    """A two-layer network whose neurons take one step, w_j ← w_j + rate·a_j·Ê[y σ′(w_jᵀx) x].

    The step uses `rows` of the rows, by default half, and ridge regression then uses the rest.
    `start` is a first layer [feature, neuron] to train from, in place of a random one.
    """
    table = {"kind": "giant-step", "width": width, "rate": rate}
    starting = partial(replace, start=start)
    return estimate(data, table, "giant_step", adapt=starting, **_with_penalty(options, penalty))


def sgd(
    data: Any, width: int, rate: float, *, penalty: Any = None, start: Any = None, **options: Any
) -> RecoveredModel:
    """A two-layer network whose first layer is trained by SGD, and its second by ridge regression.

    Each batch of `batch` rows gives `repeats` steps like that of `giant_step`. The regression uses
    the rows that are left. The model's `history` follows the steps.
    """
    table = {"kind": "sgd", "width": width, "rate": rate}
    starting = partial(replace, start=start)
    return estimate(data, table, "sgd", adapt=starting, **_with_penalty(options, penalty))


def _with_penalty(options: dict[str, Any], penalty: Any) -> dict[str, Any]:
    if penalty is None:
        return options
    if "readout" in options:
        raise InputError('Give penalty= or readout=, not both: readout={"penalty": ...} has both.')
    return {**options, "readout": {"penalty": penalty}}
