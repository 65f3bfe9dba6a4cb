"""State evolution: the overlap matrix of each iteration of AMP as d → ∞, and its test error."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError, suggest
from lofistream.multiindex.theory.channel import Denoising, Slicing, channel_for, of_eigenvalues
from lofistream.multiindex.theory.nodes import WIDENING, check_alpha, check_rank, wide_points
from lofistream.multiindex.theory.spectrum import spectral_limit

MOST_ITERATIONS = 500
_STARTS = {"random": 0.01, "informed": 0.999}


@dataclass(frozen=True)
class Evolution:
    overlaps: np.ndarray  # M [iteration, rank, rank], from the start on
    converged: bool

    @property
    def matrix(self) -> np.ndarray:
        return self.overlaps[-1]

    @property
    def overlap(self) -> float:
        """tr M / r at the end."""
        return float(np.trace(self.matrix)) / len(self.matrix)


def state_evolution(
    link: Link | str,
    alpha: float,
    start: Any = "random",
    side_information: float = 0.0,
    iterations: int | None = None,
    points: int | None = None,
) -> Evolution:
    """AMP's overlap matrix M at each iteration (`overlaps`), and its last `overlap`, as d → ∞.

    It iterates M ← A(I + A)⁻¹, for A = α·E[g gᵀ] + λ/(1 − λ)·I and λ = `side_information`.
    `start` is "random", "spectral", "informed", an overlap or a matrix. It runs for `iterations`,
    or else until M settles. `points`, a power of two, sets the size of the quadrature.
    """
    link = as_link(link)
    check_alpha(alpha)
    if not (isinstance(side_information, Real) and 0 <= side_information < 1):
        raise InputError(f"side_information must be in [0, 1), not {side_information!r}.")
    if iterations is not None and not (isinstance(iterations, Integral) and iterations >= 0):
        raise InputError(f"iterations must be a whole number, not {iterations!r}.")
    if points is not None and points not in (2**k for k in range(8, 21)):
        raise InputError(f"points must be a power of two from 256 to 1,048,576, not {points!r}.")
    channel, prior = channel_for(link, points), side_information / (1 - side_information)
    first = _start(link, alpha, start)
    if isinstance(start, str):  # what the side information gives is known from the start
        first = of_eigenvalues(first, lambda m: m.clip(side_information))
    found = evolve(channel, alpha, first, prior, iterations)
    values = np.linalg.eigvalsh(found.matrix)
    partial = found.converged and not np.allclose(values, values.round(), atol=1e-6)
    if partial and isinstance(channel, Slicing) and iterations is None and points is None:
        last = evolve(channel.finer(), alpha, found.matrix, prior)
        return Evolution(np.concatenate([found.overlaps, last.overlaps[1:]]), last.converged)
    return found


def evolve(
    channel: Denoising | Slicing,
    alpha: float,
    start: np.ndarray,
    prior: float = 0.0,
    iterations: int | None = None,
    within: np.ndarray | None = None,
) -> Evolution:
    """`within` is an orthonormal basis of the only directions that may be learned."""
    basis, least = np.eye(len(start)) if within is None else within, channel.resolution
    overlaps, settled = [start], False

    def steps(overlap: np.ndarray) -> Iterator[np.ndarray]:
        while True:
            # An overlap that has died away is held just above 0, from where it can grow again.
            held = basis @ of_eigenvalues(basis.T @ overlap @ basis, lambda m: m.clip(least))
            gains = alpha * basis.T @ channel.at(held @ basis.T).first() @ basis
            overlap = of_eigenvalues(gains, lambda a: _overlap(a.clip(0) + prior, least))
            yield (overlap := basis @ overlap @ basis.T)

    for overlap in islice(steps(start), MOST_ITERATIONS if iterations is None else iterations):
        overlaps.append(overlap)
        if (settled := _settled(overlaps[-3:], least)) and iterations is None:
            break
    return Evolution(np.array(overlaps), settled)


def bayes_error(link: Link | str, overlap: Any) -> float:
    """The mean squared error, against noisy labels, of the best prediction from this overlap
    (a number or M). It is half the mean squared difference of two labels that share their ω."""
    link = as_link(link)
    check_rank(link)
    overlap, rank = _as_matrix(overlap, link.rank), link.rank
    spread = of_eigenvalues(overlap, lambda m: np.sqrt((1 - m * m).clip(0, 1)))
    # Each of the two z must reach as far into the tails as one alone does.
    points, weights = wide_points(2**17, 2 * (rank + bool(link.sampler)), widening=2 * WIDENING)
    first = points[:, :rank]
    labels = [
        link.labels(z, points[:, -k]) if link.sampler else link(z)
        for k, z in enumerate((first, first @ overlap + points[:, rank : 2 * rank] @ spread), 1)
    ]
    return float(weights @ (labels[0] - labels[1]) ** 2 / 2 + link.noise**2)


def _overlap(gains: np.ndarray, least: float) -> np.ndarray:
    overlaps = gains / (1 + gains)
    return np.where(np.minimum(overlaps, 1 - overlaps) < least, overlaps.round(), overlaps)


def _settled(last: list[np.ndarray], resolution: float) -> bool:
    """Whether the steps still to come, if they shrink as these did, add up to nothing."""
    if len(last) < 3:
        return False
    before, step = (float(abs(b - a).max()) for a, b in pairwise(last))
    old, new = (np.linalg.eigvalsh(m).clip(resolution, 1 - resolution) for m in last[1:])
    if ((new > 1.005 * old) | (1 - new < 0.95 * (1 - old))).any():  # leaving 0, or closing on 1
        return False
    left = step * step / (before - step) if step < before else math.inf
    return min(max(left, step), 20 * step) < 2 * resolution


def _start(link: Link, alpha: float, start: Any) -> np.ndarray:
    if not isinstance(start, str):
        return _as_matrix(start, link.rank)
    if start == "spectral":
        return spectral_limit(link, alpha).matrix
    if start not in _STARTS:
        raise InputError(f"There is no start {start!r}. {suggest(start, [*_STARTS, 'spectral'])}")
    return _STARTS[start] * np.eye(link.rank)


def _as_matrix(overlap: Any, rank: int) -> np.ndarray:
    with suppress(TypeError, ValueError):  # from what is not numbers
        matrix = np.asarray(overlap, float)
        matrix = matrix * np.eye(rank) if not matrix.ndim else matrix
        if matrix.shape == (rank, rank) and np.allclose(matrix, matrix.T, atol=1e-6):
            values = np.linalg.eigvalsh(matrix)
            if -1e-6 <= values[0] <= values[-1] <= 1 + 1e-6:
                return matrix
    raise InputError(
        f"An overlap is a number from 0 to 1, or a symmetric {rank}×{rank} matrix with such "
        f"eigenvalues, not {overlap!r}."
    )
