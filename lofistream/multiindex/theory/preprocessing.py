"""The label weights with which a spectral estimator reaches the threshold."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError
from lofistream.multiindex.theory.laws import SLICES, exact_rule, slices_of
from lofistream.multiindex.theory.slices import Slices

CLIP = -20.0
_SAMPLED_SLICES = 256  # above rank 1, where finer slices would be mostly sampling error


@dataclass(frozen=True)
class OptimalWeights:
    """T(y) = I − E[zzᵀ | y]⁻¹, as a table that is interpolated on the device of y."""

    labels: Array  # [knot], increasing
    table: Array  # T [knot, rank, rank]
    single: Array  # [knot]: the same from tr E[zzᵀ | y]/rank
    axes: Array | None  # [rank, direction]: eigenvectors that every T(y) shares, if any
    scalar: bool  # whether T(y) is a multiple of I, so that nothing is lost by the single weight

    def __call__(self, y: Array) -> Array:
        """The best single weight for each row."""
        return self._interpolated(y, self.single[:, None])[:, 0]

    def matrices(self, y: Array) -> Array:
        """[row, rank, rank]"""
        flat = self.table.reshape(len(self.labels), -1)
        return self._interpolated(y, flat).reshape(len(y), *self.table.shape[1:])

    def along_axes(self, y: Array) -> Array:
        """The eigenvalues [row, direction] of T(y)."""
        if self.axes is None:
            raise InputError("These weights share no eigenvectors. Use their `matrices`.")
        return self._interpolated(y, ((self.table @ self.axes) * self.axes).sum(axis=1))

    def _interpolated(self, y: Array, columns: Array) -> Array:
        xp, (labels, columns) = namespace(y), beside(y, (self.labels, columns))
        place = xp.interp(y.astype(np.float64), labels, xp.arange(float(len(labels))))
        low = place.astype(np.int64)
        high, part = xp.minimum(low + 1, len(labels) - 1), (place - low)[:, None]
        return (1 - part) * columns[low] + part * columns[high]


def optimal_weights(link: Link | str, clip: float = CLIP) -> OptimalWeights:
    """The label weights T(y) = I − E[zzᵀ | y]⁻¹ of the best spectral estimator, as a function.

    Called on labels, it gives one weight a row; its `matrices` gives T itself. Eigenvalues of T are
    kept above `clip`, which trades a little overlap for fewer passes.
    """
    link = as_link(link)
    if not (isinstance(clip, Real) and clip < 0):
        raise InputError(f"clip is the lowest weight, and must be negative, not {clip!r}.")
    slices = weight_slices(link)
    excesses, rank = slices.excesses.mean(axis=0), link.rank

    def weight(excess: np.ndarray) -> np.ndarray:
        return np.maximum(1 - 1 / np.maximum(1 + excess, 1e-12), clip)

    level = np.trace(excesses, axis1=1, axis2=2) / rank
    scalar = _explains(slices, level[:, None, None] * np.eye(rank))
    axes = np.eye(rank) if scalar else _shared_axes(slices)
    if axes is None:
        values, vectors = np.linalg.eigh(excesses)
    else:
        values = level[:, None] * np.ones(rank) if scalar else ((excesses @ axes) * axes).sum(1)
        vectors = axes[None]
    table = (vectors * weight(values)[:, None]) @ vectors.transpose(0, 2, 1)
    return OptimalWeights(slices.labels, table, weight(level), axes, scalar)


def weight_slices(link: Link) -> Slices:
    return slices_of(link, SLICES if link.rank == 1 or exact_rule(link) else _SAMPLED_SLICES)


def _shared_axes(slices: Slices) -> np.ndarray | None:
    """If the G(y) commute, any generic combination of them has their eigenvectors."""
    excesses, rank = slices.excesses.mean(axis=0), slices.rank
    flat = excesses.reshape(len(excesses), -1)
    strengths, modes = np.linalg.eigh(flat.T * slices.shares @ flat)
    modes = (modes * np.sqrt(strengths.clip(0)))[:, -rank:]
    best, least = None, np.inf
    for mixture in np.random.default_rng(0).standard_normal((8, rank)):
        _, axes = np.linalg.eigh((modes @ mixture).reshape(rank, rank))
        kept = (axes * ((excesses @ axes) * axes).sum(axis=1)[:, None]) @ axes.T
        lost = slices.shares @ ((excesses - kept) ** 2).sum(axis=(1, 2))
        if lost < least and _explains(slices, kept):
            best, least = axes, lost
    return best


def _explains(slices: Slices, excesses: np.ndarray) -> bool:
    """Whether G differs from `excesses` by no more than its sampling error."""

    def energy(values: np.ndarray) -> float:
        return float(slices.shares @ (values**2).sum(axis=(1, 2)))

    first, second = slices.excesses
    pooled = (first + second) / 2
    return energy(pooled - excesses) <= energy(first - second) / 2 + 1e-4 * energy(pooled) + 1e-20
