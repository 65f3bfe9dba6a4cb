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

For K contrasts the operator is M = Σ_a C_a². The tail's is a sum of K squares of centred
Marchenko–Pastur matrices, each of ratio γ = K·dimension/n, and has the mean μ = b²/n. With its next
two cumulants matched, the same equation holds for a − μ − κ₃/κ₂, with κ₂ in place of b²/n:

    κ₂ = μ² (1 + γ)/K,    κ₃/κ₂ = μ (1 + 6γ + γ²)/(K (1 + γ)).

An eigenvector v reaches the tail through each C_a v, which can be far noisier than v itself.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.arrays.tile import even_ranges

# A direction's squared overlap with its limit; the same for its feature's correlation; and the
# share of the limit that lies in the span of all those found, which no swap of order changes.
MEASURES = ("overlap", "correlation", "captured")
FEWEST_ROWS = 8  # at which a curve starts
_SLAB_MATRICES = 256  # of the noise at once, so that its copies stay within the planned memory


@dataclass(frozen=True)
class Spiked:
    """The head's first coordinates are the leading eigenvectors, in order."""

    matrix: np.ndarray  # C in the head, or M
    noise: np.ndarray  # draws of W, as [draw, contrast, head, head]
    coupling: np.ndarray  # E[W_head,tail W_tail,head], as [contrast, head, head]
    bulk: float  # b², summed over contrasts
    covariance: np.ndarray  # of z in the head
    tail_variance: float  # of z along a direction that noise picks in the tail
    order: str = "magnitude"
    moments: np.ndarray | None = None  # each C_a in the head, for vector labels
    freedom: int = 1  # how many contrasts are independent
    shares: np.ndarray | None = None  # if contrasts are classes; W is then the noise within each
    seed: int = 0
    dimension: float = 0  # how many directions of equal variance the bulk is worth

    def agreement(self, rows: int, count: int) -> np.ndarray:
        """Of the first `count` directions on `rows` rows with their limits, as [measure, direction]
        for each of MEASURES."""
        of_rows = self._of_one_label if self.moments is None else self._of_contrasts
        strength, share, vectors = of_rows(rows)
        first = np.argsort(-strength * (share > 0), axis=1, kind="stable")[:, :count]
        share = np.take_along_axis(share, first, axis=1)
        vectors = np.take_along_axis(vectors, first[:, None], axis=2)

        own, spread = np.arange(count), self.covariance @ vectors
        variance = share * (spread * vectors).sum(axis=1) + (1 - share) * self.tail_variance
        scale = (variance * self.covariance[own, own]).clip(np.finfo(float).tiny)
        overlaps = share[:, None] * vectors[:, :count] ** 2  # [draw, limit, found]
        correlation = (share * spread[:, own, own] ** 2 / scale).clip(0, 1)
        return np.mean([overlaps[:, own, own], correlation, overlaps.sum(axis=2)], axis=1)

    def _of_one_label(self, rows: int) -> tuple[np.ndarray, ...]:
        """Strengths, shares and eigenvectors. Each draw's negative is used too, which halves the
        work for one accuracy."""
        noise = self.noise[:, 0] / np.sqrt(rows)
        values, vectors = np.linalg.eigh(self.matrix + np.concatenate([noise, -noise]))
        toward_tail = ((self.coupling[0] @ vectors) * vectors).sum(axis=1) / rows
        theta, share = against_bulk(values, toward_tail, self.bulk / rows, values)
        return abs(theta) if self.order == "magnitude" else theta, share, vectors

    def _of_contrasts(self, rows: int) -> tuple[np.ndarray, ...]:
        gains = np.ones(self.noise.shape[:2])
        if self.shares is not None:
            # A class counts by its share of the rows at hand, and adds no noise if it has none.
            counts = np.random.default_rng(self.seed).multinomial(rows, self.shares, len(gains))
            gains = counts / (rows * np.where(self.shares, self.shares, 1))
        slab = max(_SLAB_MATRICES // self.noise.shape[1], 1)
        parts = [
            self._of_draws(sign * self.noise[low:high], gains[low:high], rows)
            for sign in (1, -1)
            for low, high in even_ranges(len(gains), slab)
        ]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def _of_draws(self, noise: np.ndarray, gains: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
        assert self.moments is not None
        present = (gains > 0) / rows
        drawn = noise * np.sqrt(present)[..., None, None]
        drawn += np.sqrt(gains)[..., None, None] * self.moments  # each C_a on these rows
        # What M has in the head from the parts of C_a that lead into the tail.
        beyond = self.matrix - (self.moments @ self.moments).sum(axis=0)
        beyond = beyond + np.tensordot(present, self.coupling, 1)
        stacked = drawn.reshape(len(drawn), -1, len(self.matrix))
        values, vectors = np.linalg.eigh(stacked.transpose(0, 2, 1) @ stacked + beyond)
        mean = self.bulk * present.mean(axis=1, keepdims=True)  # μ
        coupled = (self.coupling @ drawn * present[..., None, None]).reshape(stacked.shape)
        ratio = self.freedom * self.dimension / rows  # γ
        spread = mean * (1 + ratio) / self.freedom  # κ₂/μ
        leak = stacked.transpose(0, 2, 1) @ coupled + beyond * spread[..., None]
        toward_tail = ((leak @ vectors) * vectors).sum(axis=1).clip(0)
        middle = mean + spread * (1 + 4 * ratio / (1 + ratio) ** 2)  # μ + κ₃/κ₂
        theta, share = against_bulk(values - middle, toward_tail, mean * spread, 1)
        return theta, share * (theta > 0), vectors


def against_bulk(
    values: np.ndarray, toward_tail: np.ndarray, bulk: Any, side: Any
) -> tuple[np.ndarray, np.ndarray]:
    """θ on the `side` of the bulk that has this sign, and the share kept, from a, s/n and b²/n."""
    square = values**2 + 4 * (toward_tail - bulk)
    theta = (values + np.copysign(np.sqrt(square.clip(0)), side)) / 2
    room = np.where(square >= 0, theta**2 - bulk, 0).clip(0)
    return theta, room / np.where(room > 0, room + toward_tail, 1)


def half_point(sizes: np.ndarray, curve: np.ndarray) -> float:
    """The size at which a noisy rising `curve` reaches ½, on a log axis; NaN if it is outside."""
    rising = (np.maximum.accumulate(curve) + np.minimum.accumulate(curve[::-1])[::-1]) / 2
    if not rising[0] <= 0.5 <= rising[-1]:
        return np.nan
    return float(np.exp(np.interp(0.5, rising, np.log(sizes))))
