"""The label-weighted moments. Ê is the mean over rows; z is "x" flattened, and is not centred."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.cuda.blas import tensor_cores
from lofistream.arrays.device import Array
from lofistream.arrays.symmetric import GramSum, Triangle, gram_cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.views import PacksBlock, View


class ArraySum(Statistic[Array]):
    """The mean over rows of an array, of which `term` gives one tile's sum."""

    @abstractmethod
    def term(self, tile: Tile) -> Array: ...

    def add(self, accumulator: Array | None, tile: Tile) -> Array:
        if accumulator is None:
            return self.term(tile).astype(np.float64)
        accumulator += self.term(tile)
        return accumulator

    def finish(self, total: Array, rows: int) -> Array:
        return total / rows


@dataclass(frozen=True)
class Linear(ArraySum):
    """u = Ê[w z], as [label, feature]."""

    view: View = View()

    def term(self, tile: Tile) -> Array:
        x, w = tile.flat(), tile["w"]
        with tensor_cores(False):  # so thin a product gains nothing from them
            total = self.view.transposed(self.view.prepare(x), w.astype(x.dtype))
        return self.view.unpack(total, w.shape[1]).T

    def cost(self, fields: Fields) -> Cost:
        x, labels = fields["x"], fields["w"].width
        return self.view.product_cost(x, labels) + sum_cost(labels * self.view.feature_count(x))


@dataclass(frozen=True)
class MeanSquare(ArraySum):
    """Ê‖a‖² for the array `name`."""

    name: str
    view: View = View()

    def term(self, tile: Tile) -> Array:
        return self.view.square_norms(tile.flat(self.name)).sum(keepdims=True)

    def cost(self, fields: Fields) -> Cost:
        return sum_cost(1) + Cost(traffic=fields[self.name].nbytes / 2)


@dataclass(frozen=True)
class Product(PacksBlock, ArraySum):
    """C V = Ê[w z (zᵀV)] for a block V [feature, column], without forming C.

    If w has a column for each of V's, each is multiplied by its own C.
    """

    block: Array
    view: View = View()

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        return self.view.weighted(self.view.prepare(x), tile["w"].astype(x.dtype), self._packed)

    def seal(self, accumulator: Array) -> Array:
        return self.view.unpack(accumulator, self.block.shape[1])

    def cost(self, fields: Fields) -> Cost:
        product = self.view.product_cost(fields["x"], self.block.shape[1])
        return product + product + sum_cost(self.block.size)


@dataclass(frozen=True)
class Quadratic(Statistic[Array]):
    """C = Ê[w z zᵀ] for one column of w."""

    label: int = 0

    def add(self, accumulator: GramSum | None, tile: Tile) -> GramSum:
        accumulator = accumulator or GramSum(tile.flat())
        accumulator.add(tile.flat(), tile["w"][:, self.label])
        return accumulator

    def seal(self, accumulator: GramSum) -> Triangle:
        return accumulator.triangle()

    def finish(self, total: Triangle, rows: int) -> Array:
        return total.dense(1 / rows)

    def cost(self, fields: Fields) -> Cost:
        return gram_cost(fields["x"].width, fields["x"].dtype)
