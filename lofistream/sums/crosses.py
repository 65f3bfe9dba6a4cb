"""Moments of one named array against another. Any axes before the last are positions."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.positions import one_position, position_count, repeated
from lofistream.features.views import View
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class Cross(ArraySum):
    """Ê[a bᵀ] for the arrays `left` and `right`; with a `block` V, Ê[a (bᵀV)] instead.

    It is summed over positions, of which both must have as many.
    """

    left: str
    right: str
    block: Array | None = None

    def term(self, tile: Tile) -> Array:
        left, right = (a.reshape(-1, a.shape[-1]) for a in (tile[self.left], tile[self.right]))
        return matmul(left.T, right if self.block is None else matmul(right, self.block))

    def cost(self, fields: Fields) -> Cost:
        left, right = (one_position(fields[name]) for name in (self.left, self.right))
        return repeated(self._cost(left, right), position_count(fields[self.left]))

    def _cost(self, left: Field, right: Field) -> Cost:
        if self.block is None:  # each tile's term is added to the whole sum
            size = left.width * right.width
            return product_cost(2 * size, left.dtype) + sum_cost(size) + Cost(traffic=size / 25)
        columns, view = self.block.shape[1], View()
        products = view.product_cost(left, columns) + view.product_cost(right, columns)
        return products + sum_cost(left.width * columns)


@dataclass(frozen=True)
class Squares(ArraySum):
    """Ê[(aᵀv)²] for the array `name` and each column v of `block`, averaged over positions.

    A block as long as a whole row takes it flattened.
    """

    name: str
    block: Array

    def term(self, tile: Tile) -> Array:
        rows = tile[self.name].reshape(-1, len(self.block))
        return (matmul(rows, self.block) ** 2).sum(axis=0) / (len(rows) // len(tile))

    def cost(self, fields: Fields) -> Cost:
        columns, field = self.block.shape[1], fields[self.name]
        squared = Cost(scratch=columns * field.dtype.itemsize)
        each = View().product_cost(Field(self.block.shape[:1], field.dtype), columns) + squared
        return repeated(each, field.width // len(self.block)) + sum_cost(columns)
