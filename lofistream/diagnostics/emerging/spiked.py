"""The spiked-matrix model of a filter on n rows, and what it says of each direction.

On n rows the operator is C + W/√n, where W has the covariance of one row's term. The space is split
into a *head* of a few dozen directions, which holds the leading eigenvectors and the directions of
large variance, and a *tail* of all the others.

In the head, noise has few degrees of freedom: it turns neighbours into each other and swaps their
order. So W is drawn there, as a Gaussian matrix with its measured covariance. The tail has many, so
it acts through its mean resolvent, that of a semicircle of radius 2b/√n. An eigenpair (a, x) of the
head, whose noise towards the tail has variance s = E‖W_tail x‖², then solves

    θ² − aθ = (s − b²)/n,    and keeps the share    1/(1 + s/(nθ² − b²))

of its length in the head, or none unless nθ² > b². With s = b² this is the BBP transition.
"""

from dataclasses import dataclass

import numpy as np

# A direction's squared overlap with its limit; the same for its feature's correlation; and the
# share of the limit that lies in the span of all those found, which no swap of order changes.
MEASURES = ("overlap", "correlation", "captured")
FEWEST_ROWS = 8  # at which a curve starts


@dataclass(frozen=True)
class Spiked:
    """The head's first coordinates are the leading eigenvectors, in order."""

    matrix: np.ndarray  # C in the head, or M
    noise: np.ndarray  # draws of W, as [draw, contrast, head, head]
    coupling: np.ndarray  # E[W_head,tail W_tail,head], summed over contrasts
    bulk: float  # b², summed over contrasts
    covariance: np.ndarray  # of z in the head
    tail_variance: float  # of z along a direction that noise picks in the tail
    order: str = "magnitude"
    moments: np.ndarray | None = None  # each C_a in the head, for vector labels
    freedom: int = 1  # how many contrasts are independent
    shares: np.ndarray | None = None  # if contrasts are classes; W is then the noise within each
    seed: int = 0

    def agreement(self, rows: int, count: int) -> np.ndarray:
        """Of the first `count` directions on `rows` rows with their limits, as [measure, direction]
        for each of MEASURES."""
        values, vectors = self._head(rows)
        toward_tail = ((self.coupling @ vectors) * vectors).sum(axis=1) / (rows * self.freedom)
        # The rectangular model, for M, has both terms smaller; with one contrast nothing changes.
        bulk, edge = (self.bulk / (rows * self.freedom**power) for power in (1, 0.5))
        theta, share = against_bulk(values, toward_tail, bulk, edge)
        strength = abs(theta) if self.order == "magnitude" else theta
        first = np.argsort(-strength * (share > 0), axis=1, kind="stable")[:, :count]
        share = np.take_along_axis(share, first, axis=1)
        vectors = np.take_along_axis(vectors, first[:, None], axis=2)

        own, spread = np.arange(count), self.covariance @ vectors
        variance = share * (spread * vectors).sum(axis=1) + (1 - share) * self.tail_variance
        scale = (variance * self.covariance[own, own]).clip(np.finfo(float).tiny)
        overlaps = share[:, None] * vectors[:, :count] ** 2  # [draw, limit, found]
        correlation = (share * spread[:, own, own] ** 2 / scale).clip(0, 1)
        return np.mean([overlaps[:, own, own], correlation, overlaps.sum(axis=2)], axis=1)

    def _head(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Eigenpairs for each draw and its negative, which halves the work for one accuracy."""
        noise = self.noise / np.sqrt(rows)
        if self.moments is None:
            return np.linalg.eigh(self.matrix + np.concatenate([noise[:, 0], -noise[:, 0]]))
        matrix, moments = self.matrix, self.moments
        if self.shares is not None:
            # A class counts by its share of the rows at hand, and adds no noise if it has none.
            counts = np.random.default_rng(self.seed).multinomial(rows, self.shares, len(noise))
            gains = counts / (rows * np.where(self.shares, self.shares, 1))
            matrix = matrix + np.tensordot(gains - 1, moments @ moments, 1)
            moments = np.sqrt(gains)[..., None, None] * moments
            noise *= (counts > 0)[..., None, None]
        cross, even = (moments @ noise).sum(axis=1), matrix + (noise @ noise).sum(axis=1)
        odd = cross + cross.transpose(0, 2, 1)
        values, vectors = np.linalg.eigh(np.concatenate([even + odd, even - odd]))
        return np.sqrt(values.clip(0)), vectors


def against_bulk(
    values: np.ndarray, toward_tail: np.ndarray, bulk: float, edge: float
) -> tuple[np.ndarray, np.ndarray]:
    """θ, and the share that is kept, from a, s/n and b²/n. An outlier has θ² above `edge`."""
    square = values**2 + 4 * (toward_tail - bulk)
    theta = (values + np.copysign(np.sqrt(square.clip(0)), values)) / 2
    room = np.where(square >= 0, theta**2 - edge, 0).clip(0)
    return theta, room / np.where(room > 0, room + toward_tail, 1)


def half_point(sizes: np.ndarray, curve: np.ndarray) -> float:
    """The size at which a noisy rising `curve` reaches ½, on a log axis; NaN if it is outside."""
    rising = (np.maximum.accumulate(curve) + np.minimum.accumulate(curve[::-1])[::-1]) / 2
    if not rising[0] <= 0.5 <= rising[-1]:
        return np.nan
    return float(np.exp(np.interp(0.5, rising, np.log(sizes))))
