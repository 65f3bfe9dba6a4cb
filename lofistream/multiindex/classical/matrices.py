"""The matrices of SIR, SAVE and pHd: their sums, and what is made of them between passes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, namespace, to_device, to_host
from lofistream.arrays.symmetric import GramSum
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.engine.passes import Pass
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.features.fluctuations import row_choices
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.linalg.orthogonal import fix_signs
from lofistream.multiindex.whitening import Whitening
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassMoments, ClassQuadratics
from lofistream.sums.moments import Quadratic


@dataclass(frozen=True)
class Affine(FeatureMap):
    """x becomes (1, x − origin), whose second moments hold the count and the mean too."""

    origin: Array  # near the mean, so that nothing cancels

    def __call__(self, tile: Tile) -> Tile:
        x, xp = tile.flat(), namespace(self.origin)
        rows = xp.empty((len(x), x.shape[1] + 1), x.dtype)
        rows[:, 0] = 1
        xp.subtract(x, self.origin, out=rows[:, 1:])
        return tile.updated(x=rows)

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((before["x"].width + 1,), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        return Cost(traffic=2 * size, scratch=size)


@dataclass(frozen=True)
class RandomHalves(FeatureMap):
    """w goes to one of two columns at random. Their sum is the label's weight. Their difference is
    a null one, which keeps only how its size goes with x."""

    seed: int
    copies: int = 1  # consecutive rows that are one example

    def __call__(self, tile: Tile) -> Tile:
        half = row_choices(tile, self.seed, self.copies, 1, 2) == namespace(tile["w"]).arange(2)
        return tile.updated(w=tile["w"] * half)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((2,), before["w"].dtype)}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=200, scratch=64)


@dataclass(frozen=True)
class Gram(Quadratic):
    """Ê[x xᵀ], whatever the weights."""

    def add(self, accumulator: GramSum | None, tile: Tile) -> GramSum:
        accumulator = accumulator or GramSum(tile.flat())
        accumulator.add(tile.flat())
        return accumulator


@dataclass(frozen=True)
class HalfQuadratic(Quadratic):
    """For a column of `RandomHalves`. Rows of weight zero cost a CPU nothing."""

    def cost(self, fields: Fields) -> Cost:
        whole = super().cost(fields)
        return replace(whole, operations=whole.operations / 2, work=whole.work / 2)


@dataclass(frozen=True)
class SliceQuadratics(ClassQuadratics):
    """With its own `slicing` of y, so that several can share a pass."""

    slicing: FeatureMap

    def add(self, accumulator: Any, tile: Tile) -> Any:
        return super().add(accumulator, self.slicing(tile))

    def cost(self, fields: Fields) -> Cost:
        return super().cost(fields) + self.slicing.cost(fields)


def about_the_mean(affine: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Ê[w (x − m)(x − m)ᵀ] from the moment of (1, x − origin), for step = m − origin."""
    cross = np.outer(affine[0, 1:] - affine[0, 0] * step / 2, step)
    return affine[1:, 1:] - cross - cross.T


def mean_spread(cross: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A factor [feature, slice] of Σ p_h m_h m_hᵀ, from the covariances p_h m_h."""
    return cross[:, shares > 0] / np.sqrt(shares[shares > 0])


def variance_spread(moments: ClassMoments, whitening: Whitening, dtype: np.dtype) -> np.ndarray:
    """Σ p_h (Σ − Σ_h) Σ⁻¹ (Σ − Σ_h), from each slice's moment of (1, x − origin).

    Products in the sums' own `dtype` round by less than the sums did, as Σ − Σ_h is the smaller.
    """
    root, covariance, total = None, np.eye(moments.width - 1), None
    if whitening.root is not None:
        root, pooled = whitening.root.astype(dtype), moments.pooled()
        covariance = about_the_mean(pooled, pooled[0, 1:])
    for label in range(len(moments.triangles)):
        if (share := (affine := moments.moment(label))[0, 0]) > 0:
            mean, excess = affine[0, 1:] / share, affine[1:, 1:]
            excess *= 1 / share
            excess -= covariance
            excess -= np.outer(mean, mean)
            excess = np.multiply(excess, math.sqrt(share), out=np.empty(excess.shape, dtype))
            factor = excess if root is None else root.T @ excess
            total = total or GramSum(factor)
            total.add(factor)
    assert total
    return total.triangle().dense()


class StreamedVarianceSpread:
    """Σ p_h (I − Σ_h)² of white features, as a SymmetricOperator: a pass for each factor.

    The stream's x is (1, centred x), and `slicing` numbers the slices.
    """

    def __init__(
        self, stream: Stream, slicing: FeatureMap, slices: int, whitening: Whitening
    ) -> None:
        self._stream, self._slicing, self._slices = stream, slicing, slices
        self._dtype, width = stream.features.fields["x"].dtype, stream.features.fields["x"].width
        first = to_host(self._sum(ClassFanOut(np.eye(width, 1, dtype=self._dtype), slices)))
        shares = first[:, :1].clip(np.finfo(np.float32).tiny)
        present = 1.0 * (first[:, :1] > 0)
        self._shares, self._means, self._present, self._root = to_device(
            (shares, first[:, 1:] / shares, present, whitening.root), stream.device
        )

    def __matmul__(self, block: Array) -> Array:
        xp, shares, means = namespace(block), self._shares, self._means
        padded = xp.pad(self._outward(block), ((1, 0), (0, 0))).astype(self._dtype)
        sums = self._sum(ClassFanOut(padded, self._slices))
        within = self._whitened((sums[:, 1:] - means * sums[:, :1]) / shares)
        once = self._present * (block - within)
        # Σ_h times a block is the moment of (1, x) times (−m_hᵀ block, block).
        blocks = self._outward(once)
        blocks = xp.concatenate([-(means * blocks).sum(axis=1, keepdims=True), blocks], axis=1)
        twice = self._sum(ClassFanIn(blocks.astype(self._dtype)))[1:]
        return (shares * once).sum(axis=0) - self._whitened(twice)

    def _outward(self, blocks: Array) -> Array:
        return blocks if self._root is None else self._root @ blocks

    def _whitened(self, sums: Array) -> Array:
        return sums if self._root is None else self._root.T @ sums

    def _sum(self, statistic: ClassFanOut | ClassFanIn) -> Array:
        return self._stream.run_on_device(Pass((statistic,), (self._slicing,)))[0]


def leading_pairs(matrix: np.ndarray, rank: int, *, signed: bool) -> Eigenpairs:
    """By magnitude. Unless the matrix is `signed`, no eigenvalue is below zero."""
    last = len(matrix) - 1
    ranges = [(last + 1 - rank, last)] + [(0, rank - 1)] * signed
    if 8 * rank > last:
        ranges = [(0, last)]
    values, vectors = zip(*(eigh(matrix, subset_by_index=each) for each in ranges), strict=True)
    return exact_pairs(np.hstack(values, dtype=float), np.hstack(vectors, dtype=float), rank)


def exact_pairs(values: np.ndarray, vectors: np.ndarray, rank: int) -> Eigenpairs:
    """The leading ones, by magnitude."""
    order = np.argsort(-abs(values), kind="stable")[:rank]
    return Eigenpairs(
        values[order], fix_signs(vectors[:, order]), np.zeros(rank), rank, True, rank, 0
    )
