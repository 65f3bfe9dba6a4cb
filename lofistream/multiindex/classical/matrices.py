"""The matrices of SIR, SAVE and pHd: their sums, and what is made of them between passes."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.counter import random_choices
from lofistream.arrays.device import Array, namespace, to_device, to_host
from lofistream.arrays.symmetric import GramSum
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.engine.passes import Pass
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.linalg.orthogonal import fix_signs
from lofistream.multiindex.whitening import Frame
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassMoments
from lofistream.sums.moments import Quadratic
from lofistream.sums.spread import Scatter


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
class RandomSigns(FeatureMap):
    """Gives each row's w a random sign, which keeps only how its size goes with x."""

    seed: int

    def __call__(self, tile: Tile) -> Tile:
        numbers = namespace(tile["w"]).arange(tile.start, tile.start + len(tile))
        return tile.updated(w=tile["w"] * (2 * random_choices(self.seed, numbers, 1, 2) - 1))

    def fields(self, before: Fields) -> Fields:
        return before

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=200, scratch=48)


@dataclass(frozen=True)
class Gram(Quadratic):
    """Ê[x xᵀ], whatever the weights."""

    def add(self, accumulator: GramSum | None, tile: Tile) -> GramSum:
        accumulator = accumulator or GramSum(tile.flat())
        accumulator.add(tile.flat())
        return accumulator


def about_the_mean(affine: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Ê[w (x − m)(x − m)ᵀ] from the moment of (1, x − origin), for step = m − origin."""
    cross = np.outer(affine[0, 1:] - affine[0, 0] * step / 2, step)
    return affine[1:, 1:] - cross - cross.T


def in_frame(matrix: np.ndarray, frame: Frame) -> np.ndarray:
    return matrix if frame.root is None else frame.root.T @ matrix @ frame.root


def frame_of(scatter: Scatter, width: int, dtype: np.dtype) -> Frame:
    """From the scatter of x and any columns after it."""
    covariance = scatter.matrix[:width, :width] / scatter.rows
    return Frame.whitening(scatter.mean[:width], covariance, dtype)


def mean_spread(cross: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A factor [feature, slice] of Σ p_h m_h m_hᵀ, from the covariances p_h m_h."""
    return cross[:, shares > 0] / np.sqrt(shares[shares > 0])


def variance_spread(moments: ClassMoments, frame: Frame) -> np.ndarray:
    """Σ p_h (I − Σ_h)², from each slice's moment of (1, x − origin)."""
    total = np.zeros(())
    for label in range(len(moments.triangles)):
        if (share := (affine := moments.moment(label))[0, 0]) > 0:
            excess = in_frame(about_the_mean(affine, affine[0, 1:] / share), frame) / share
            excess[np.diag_indices(len(excess))] -= 1
            total = total + share * (excess @ excess.T)
    return total


class StreamedVarianceSpread:
    """The same as a SymmetricOperator: two passes a product, one for each factor.

    The stream's x is (1, x), and `slicing` numbers the slices.
    """

    def __init__(self, stream: Stream, slicing: FeatureMap, slices: int) -> None:
        self._stream, self._slicing, self._slices = stream, slicing, slices
        self._dtype, width = stream.features.fields["x"].dtype, stream.features.fields["x"].width
        first = to_host(self._sum(ClassFanOut(np.eye(width, 1, dtype=self._dtype), slices)))
        shares = first[:, :1].clip(np.finfo(np.float32).tiny)
        present = 1.0 * (first[:, :1] > 0)
        self._shares, self._means, self._present = to_device(
            (shares, first[:, 1:] / shares, present), stream.device
        )

    def __matmul__(self, block: Array) -> Array:
        xp, shares, means = namespace(block), self._shares, self._means
        padded = xp.pad(block, ((1, 0), (0, 0))).astype(self._dtype)
        sums = self._sum(ClassFanOut(padded, self._slices))
        once = self._present * (block - (sums[:, 1:] - means * sums[:, :1]) / shares)
        # Σ_h times a block is the moment of (1, x) times (−m_hᵀ block, block).
        blocks = xp.concatenate([-(means * once).sum(axis=1, keepdims=True), once], axis=1)
        return (shares * once).sum(axis=0) - self._sum(ClassFanIn(blocks.astype(self._dtype)))[1:]

    def _sum(self, statistic: ClassFanOut | ClassFanIn) -> Array:
        return self._stream.run_on_device(Pass((statistic,), (self._slicing,)))[0]


def exact_pairs(values: np.ndarray, vectors: np.ndarray, rank: int) -> Eigenpairs:
    """The leading ones, by magnitude, of a whole decomposition."""
    order = np.argsort(-abs(values), kind="stable")[:rank]
    return Eigenpairs(
        values[order], fix_signs(vectors[:, order]), np.zeros(rank), rank, True, rank, 0
    )
