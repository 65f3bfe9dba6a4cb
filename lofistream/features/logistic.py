"""From scores [row, output] to probabilities. A single score is the log odds of two classes."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul, square_norms
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap

_LEAST_WEIGHT = 1e-6  # so that some row counts, however sure all scores are
_LEAST_EXPONENT = -40  # below it float32 squares are subnormal, which makes products slow


def chances(scores: Array) -> Array:
    """The probability of each class; for a single score, of the second."""
    xp = namespace(scores)
    if scores.shape[1] == 1:
        return xp.exp(-xp.logaddexp(-scores, 0))
    odds = xp.exp(scores - scores.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def logistic_loss(scores: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's −log P(its class), and the loss's slope in each score, P − 1(its class).

    `targets` are ±1 for a single score, and otherwise one-hot.
    """
    if scores.shape[1] > 1:
        return softmax_loss(scores, targets.argmax(axis=1))
    xp, against = namespace(scores), -targets * scores
    losses = xp.logaddexp(against, 0)
    return losses[:, 0], -targets * xp.exp(against - losses)


def softmax_loss(scores: Array, classes: Array) -> tuple[Array, Array]:
    """The same from each row's class index. A small loss keeps its digits, even in float32."""
    xp = namespace(scores)
    own = xp.arange(len(scores)), classes
    slopes = scores - scores.max(axis=1, keepdims=True)
    behind = -slopes[own]
    xp.exp(xp.maximum(slopes, _LEAST_EXPONENT, out=slopes), out=slopes)
    mine, slopes[own] = slopes[own], 0
    others = slopes.sum(axis=1)
    slopes[own] = -others
    slopes /= (mine + others)[:, None]
    return behind + xp.log1p(others + (mine - 1)), slopes


def target_error(slopes: Array) -> Array:
    """Each row's mean squared difference between its expected target and its own."""
    return square_norms(slopes) * (4 if slopes.shape[1] == 1 else 1 / slopes.shape[1])


@dataclass(frozen=True)
class CurvatureWeights(FeatureMap):
    """Adds w = Σ P(1 − P) [row, 1], for the scores x @ coefficients + intercept."""

    coefficients: Array
    intercept: Array

    def __call__(self, tile: Tile) -> Tile:
        x = tile.flat()
        shares = chances(matmul(x, self.coefficients) + self.intercept.astype(x.dtype))
        w = (shares.sum(axis=1) - square_norms(shares)).astype(np.float64).clip(0)
        return tile.updated(w=w[:, None] + _LEAST_WEIGHT)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((1,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        outputs = len(self.intercept)
        moved = Cost(traffic=before["x"].nbytes + 60 * outputs, scratch=32 * outputs + 16)
        return product_cost(2 * self.coefficients.size, self.coefficients.dtype) + moved
