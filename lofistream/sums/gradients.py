"""What an iterative readout sums."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.cost import Cost, product_cost, sum_cost
from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.kernels import matmul, square_norms
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.labels import Labels
from lofistream.engine.passes import Statistic
from lofistream.features.logistic import logistic_loss, softmax_loss, target_error
from lofistream.features.views import View
from lofistream.linalg.penalty_path import Losses
from lofistream.sums.moments import Quadratic

_Sums = tuple[Array, ...]  # Σ z slopeᵀ, Σ slope, and the fields of `Losses` as two arrays


@dataclass(frozen=True)
class Gradient(Statistic[tuple[Array, Losses]]):
    """For the scores x @ coefficients + intercept against the encoded labels y: the summed loss's
    gradient [feature + 1, output], with the intercept's last. Rows that are "held" are only scored.

    The loss is −log P(the row's class) if `logistic`, and otherwise half the squared error.
    """

    coefficients: Array
    intercept: Array
    labels: Labels
    logistic: bool

    def add(self, accumulator: _Sums | None, tile: Tile) -> _Sums:
        x, fitted = tile.flat(), (~tile["held"]).astype(np.float64)
        xp, scores, y = namespace(x), matmul(x, self.coefficients), tile["y"]
        if not self.logistic:
            slopes = scores + self.intercept - self.labels.targets(y)
            errors, curvature = square_norms(slopes) / slopes.shape[1], fitted.sum()[None, None]
            losses = errors * (slopes.shape[1] / 2)
            slopes *= fitted[:, None]
        else:
            losses, errors, slopes, curvature = self._logistic(scores, y, fitted)
        terms = (
            matmul(x.T, slopes.astype(x.dtype, copy=False)),
            slopes.sum(axis=0, dtype=np.float64),
            curvature,
            xp.stack([fitted.sum(), fitted @ losses, fitted @ errors, (1 - fitted) @ losses]),
        )
        if accumulator is None:
            return tuple(term.astype(np.float64) for term in terms)
        for total, term in zip(accumulator, terms, strict=True):
            total += term
        return accumulator

    def _logistic(self, scores: Array, y: Array, fitted: Array) -> tuple[Array, ...]:
        """Each row's loss and squared error; and the fitted rows' slopes and summed curvature."""
        xp = namespace(scores)
        if self.labels.binary:
            losses, slopes = logistic_loss(scores + self.intercept, y[:, None])
            errors, missed = target_error(slopes), abs(slopes)
            slopes *= fitted[:, None]
            return losses, errors, slopes, abs(slopes).T @ (1 - missed)
        scores += self.intercept.astype(scores.dtype)
        classes = y.astype(np.int64)
        losses, slopes = softmax_loss(scores, classes)
        errors, kept = target_error(slopes), fitted.astype(slopes.dtype)
        slopes *= kept[:, None]
        chances = slopes.copy()
        chances[xp.arange(len(y)), classes] += kept
        # Each row of diag(P) − P Pᵀ sums to zero, which gives its diagonal without cancelling.
        curvature = -(chances.T @ chances)
        diagonal = (xp.arange(len(curvature)),) * 2
        curvature[diagonal] = 0
        curvature[diagonal] = -curvature.sum(axis=1)
        return losses.astype(np.float64), errors.astype(np.float64), slopes, curvature

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        return tuple(mine + theirs for mine, theirs in zip(first, second, strict=True))

    def finish(self, total: _Sums, rows: int) -> tuple[Array, Losses]:
        products, slopes, curvature, numbers = total
        curvature = to_host(curvature) * (1 if self.logistic else np.eye(len(slopes)))
        losses = Losses(curvature, *to_host(numbers).tolist())
        return namespace(products).concatenate([products, slopes[None]]), losses

    def cost(self, fields: Fields) -> Cost:
        outputs = self.coefficients.shape[1]
        product = View().product_cost(fields["x"], outputs)
        curvature = product_cost(outputs**2 * self.logistic, self.coefficients.dtype)
        beside = Cost(traffic=120 * outputs + 400, scratch=56 * outputs + 48)
        summed = sum_cost(2 * (self.coefficients.size + outputs**2))
        return product + product + curvature + beside + summed


@dataclass(frozen=True)
class ThinnedQuadratic(Quadratic):
    """For weights of which only about a `share` are not zero, so that it costs less."""

    share: float = 1.0

    def cost(self, fields: Fields) -> Cost:
        cost = super().cost(fields)
        return replace(cost, operations=self.share * cost.operations, work=self.share * cost.work)
