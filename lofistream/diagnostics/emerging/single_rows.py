"""What Gaussian noise leaves out: a single row adds w‖z‖²/n, which need not be small.

It matters where many directions of equal variance σ, with T in all, carry little signal. Summing
each row's effect on them to all orders gives, for a parameter u, an eigenvalue

    λ(u) = T/(n u) + σ u Ê[w²/(1 − w u)]

which is outside their bulk while λ′ < 0. A direction with eigenvalue a and feature t sits where
λ(u) = F(u) = a + u Ê[w² t²/(1 − w u)], with squared overlap λ′/(λ′ − F′). Without the factors
1/(1 − w u) this is the Gaussian model, so the ratio of the two overlaps corrects that model.
"""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.diagnostics.emerging.spiked import against_bulk

_LEVELS = 128  # to which weights of each sign are rounded
_GRID = 1 / (1 + np.geomspace(1e7, 1e-3, 256))  # of u, as shares of its range


@dataclass(frozen=True)
class SingleRows:
    weights: np.ndarray  # the distinct ones, ascending
    shares: np.ndarray  # of the rows that have each
    squares: np.ndarray  # their part of Ê[t²], as [direction, weight]
    variance: float  # σ
    total: float  # T
    order: str

    @classmethod
    def of(
        cls, w: np.ndarray, features: np.ndarray, variance: float, total: float, order: str
    ) -> "SingleRows":
        step = abs(w).max() / _LEVELS or 1.0
        _, level, counts = np.unique(np.round(w / step), return_inverse=True, return_counts=True)
        squares = np.array([np.bincount(level, t**2) for t in features.T]) / len(w)
        return cls(np.bincount(level, w) / counts, counts / len(w), squares, variance, total, order)

    def factors(self, values: np.ndarray, rows: float) -> np.ndarray:
        """For the overlap on `rows` rows of each direction, whose eigenvalues are `values`."""
        seconds = self.weights**2 * self.total / rows
        bulk = self.variance * float(self.shares @ seconds)
        gaussian = against_bulk(values, self.squares @ seconds, bulk, values)[1]
        # Inside the bulk, the overlap is that of a random direction, not 0.
        chance = self.variance / self.total
        return ((self.overlaps(values, rows) + chance) / (gaussian + chance)).clip(max=1)

    def overlaps(self, values: np.ndarray, rows: float) -> np.ndarray:
        # Extreme weights that half of all samples of this size lack do not shape a typical one.
        common = np.minimum(self.shares.cumsum(), self.shares[::-1].cumsum()[::-1])
        kept = common >= min(math.log(2) / rows, common.max())
        (upper, top), (lower, bottom) = (self._side(s, values, kept, rows) for s in (1, -1))
        places, overlaps = np.where(values > 0, upper, lower)
        if self.order == "magnitude":  # the bulk's other edge competes too
            overlaps *= places >= max(top, bottom)
        return overlaps

    def _side(
        self, sign: int, values: np.ndarray, kept: np.ndarray, rows: float
    ) -> tuple[np.ndarray, float]:
        """Each direction's |λ| and overlap if it lies on this side of the bulk; and that edge."""
        w, scale = sign * self.weights[kept], self.total / rows
        shares, squares = self.variance * self.shares[kept], self.squares[:, kept]
        gaussian_edge = math.sqrt(scale / (float(shares @ w**2) or scale))
        u = _GRID / max(w.max(), 0.25 / gaussian_edge)
        resummed = w[:, None] / (1 - np.outer(w, u))
        terms, slopes = w[:, None] * resummed * u, resummed**2
        place, falling = scale / u + shares @ terms, scale / u**2 - shares @ slopes
        outside = falling > 0
        found = np.zeros((2, len(values)))
        for k, (value, square) in enumerate(zip(sign * values, squares, strict=True)):
            excess = (value + square @ terms - place)[outside]
            if len(excess) and excess[0] >= 0:  # too far from the bulk for the grid
                found[:, k] = np.inf, 1
            elif len(excess) and excess[-1] >= 0:
                overlap = falling[outside] / (falling + square @ slopes)[outside]
                found[:, k] = [np.interp(0, excess, each) for each in (place[outside], overlap)]
        return found, float(place.min())
