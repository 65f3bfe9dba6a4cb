"""The covariances of one named array with another. Any axes before the last are positions."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.positions import position_count, repeated
from lofistream.sums.spread import Columns, Spread


@dataclass(frozen=True)
class Paired:
    left: Columns
    right: Columns
    covariance: Array  # [left, right], with divisor n

    def __add__(self, other: "Paired") -> "Paired":
        share = other.left.rows / (self.left.rows + other.left.rows)
        steps = (other.left.mean - self.left.mean)[:, None] * (other.right.mean - self.right.mean)
        covariance = (1 - share) * (self.covariance + share * steps) + share * other.covariance
        return Paired(self.left + other.left, self.right + other.right, covariance)

    @property
    def correlations(self) -> np.ndarray:
        """Pearson's, on the host; 0 for a constant column."""
        left, right = (
            np.where(side.variance > 0, side.variance, np.inf) ** -0.5
            for side in (self.left, self.right)
        )
        return left[:, None] * self.covariance * right


@dataclass(frozen=True)
class CrossCovariance(Statistic[Paired]):
    """With products in `precision`. Each position counts as a row, so both must have as many."""

    left: str
    right: str
    precision: str

    def add(self, accumulator: Paired | None, tile: Tile) -> Paired:
        rows = [a.reshape(-1, a.shape[-1]) for a in (tile[self.left], tile[self.right])]
        spreads = [Spread().add(None, Tile(0, {"x": a})) for a in rows]
        left, right = (
            (a - s.mean).astype(self.precision) for a, s in zip(rows, spreads, strict=True)
        )
        paired = Paired(
            spreads[0], spreads[1], matmul(left.T, right).astype(np.float64) / len(left)
        )
        return paired if accumulator is None else accumulator + paired

    def finish(self, total: Paired, rows: int) -> Paired:
        return total

    def cost(self, fields: Fields) -> Cost:
        left, right = fields[self.left], fields[self.right]
        size, widths = left.shape[-1] * right.shape[-1], left.shape[-1] + right.shape[-1]
        each = product_cost(2 * size, np.dtype(self.precision))
        each += Cost(traffic=40 * widths + size / 4, scratch=16 * widths)
        return repeated(each, position_count(left)) + sum_cost(size) + Cost(accumulator=32 * size)
