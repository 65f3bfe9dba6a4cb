"""Moments of one named array against another."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Fields, Tile
from lofistream.features.views import View
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class Cross(ArraySum):
    """Ê[a bᵀ] for the arrays `left` and `right`; with a `block` V, Ê[a (bᵀV)] instead."""

    left: str
    right: str
    block: Array | None = None

    def term(self, tile: Tile) -> Array:
        right = tile.flat(self.right)
        return matmul(
            tile.flat(self.left).T, right if self.block is None else matmul(right, self.block)
        )

    def cost(self, fields: Fields) -> Cost:
        left, right = fields[self.left], fields[self.right]
        if self.block is None:  # each tile's term is added to the whole sum
            size = left.width * right.width
            return product_cost(2 * size, left.dtype) + sum_cost(size) + Cost(traffic=size / 25)
        columns, view = self.block.shape[1], View()
        products = view.product_cost(left, columns) + view.product_cost(right, columns)
        return products + sum_cost(left.width * columns)


@dataclass(frozen=True)
class Squares(ArraySum):
    """Ê[(aᵀv)²] for the array `name` and each column v of `block`."""

    name: str
    block: Array

    def term(self, tile: Tile) -> Array:
        return (matmul(tile.flat(self.name), self.block) ** 2).sum(axis=0)

    def cost(self, fields: Fields) -> Cost:
        columns, field = self.block.shape[1], fields[self.name]
        squared = Cost(scratch=columns * field.dtype.itemsize)
        return View().product_cost(field, columns) + squared + sum_cost(columns)
