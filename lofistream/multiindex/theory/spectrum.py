"""The limit of a spectral estimator, for any bounded weights T(y), scalar or matrix.

The operator is B ↦ Ê[x (xᵀB) T(y)]. To the right of its bulk, each λ has an r×r matrix S with
    λ·I = S/α + E F,    F = T (S − T)⁻¹ S,
and λ is an outlier when it is also an eigenvalue of B ↦ E[zzᵀ B F], on r×r matrices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError
from lofistream.multiindex.theory.laws import slices_of
from lofistream.multiindex.theory.nodes import check_alpha
from lofistream.multiindex.theory.preprocessing import CLIP, optimal_weights, weight_slices
from lofistream.multiindex.theory.slices import Slices, slice_sums

_GROUPS = 400
_TIE = 1e-4


@dataclass(frozen=True)
class SpectralLimit:
    matrix: np.ndarray  # UᵀÛ ÛᵀU, for the top r left singular vectors Û of the outliers
    eigenvalues: np.ndarray  # the outliers, largest first; for scalar weights, of Ê[t x xᵀ]
    edge: float  # where the bulk ends

    @property
    def overlap(self) -> float:
        return float(np.trace(self.matrix)) / len(self.matrix)


def spectral_limit(
    link: Link | str,
    alpha: float,
    weights: Callable[[np.ndarray], np.ndarray] | None = None,
    clip: float = CLIP,
) -> SpectralLimit:
    """A spectral estimator's `overlap`, `eigenvalues` and bulk `edge`, as d → ∞ with n = alpha·d.

    `weights` takes labels to [row] or [row, rank, rank]. By default they are the optimal ones,
    with this `clip`. The largest eigenvalues count, not the largest in magnitude.
    """
    link = as_link(link)
    check_alpha(alpha)
    slices, rank = slices_of(link) if weights else weight_slices(link), link.rank
    if weights is None:
        optimal = optimal_weights(link, clip)
        weights = optimal if optimal.scalar else optimal.matrices
    table = _checked(weights, slices.labels, rank)
    nothing = np.zeros((rank, rank)), np.zeros(0)
    if _unbounded(weights, slices, table):
        return SpectralLimit(*nothing, math.inf)
    if (scale := float(abs(table).max())) < 1e-9:
        return SpectralLimit(*nothing, 0.0)
    operator = LimitOperator(alpha, *_grouped(slices, table))
    edge = operator.edge(scale * (1 + alpha**-0.5) ** 2 * table.shape[1])
    outliers = operator.outliers(edge)
    if not outliers:
        return SpectralLimit(*nothing, edge)
    return SpectralLimit(operator.overlap(outliers), np.array([o[0] for o in outliers]), edge)


@dataclass(frozen=True)
class LimitOperator:
    alpha: float
    shares: np.ndarray  # [slice]
    weights: np.ndarray  # T [slice, width, width], where a scalar has width 1
    squares: np.ndarray  # E[zzᵀ | y] [slice, rank, rank]

    def pairs(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """E[left ⊗ right]: the matrix of X ↦ E[left X rightᵀ]."""
        product = np.tensordot(self.shares[:, None, None] * left, right, (0, 0))
        return product.transpose(0, 2, 1, 3).reshape(left.shape[1] * right.shape[1], -1)

    def solve(self, value: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Q = T(S − T)⁻¹ and F, or None inside the bulk. Newton's steps come down from above."""
        t, width = self.weights, self.weights.shape[1]
        target = value * np.eye(width)
        s = self.alpha * (target - np.tensordot(self.shares, t, 1))
        for _ in range(60):
            try:
                np.linalg.cholesky(np.concatenate([s - t, s[None]]))
            except np.linalg.LinAlgError:
                return None
            q = t @ np.linalg.inv(s - t)
            f, slope = q @ s, np.eye(width**2) / self.alpha - self.pairs(q, q)
            if np.linalg.eigvals(slope).real.min() <= 0:
                return None
            residual = s / self.alpha + np.tensordot(self.shares, f, 1) - target
            step = np.linalg.solve(slope, residual.ravel()).reshape(width, width)
            if abs(step).max() <= 1e-9 * abs(s).max():
                break
            s = s - (step + step.T) / 2
        return q, f

    def edge(self, bound: float) -> float:
        low, high = -2 * bound, 2 * bound
        while high - low > 1e-6 * abs(high) + 1e-18 * bound:
            middle = (low + high) / 2
            low, high = (low, middle) if self.solve(middle) else (middle, high)
        return high

    def signal(self, value: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q, and the eigenpairs of B ↦ E[zzᵀ B F] from the largest down."""
        solved = self.solve(value)
        assert solved is not None
        values, vectors = np.linalg.eigh(self.pairs(self.squares, solved[1]))
        return solved[0], values[::-1], vectors[:, ::-1]

    def outliers(self, edge: float) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """Each one's eigenvalue, its Q, and the part B [rank, width] of it that lies along U."""
        _, bounds, _ = self.signal(edge)
        found: list[tuple[float, np.ndarray, np.ndarray]] = []
        while (k := len(found)) < len(bounds) and bounds[k] > edge + _TIE * abs(edge) + 1e-9:
            value = brentq(lambda v, k=k: self.signal(v)[1][k] - v, edge, bounds[k], rtol=1e-8)
            q, values, vectors = self.signal(value)
            tied = vectors.T[k:][values[k:] >= values[k] - _TIE * abs(values[k])]
            found += [(value, q, vector.reshape(-1, q.shape[1])) for vector in tied]
        return found

    def overlap(self, outliers: list[tuple[float, np.ndarray, np.ndarray]]) -> np.ndarray:
        count, (rank, width) = len(outliers), outliers[0][2].shape
        gram = np.empty((count, width, count, width))  # of the eigenvectors' columns
        for k, (_, q_k, b_k) in enumerate(outliers):
            for j, (_, q_j, b_j) in enumerate(outliers):
                left = q_k.transpose(0, 2, 1)
                driven = np.tensordot(self.shares, left @ b_k.T @ self.squares @ b_j @ q_j, 1)
                slope = np.eye(width**2) / self.alpha - self.pairs(left, q_j.transpose(0, 2, 1))
                noise = np.linalg.solve(slope, driven.ravel()).reshape(width, width)
                gram[k, :, j] = b_k.T @ b_j + noise
        sizes, mixtures = np.linalg.eigh(np.einsum("kaja->kj", gram))
        orthonormal = np.kron(mixtures / np.sqrt(sizes), np.eye(width))
        gram = orthonormal.T @ gram.reshape(count * width, -1) @ orthonormal
        sizes, right = (part[..., -rank:] for part in np.linalg.eigh(gram))
        signal = np.hstack([b for *_, b in outliers]) @ orthonormal @ right
        signal = signal[:, sizes > 1e-3] / np.sqrt(sizes[sizes > 1e-3])
        return signal @ signal.T


def _checked(weights: Callable, labels: np.ndarray, rank: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        table = np.asarray(weights(labels.copy()), float)
    if table.shape not in ((len(labels),), (len(labels), rank, rank)):
        raise InputError(
            f"weights must return [row] or [row, {rank}, {rank}] for labels [row], but returned "
            f"the shape {table.shape} for {len(labels)} labels."
        )
    if not np.isfinite(table).all():
        raise InputError("weights returned NaN or infinity. Clip them.")
    return table[:, None, None] if table.ndim == 1 else (table + table.transpose(0, 2, 1)) / 2


def _unbounded(weights: Callable, slices: Slices, table: np.ndarray) -> bool:
    """Whether the weights keep growing along a tail of y. Single rows then drown any signal."""
    tops = np.linalg.eigvalsh(table)[:, -1]
    for side in (slice(None), slice(None, None, -1)):
        labels, shares = slices.labels[side], slices.shares[side]
        near, far, end = labels[shares.cumsum().searchsorted([1e-2, 1e-4, 1e-6])]
        if abs(end - far) > abs(far - near) / 3 > 0:
            with np.errstate(all="ignore"):
                beyond = np.max(weights(np.array([end + 1e6 * (end - near)])))
            if beyond > 2 * abs(tops.max()):
                return True
    return False


def _grouped(slices: Slices, table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shares, T and E[zzᵀ | y], with neighbours whose weights are alike merged, for speed."""
    rank, shares = slices.rank, slices.shares
    sizes = abs(table).max(axis=(1, 2))
    usual = np.quantile(sizes[sizes > 0], 0.5, weights=shares[sizes > 0], method="inverted_cdf")
    moves = np.pad(abs(np.diff(np.arcsinh(table / usual), axis=0)).max(axis=(1, 2)), (1, 0))
    numbers = (_GROUPS * moves.cumsum() / max(moves.sum(), 1e-300)).astype(int)
    squares = slices.excesses.mean(axis=0) + np.eye(rank)
    terms = [1.0, *table.reshape(len(shares), -1).T, *squares.reshape(len(shares), -1).T]
    sums = slice_sums(numbers, _GROUPS + 1, shares, terms)
    sums = sums[sums[:, 0] > 1e-14]
    means = sums[:, 1:] / sums[:, :1]
    weights, squares = np.split(means, [table[0].size], axis=1)
    return sums[:, 0], weights.reshape(-1, *table.shape[1:]), squares.reshape(-1, rank, rank)
