"""What rows that a solve did not see say of its directions: E[s sᵀ | y] for their scores s."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.base import FeatureMap
from lofistream.features.fluctuations import row_choices
from lofistream.multiindex.slices import slice_of

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Fold(FeatureMap):
    """Adds "held" for one of `folds` disjoint sets of rows, and sets their weights to zero."""

    seed: int
    index: int
    folds: int
    copies: int = 1  # consecutive rows that are one example

    def __call__(self, tile: Tile) -> Tile:
        held = row_choices(tile, self.seed, self.copies, 1, self.folds) == self.index
        return tile.updated(held=held[:, 0], w=tile["w"] * ~held)

    def fields(self, before: Fields) -> Fields:
        return {**before, "held": Field((), np.dtype(bool))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=200, scratch=40 + before["w"].nbytes)


@dataclass(frozen=True)
class Profile:
    """E[s sᵀ | slice] − I for scores that are made white, as `excess` [slice, score, score]."""

    excess: np.ndarray
    counts: np.ndarray  # of held-out rows
    kurtosis: float  # the greatest of any score

    @property
    def shares(self) -> np.ndarray:
        return self.counts / max(self.counts.sum(), 1)

    @property
    def energy(self) -> np.ndarray:
        """Ê[G²], less what sampling adds to it."""
        slices, size = np.count_nonzero(self.counts), self.excess.shape[1]
        noise = (slices - 1) * (size + self.kurtosis - 2) / max(self.counts.sum(), 1)
        return np.tensordot(self.shares, self.excess @ self.excess, 1) - noise * np.eye(size)

    def along(self, axes: np.ndarray) -> "Profile":
        return replace(self, excess=axes.T @ self.excess @ axes)

    def as_scalar(self) -> "Profile":
        """The mean over directions, each by its strength; or the strongest, if they cancel."""
        values, axes = np.linalg.eigh(self.energy)
        weights = values.clip(0) if values[-1] > 0 else np.ones(len(values))
        mean = self.along(axes).excess.diagonal(axis1=1, axis2=2) @ weights / weights.sum()
        if self.shares @ mean**2 > 0.15 * values[-1]:
            return replace(self, excess=mean[:, None, None])
        largest = self.excess[np.argmax(self.shares * (self.excess**2).sum(axis=(1, 2)))]
        values, axes = np.linalg.eigh(largest)
        return self.along(axes[:, [np.argmax(abs(values))]])

    def agreement(self, matrices: np.ndarray) -> np.ndarray:
        """For each direction, by how many standard errors s sᵀ rises with the weights T."""
        if matrices.shape[1] == 1:
            matrices = matrices * np.eye(self.excess.shape[1])
        centred = matrices - np.tensordot(self.shares, matrices, 1)
        sums, own, whole = (
            self.counts @ each.diagonal(axis1=1, axis2=2)
            for each in (centred @ self.excess, centred**2, centred @ centred)
        )
        variances = (own + whole) * max(self.kurtosis - 1, 2) / 2
        return sums / np.sqrt(np.where(variances > 0, variances, np.inf))


@dataclass(frozen=True)
class HeldProfile(Statistic[Profile]):
    """Of the scores in x, over the rows that are "held"."""

    edges: Array

    def add(self, accumulator: Array | None, tile: Tile) -> Array:
        xp, scores = namespace(self.edges), tile.flat().astype(_DOUBLE)
        squares = (scores[:, :, None] * scores[:, None]).reshape(len(tile), -1)
        terms = xp.concatenate([xp.ones((len(tile), 1)), (scores**2) ** 2, squares], axis=1)
        members = slice_of(tile["y"], self.edges)[:, None] == xp.arange(len(self.edges) + 1)
        sums = matmul((members & tile["held"][:, None]).astype(_DOUBLE).T, terms)
        return sums if accumulator is None else accumulator + sums

    def finish(self, total: Array, rows: int) -> Profile:
        total = to_host(total)
        size = math.isqrt(total.shape[1])
        counts, fourths, squares = total[:, 0], total[:, 1 : 1 + size], total[:, 1 + size :]
        squares, held = squares.reshape(-1, size, size), max(counts.sum(), 1)
        pooled = squares.sum(axis=0) / held
        values, axes = np.linalg.eigh(pooled)
        kept = values > 1e-10 * values[-1]
        root = axes[:, kept] / np.sqrt(values[kept]) @ axes[:, kept].T
        excess = root @ (squares - counts[:, None, None] * pooled) @ root
        kurtosis = fourths.sum(axis=0) / held / (pooled.diagonal() ** 2).clip(np.finfo(float).tiny)
        return Profile(excess / counts[:, None, None].clip(1), counts, float(kurtosis.max()))

    def cost(self, fields: Fields) -> Cost:
        count, size = len(self.edges) + 1, (fields["x"].width + 1) ** 2
        work, held = (
            Cost(operations=2 * count * size, work=4 * count * size),
            10 * count + 16 * size,
        )
        return work + Cost(traffic=2 * held, scratch=held) + sum_cost(count * size)
