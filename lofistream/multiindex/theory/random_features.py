"""The errors of ridge regression on random features, with no data.

Each Hermite degree k of σ acts as Gaussian features: as many as there are monomials of that degree,
sharing the variance b_k². The errors then follow from one number, the effective penalty.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError
from lofistream.multiindex.theory.activation import Activation, require_positive
from lofistream.multiindex.theory.hermite import hermite_coefficients
from lofistream.multiindex.theory.nodes import joint_nodes

MOST_DEGREE = 8
_MOST_TERMS = 1500
_UNSEEN = 100  # times min(n, p): a degree with more monomials acts only as noise
_LEAST_PENALTY = 1e-12  # stands for 0, relative to σ's variance


@dataclass(frozen=True)
class RidgeErrors:
    """Mean squared errors against noisy labels. Divide by `variance` for a run's `mse`."""

    test: float
    train: float
    variance: float  # of the label


def random_features_error(
    link: Link | str,
    *,
    rows: float,
    width: float,
    dimension: int | None = None,
    activation: Any = "relu",
    penalty: float = 0.0,
) -> RidgeErrors:
    """The `test` and `train` errors of ridge regression on random features, in theory.

    They are for n `rows`, p = `width` features σ(Fx)/√p, and the readout's `penalty` α in
    Σ(y − aᵀz − b)² + α‖a‖². A penalty λ on the mean error of features σ(Fx) is α = λ·n/p.

    Without a `dimension`, `rows` and `width` are n/d and p/d, in the limit of large d. With one,
    higher degrees are fitted in turn as min(n, p) passes d², d³, ...; this holds to order 1/d.
    """
    link, sigma = as_link(link), Activation.of(activation)
    require_positive(rows=rows, width=width, dimension=1 if dimension is None else dimension)
    if not (0 <= penalty < math.inf and max(rows, width) < math.inf):
        raise InputError("rows, width and penalty must be finite, and the penalty at least 0.")
    counts = [1.0]
    if dimension:
        counts = [float(math.comb(int(dimension) + k, k + 1)) for k in range(MOST_DEGREE)]
        counts = counts[:1] + [count for count in counts[1:] if count < _UNSEEN * min(rows, width)]
    variance, explained = label_variance(link), degree_variances(link, len(counts))
    powers = sigma.coefficients(len(counts))[1:] ** 2
    # The last entry of each is all higher degrees, and the label's noise.
    powers = np.append(powers, max(sigma.variance - powers.sum(), 0))
    explained = np.append(explained, max(variance - explained.sum(), 0))
    values = powers / np.append(counts, math.inf)
    penalty = max(penalty, _LEAST_PENALTY * float(powers.sum()))

    effective = _effective_penalty(powers, values, rows, width, penalty)
    resolvent = 1 / (values + effective)
    freedom, squared = powers @ resolvent, powers @ (values * resolvent**2)
    used = freedom / width
    overfit = width / rows * (used**2 + (1 - used) ** 2 * squared / (width - squared))
    scatter = powers @ resolvent**2 / (width - squared)  # what drawing F adds to the bias
    bias = explained @ ((effective * resolvent) ** 2 * (1 + scatter * values))
    test = float(bias / (1 - overfit)) if overfit < 1 else math.inf
    train = bias * (1 - freedom / rows) ** 2 / max(1 - overfit, 1e-300)
    return RidgeErrors(test, float(train), variance)


def plateau_errors(link: Link | str, degree: int = 4) -> np.ndarray:
    """The error of the best polynomial of each degree κ from 0 to `degree`. Random features reach
    it, and no less, while d^κ ≪ min(n, p) ≪ d^(κ+1), if no b_k up to there is 0."""
    link = as_link(link)
    require_positive(degree=degree)
    return (label_variance(link) - np.append(0, degree_variances(link, degree).cumsum())).clip(0)


def label_variance(link: Link) -> float:
    nodes = joint_nodes(link, noisy=False)
    return float(nodes.weights @ (nodes.y - nodes.weights @ nodes.y) ** 2) + link.noise**2


@lru_cache(maxsize=16)
def degree_variances(link: Link, degree: int) -> np.ndarray:
    """The label's variance in each Hermite degree from 1 to `degree`. Read only."""
    if math.comb(link.rank + degree, degree) > _MOST_TERMS:
        raise InputError(
            f"A link of rank {link.rank} has over {_MOST_TERMS} Hermite terms up to degree "
            f"{degree}, which is too many for quadrature. Lower the rank, the degree or the sizes."
        )
    variances = np.zeros(degree + 1)
    for powers, coefficient in hermite_coefficients(link, degree).items():
        variances[sum(powers)] += coefficient**2
    return variances[1:]


def _effective_penalty(
    powers: np.ndarray, values: np.ndarray, rows: float, width: float, penalty: float
) -> float:
    """The ν with ν·(1 − df/p)·(n − df) = penalty, where df = Σ power/(value + ν) < min(n, p)."""
    total, fewer = float(powers.sum()), min(rows, width)
    if not total > 0:
        raise InputError("The activation is constant, so its features are too. Choose another.")
    low, high = math.log(penalty / rows), math.log(2 * total / fewer + 4 * penalty / rows)
    for _ in range(100):
        middle = (low + high) / 2
        freedom = powers @ (1 / (values + math.exp(middle)))
        left = math.exp(middle) * (1 - freedom / width) * (rows - freedom)
        low, high = (low, middle) if freedom < fewer and left > penalty else (middle, high)
    return math.exp(high)
