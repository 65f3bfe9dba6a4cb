"""What one evaluation of an iterative readout sums."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.logistic import logistic_loss, target_error
from lofistream.features.views import View
from lofistream.linalg.penalty_path import Losses

_Sums = tuple[Array, ...]  # Σ z slopeᵀ, Σ slope, and the fields of `Losses` as two arrays


@dataclass(frozen=True)
class Gradient(Statistic[tuple[Array, Losses]]):
    """For the scores x @ coefficients + intercept against "target": the summed loss's gradient
    [feature + 1, output], with the intercept's last. Rows that are "held" are only scored.

    The loss is −log P(the row's class) if `logistic`, and otherwise half the squared error.
    """

    coefficients: Array
    intercept: Array
    logistic: bool

    def add(self, accumulator: _Sums | None, tile: Tile) -> _Sums:
        x, targets, fitted = tile.flat(), tile["target"], (~tile["held"]).astype(np.float64)
        xp, scores = namespace(x), matmul(x, self.coefficients) + self.intercept
        if self.logistic:
            losses, slopes = logistic_loss(scores, targets)
            errors, chances = target_error(slopes), (slopes + (targets > 0)) * fitted[:, None]
            curvature = xp.diag(fitted @ chances) - chances.T @ chances
        else:
            slopes, curvature = scores - targets, fitted.sum() * xp.eye(scores.shape[1])
            errors = (slopes**2).mean(axis=1)
            losses = errors * (scores.shape[1] / 2)
        slopes *= fitted[:, None]
        sums = (
            matmul(slopes.astype(x.dtype).T, x).T.astype(np.float64),
            fitted @ slopes,
            curvature,
            xp.stack([fitted.sum(), fitted @ losses, fitted @ errors, (1 - fitted) @ losses]),
        )
        return sums if accumulator is None else self.merge(accumulator, sums)

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        return tuple(mine + theirs for mine, theirs in zip(first, second, strict=True))

    def finish(self, total: _Sums, rows: int) -> tuple[Array, Losses]:
        products, slopes, curvature, numbers = total
        losses = Losses(to_host(curvature), *to_host(numbers).tolist())
        return namespace(products).concatenate([products, slopes[None]]), losses

    def cost(self, fields: Fields) -> Cost:
        outputs = self.coefficients.shape[1]
        product = View().product_cost(fields["x"], outputs)
        curvature = product_cost(outputs**2 * self.logistic, np.dtype(np.float64))
        beside = Cost(traffic=400 * outputs + 400, scratch=56 * outputs + 48)
        summed = sum_cost(2 * (self.coefficients.size + outputs**2))
        return product + product + curvature + beside + summed
