"""The label-weighted moments. Ê is the mean over rows; z is "x" flattened, and is not centred."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import weighted_product
from lofistream.arrays.symmetric import GramSum, Triangle, gram_cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic


class ArraySum(Statistic[np.ndarray]):
    """The mean over rows of an array, of which `term` gives one tile's sum."""

    @abstractmethod
    def term(self, tile: Tile) -> Array: ...

    def add(self, accumulator: Array | None, tile: Tile) -> Array:
        if accumulator is None:
            return self.term(tile).astype(np.float64)
        accumulator += self.term(tile)
        return accumulator

    def finish(self, total: np.ndarray, rows: int) -> np.ndarray:
        return total / rows


@dataclass(frozen=True)
class Linear(ArraySum):
    """u = Ê[w z], as [label, feature]."""

    def term(self, tile: Tile) -> Array:
        z = tile.flat()
        return tile["w"].astype(z.dtype).T @ z

    def cost(self, fields: Fields) -> Cost:
        x, values = fields["x"], fields["x"].width * fields["w"].width
        return product_cost(2 * values, x.dtype) + sum_cost(values) + Cost(traffic=x.nbytes)


@dataclass(frozen=True)
class MeanSquare(ArraySum):
    """Ê‖a‖² for the array `name`."""

    name: str

    def term(self, tile: Tile) -> Array:
        array = tile[self.name]
        return namespace(array).vdot(array, array).reshape(1)

    def cost(self, fields: Fields) -> Cost:
        return sum_cost(1) + Cost(traffic=fields[self.name].nbytes / 2)


@dataclass(frozen=True)
class Product(ArraySum):
    """C V = Ê[w z (zᵀV)] for a block V [feature, column], without forming C."""

    block: Array

    def term(self, tile: Tile) -> Array:
        z = tile.flat()
        return weighted_product(z, tile["w"][:, 0].astype(z.dtype), self.block)

    def cost(self, fields: Fields) -> Cost:
        x = fields["x"]
        # Both products copy z into BLAS's own layout, which is most of the time for a thin block.
        copying = Cost(traffic=2 * x.nbytes, scratch=2 * self.block[0].nbytes)
        return product_cost(4 * self.block.size, x.dtype) + sum_cost(self.block.size) + copying


@dataclass(frozen=True)
class Quadratic(Statistic[np.ndarray]):
    """C = Ê[w z zᵀ] for one column of w: rows scaled by √|w|, and a Gram product a sign."""

    label: int = 0

    def add(self, accumulator: GramSum | None, tile: Tile) -> GramSum:
        z, w = tile.flat(), tile["w"][:, self.label]
        xp, accumulator = namespace(z), accumulator or GramSum(z)
        for sign in (1.0, -1.0):
            chosen = xp.flatnonzero(sign * w > 0)
            rows = xp.take(z, chosen, axis=0)
            rows *= xp.sqrt(sign * w[chosen, None]).astype(z.dtype)
            accumulator.add(rows, sign)
        return accumulator

    def seal(self, accumulator: GramSum) -> Triangle:
        return accumulator.triangle()

    def finish(self, total: Triangle, rows: int) -> np.ndarray:
        return total.dense(1 / rows)

    def cost(self, fields: Fields) -> Cost:
        return gram_cost(fields["x"].width, fields["x"].dtype)
