"""The sums by which a filter's directions are tested."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Fields, Tile
from lofistream.features.views import PacksBlock, View
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class Quotients(PacksBlock, ArraySum):
    """Ê[(w − centre)(vᵀz)²] for each column v of `block`, as [label, column].

    One more column has ‖z‖² in place of (vᵀz)²: the trace.
    """

    block: Array
    centre: Array  # [label]
    view: View = View()

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        along = self.view.times(self.view.prepare(x), self._packed)
        squares = namespace(x).concatenate([along**2, self.view.square_norms(x)[:, None]], axis=1)
        return (tile["w"] - self.centre).T @ squares.astype(np.float64)

    def cost(self, fields: Fields) -> Cost:
        x, labels, columns = fields["x"], fields["w"].width, self.block.shape[1] + 1
        own = Cost(traffic=x.nbytes / 2 + 32 * columns, scratch=24 * columns + 8 * labels)
        weighing = product_cost(2 * labels * columns, np.dtype(np.float64))
        return self.view.product_cost(x, columns) + weighing + own + sum_cost(labels * columns)


@dataclass(frozen=True)
class WeightedPowers(ArraySum):
    """Ê[‖w‖²ⁱ xʲ] for i up to 2 and j up to 4, as [j, i, column]."""

    def term(self, tile: Tile) -> Array:
        x, sizes = tile["x"].astype(np.float64), (tile["w"] ** 2).sum(axis=1)
        stack = namespace(x).stack
        weights = stack([sizes**i for i in range(3)])
        return stack([weights @ x**j for j in range(5)])

    def cost(self, fields: Fields) -> Cost:
        columns, weights = fields["x"].width, fields["w"].nbytes
        own = Cost(traffic=400 * columns + 2 * weights, scratch=24 * columns + weights + 64)
        return own + sum_cost(15 * columns)


@dataclass(frozen=True)
class Quadratics(ArraySum):
    """C = Ê[w z zᵀ] for every column of w, in one product. It suits narrow z and many columns."""

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        outer = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
        return (tile["w"].astype(x.dtype).T @ outer).reshape(-1, x.shape[1], x.shape[1])

    def cost(self, fields: Fields) -> Cost:
        x, labels = fields["x"], fields["w"].width
        made = x.nbytes * x.width + fields["w"].nbytes
        summing = product_cost(2 * labels * x.width**2, x.dtype) + sum_cost(labels * x.width**2)
        return summing + Cost(traffic=3 * made, scratch=made)
