"""Vector labels as contrasts w_a, and M = Σ_a C_a² for their moments C_a = Ê[w_a z zᵀ]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, beside
from lofistream.engine.passes import Pass, Statistic
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.features.weights import ClassWeights
from lofistream.linalg.operator import project_away
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassQuadratics
from lofistream.sums.fans import FanIn, FanOut
from lofistream.sums.moments import Quadratic


@dataclass(frozen=True)
class Contrasts:
    """The `count` columns of w."""

    count: int

    @property
    def rank(self) -> int:
        """The most that are linearly independent."""
        return self.count

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        """What a pass needs before it can read them from w."""
        return ()

    def quadratics(self, width: int) -> tuple[Statistic[Any], ...]:
        return tuple(map(Quadratic, range(self.count)))

    def matrices(self, quadratics: Sequence[Any]) -> Iterator[Array]:
        """Each C_a."""
        return iter(quadratics)

    def fan_out(self, block: Array, view: View) -> Statistic[Array]:
        return FanOut(block, self.count, view)

    def between(self, fanned: Array) -> Array:
        """From what `fan_out` sums, the blocks from which `fan_in` sums M V."""
        return fanned

    def fan_in(self, blocks: Array, view: View) -> Statistic[Array]:
        return FanIn(blocks, view)

    def squares(self, quadratics: Sequence[Any], removed: Array) -> Array:
        """Σ_a (P C_a P)², where P projects away the orthonormal columns of `removed`."""
        total = 0
        for matrix in self.matrices(quadratics):
            matrix = project_away(project_away(matrix, removed).T, removed)
            total += matrix @ matrix.T
        return total


@dataclass(frozen=True)
class ClassContrasts(Contrasts):
    """w_j = (1(y = j) − π_j)/√π_j: whitened one-hot labels, up to a rotation that M does not see.

    Then C_j = (R_j − π_j Σ_i R_i)/√π_j, for the moments R_j of each class's own rows.
    """

    shares: np.ndarray  # π; 0 for a class without training rows
    centred: bool

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.shares)) - self.centred

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        return (ClassWeights(self._offsets, self._gains),)

    def quadratics(self, width: int) -> tuple[Statistic[Any], ...]:
        return (ClassQuadratics(width, self.count),)

    def matrices(self, quadratics: Sequence[Any]) -> Iterator[Array]:
        (sums,), offsets, gains = quadratics, self._offsets.tolist(), self._gains.tolist()
        pooled = sums.pooled()
        for label in np.flatnonzero(self.shares).tolist():
            matrix = sums.moment(label)
            matrix -= offsets[label] * pooled
            matrix *= gains[label]
            yield matrix

    def fan_out(self, block: Array, view: View) -> Statistic[Array]:
        return ClassFanOut(block, self.count, view)

    def between(self, fanned: Array) -> Array:
        # Σ_j C_j (C_j V) = Σ_j R_j (C_j V)/√π_j, because Σ_j √π_j C_j = 0 for centred labels.
        offsets, gains = beside(fanned, (self._offsets[:, None, None], self._gains[:, None, None]))
        blocks = offsets * -fanned.sum(axis=0)
        blocks += fanned
        blocks *= gains**2
        return blocks

    def fan_in(self, blocks: Array, view: View) -> Statistic[Array]:
        return ClassFanIn(blocks, view)

    @property
    def _offsets(self) -> np.ndarray:
        return self.shares * self.centred

    @property
    def _gains(self) -> np.ndarray:
        return 1 / np.sqrt(np.where(self.shares > 0, self.shares, np.inf))


@dataclass(frozen=True)
class StreamedSquares:
    """Σ_a C_a P C_a as a SymmetricOperator, for a P that projects away the columns of `removed`.

    Each product is two passes: one sums every C_a V, and the next Σ_a C_a (P C_a V).
    """

    stream: Stream
    view: View
    contrasts: Contrasts
    removed: Array

    def statistic(self, block: Array) -> Statistic[Array]:
        """Of the first pass."""
        return self.contrasts.fan_out(self._narrowed(block), self.view)

    def completed(self, fanned: Array) -> Array:
        """The product, from the sum of `statistic`."""
        blocks = self._narrowed(project_away(self.contrasts.between(fanned), self.removed))
        return self.stream.run_on_device(Pass((self.contrasts.fan_in(blocks, self.view),)))[0]

    def __matmul__(self, block: Array) -> Array:
        return self.completed(self.stream.run_on_device(Pass((self.statistic(block),)))[0])

    def _narrowed(self, block: Array) -> Array:
        return block.astype(self.stream.features.fields["x"].dtype, order="C", copy=False)
