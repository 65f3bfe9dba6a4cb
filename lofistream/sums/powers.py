"""Sums of each feature's powers, from which its orthogonal polynomials follow."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Fields, Tile
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class Powers(ArraySum):
    """Ê[a xʲ] as [j, a, feature], for j up to `most`, and a = 1, ‖w‖² and each column of w."""

    most: int

    def term(self, tile: Tile) -> Array:
        xp, x, w = namespace(tile["w"]), tile.flat().astype(np.float64, copy=False), tile["w"]
        squares = (w * w).sum(axis=1, keepdims=True)
        factors = xp.concatenate([xp.ones_like(squares), squares, w], axis=1).T
        power, sums = xp.ones_like(x), []
        for _ in range(self.most + 1):
            sums.append(matmul(factors, power))
            power *= x
        return xp.stack(sums)

    def cost(self, fields: Fields) -> Cost:
        width, factors = fields["x"].width, fields["w"].width + 2
        values = (self.most + 1) * width
        operations = 2 * values * factors
        moved = Cost(operations, 2 * operations, traffic=24 * values, scratch=16 * width)
        return moved + sum_cost(values * factors) + Cost(accumulator=8 * values * factors)
