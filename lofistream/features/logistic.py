"""From scores [row, output] to probabilities. A single score is the log odds of two classes."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap

_LEAST_WEIGHT = 1e-6  # so that some row counts, however sure all scores are


def log_partition(scores: Array) -> Array:
    """As [row, 1]: each score less this is the log probability of its class."""
    xp = namespace(scores)
    if scores.shape[1] == 1:
        return xp.logaddexp(scores, 0)
    top = scores.max(axis=1, keepdims=True)
    return top + xp.log(xp.exp(scores - top).sum(axis=1, keepdims=True))


def logistic_loss(scores: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's −log P(its class), and the loss's slope in each score, P − 1(its class).

    `targets` are ±1 for a single score, and otherwise one-hot.
    """
    xp, hits, partition = namespace(scores), targets > 0, log_partition(scores)
    return partition[:, 0] - (scores * hits).sum(axis=1), xp.exp(scores - partition) - hits


def target_error(slopes: Array) -> Array:
    """Each row's mean squared difference between its expected target and its own."""
    return (slopes**2).mean(axis=1) * (4 if slopes.shape[1] == 1 else 1)


@dataclass(frozen=True)
class CurvatureWeights(FeatureMap):
    """Adds w = Σ P(1 − P) [row, 1], for the scores x @ coefficients + intercept."""

    coefficients: Array
    intercept: Array

    def __call__(self, tile: Tile) -> Tile:
        scores = matmul(tile.flat(), self.coefficients) + self.intercept
        chances = namespace(scores).exp(scores - log_partition(scores))
        return tile.updated(w=(chances - chances**2).sum(axis=1, keepdims=True) + _LEAST_WEIGHT)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((1,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        outputs = len(self.intercept)
        moved = Cost(traffic=before["x"].nbytes + 250 * outputs, scratch=32 * outputs + 16)
        return product_cost(2 * self.coefficients.size, self.coefficients.dtype) + moved
