"""Products with the moments C_a = Ê[w_a z zᵀ] of all columns of w at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.views import PacksBlock, View
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class FanOut(PacksBlock, ArraySum):
    """C_a V = Ê[w_a z (zᵀV)] for each column a of w, as [label, feature, column]."""

    block: Array
    labels: int
    view: View = View()

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        rows, w = self.view.prepare(x), tile["w"].astype(x.dtype)
        scores = w[:, :, None] * self.view.times(rows, self._packed)[:, None]
        return self.view.transposed(rows, scores.reshape(len(x), -1))

    def seal(self, accumulator: Array) -> Array:
        width, columns = self.block.shape
        total = self.view.unpack(accumulator, self.labels * columns)
        return total.reshape(width, self.labels, columns).transpose(1, 0, 2).copy()

    def cost(self, fields: Fields) -> Cost:
        size = self.labels * self.block.size
        return _fan_cost(self.view, fields["x"], self.labels, self.block.shape[1]) + sum_cost(size)


@dataclass(frozen=True)
class FanIn(ArraySum):
    """Σ_a C_a V_a, for blocks [label, feature, column]."""

    blocks: Array
    view: View = View()

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.blocks.transpose(1, 0, 2).reshape(self.blocks.shape[1], -1))

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        rows, w = self.view.prepare(x), tile["w"].astype(x.dtype)
        scores = self.view.times(rows, self._packed).reshape(*w.shape, -1)
        return self.view.transposed(rows, namespace(x).einsum("ra,rac->rc", w, scores))

    def seal(self, accumulator: Array) -> Array:
        return self.view.unpack(accumulator, self.blocks.shape[2])

    def cost(self, fields: Fields) -> Cost:
        labels, width, columns = self.blocks.shape
        held = sum_cost(width * columns) + Cost(accumulator=self.blocks.nbytes)
        return _fan_cost(self.view, fields["x"], labels, columns) + held


def _fan_cost(view: View, x: Field, labels: int, columns: int) -> Cost:
    scores = labels * columns * x.dtype.itemsize
    products = view.product_cost(x, columns) + view.product_cost(x, labels * columns)
    return products + Cost(traffic=2 * scores, scratch=scores)
