"""The posterior of z ~ N(ω, V) given y, and the ways to build one from others.

Rows come last here: ω is [rank, row]. V is shared by all rows, and stays on the host.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, beside, namespace, scipy_module

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
TINY = 1e-300
NEVER = -1e300  # stands for log 0 wherever one logarithm is taken from another


@dataclass
class Posterior:
    """Of the offset z − ω. It may be of only a part of the space, which has this `log_mass`."""

    log_mass: Array  # [row]
    mean: Array  # [rank, row]
    square: Array  # [rank, rank, row]
    doubts: Array  # [2, row]: how rough the integrand was on its nodes, and its share at their ends

    @classmethod
    def exact(cls, log_mass: Array, mean: Array, square: Array) -> "Posterior":
        return cls(log_mass, mean, square, namespace(mean).zeros((2, len(log_mass))))

    @classmethod
    def nowhere(cls, omega: Array) -> "Posterior":
        xp, (rank, rows) = namespace(omega), omega.shape
        return cls.exact(xp.full(rows, NEVER), xp.zeros((rank, rows)), xp.zeros((rank, rank, rows)))

    def put(self, rows: Array | slice, other: "Posterior") -> None:
        self.log_mass[rows], self.mean[:, rows] = other.log_mass, other.mean
        self.square[:, :, rows], self.doubts[:, rows] = other.square, other.doubts

    def times(self, log_factor: Array) -> "Posterior":
        return Posterior(self.log_mass + log_factor, self.mean, self.square, self.doubts)


def union(parts: Iterable[Posterior]) -> Posterior:
    """The posterior of which these are the disjoint parts."""
    whole, *others = parts
    xp = namespace(whole.mean)
    for part in others:
        log_mass = xp.maximum(xp.logaddexp(whole.log_mass, part.log_mass), NEVER)
        a, b = xp.exp(whole.log_mass - log_mass), xp.exp(part.log_mass - log_mass)
        a, b = a / xp.maximum(a + b, TINY), b / xp.maximum(a + b, TINY)
        whole = Posterior(
            log_mass,
            a * whole.mean + b * part.mean,
            a * whole.square + b * part.square,
            a * whole.doubts + b * part.doubts,
        )
    return whole


def only_where(mask: Array, omega: Array, solve: Callable[[Array], Posterior]) -> Posterior:
    """`solve` gets the numbers of the rows in `mask`. The other rows have no mass."""
    whole, rows = Posterior.nowhere(omega), namespace(mask).flatnonzero(mask)
    if len(rows):
        whole.put(rows, solve(rows))
    return whole


def log_normal(offset: Array, variance: float) -> Array:
    result = offset * offset
    result *= -0.5 / variance
    result -= LOG_ROOT_TWO_PI + math.log(variance) / 2
    return result


def point(offset: Array, variance: float) -> Posterior:
    """One coordinate, known exactly. The mass is the prior's density there."""
    return Posterior.exact(log_normal(offset, variance), offset[None], offset[None, None] ** 2)


def interval(low: Array, high: Array, variance: float) -> Posterior:
    """One coordinate, whose offset is known to lie between `low` and `high`."""
    xp, special, deviation = namespace(low), scipy_module("special", low), math.sqrt(variance)
    # Mirror into the left tail, where log Φ keeps its digits.
    side = 1 - 2.0 * (low + high > 0)
    a, b = xp.minimum(side * low, side * high), xp.maximum(side * low, side * high)
    a, b = xp.maximum(a / deviation, -1e100), b / deviation
    upper = special.log_ndtr(b)
    log_mass = upper + xp.log(xp.maximum(-xp.expm1(special.log_ndtr(a) - upper), TINY))
    at_a, at_b = (xp.exp(log_normal(end, 1.0) - log_mass) for end in (a, b))
    mean, square = side * deviation * (at_a - at_b), variance * (1 + a * at_a - b * at_b)
    return Posterior.exact(log_mass, mean[None], square[None, None])


def exponentiated(log_weights: Array) -> tuple[Array, Array]:
    """Each row's largest log weight, and the weights [row, node] over it, made in place."""
    xp = namespace(log_weights)
    peak = xp.maximum(log_weights.max(axis=1), NEVER)
    log_weights -= peak[:, None]
    # Exponents that underflow would take the slow path, and change nothing.
    return peak, xp.exp(xp.maximum(log_weights, -200.0, out=log_weights), out=log_weights)


@dataclass(frozen=True)
class Split:
    """Coordinate `outer` is put on nodes. Given it, the rest is Gaussian again."""

    covariance: np.ndarray
    outer: int

    @property
    def variance(self) -> float:
        return float(self.covariance[self.outer, self.outer])

    @property
    def rest(self) -> list[int]:
        return [k for k in range(len(self.covariance)) if k != self.outer]

    @property
    def slopes(self) -> np.ndarray:
        return self.covariance[self.outer] / self.variance

    @property
    def rest_covariance(self) -> np.ndarray:
        left = self.covariance - self.variance * np.outer(self.slopes, self.slopes)
        return left[np.ix_(self.rest, self.rest)]

    def rest_means(self, omega: Array, offsets: Array) -> Array:
        """[rank − 1, row·node], for the outer coordinate's `offsets` [row, node]."""
        means = [omega[k][:, None] + float(self.slopes[k]) * offsets for k in self.rest]
        return namespace(omega).stack(means).reshape(len(means), -1)

    def join(
        self,
        offsets: Array,
        log_factors: Array,
        probes: Array,
        inner: Posterior | None,
        open_ends: tuple[Array | bool, Array | bool] = (True, True),
    ) -> Posterior:
        """Sum over the nodes. `log_factors` has all of their weights but the prior's density,
        `probes` is the rule's, and `inner` is the posterior of the rest at each node.
        An end is open if the integrand goes on beyond it."""
        xp, shape = namespace(offsets), offsets.shape
        log_weights = log_normal(offsets, self.variance)
        log_weights += log_factors
        if inner:
            log_weights += inner.log_mass.reshape(shape)
        peak, weights = exponentiated(log_weights)
        ones = xp.ones(shape[1])  # products sum short rows much faster than `sum` does
        total = weights @ ones

        def over_nodes(values: Array, by: Array = weights) -> Array:
            return xp.einsum("...rn,rn->...r", values.reshape(*values.shape[:-1], *shape), by)

        moved, slopes = weights * offsets, beside(offsets, self.slopes)[:, None]
        mean = slopes * (moved @ ones)
        square = slopes[:, None] * slopes * xp.einsum("rn,rn->r", moved, offsets)
        probed = weights @ probes
        edge = probed[:, 2] * open_ends[0] + probed[:, 3] * open_ends[1]
        doubts = xp.stack([xp.hypot(probed[:, 0], probed[:, 1]), edge])
        if inner:
            placing = beside(offsets, np.eye(len(slopes))[:, self.rest])
            mean += placing @ over_nodes(inner.mean)
            cross = slopes[:, None] * (placing @ over_nodes(inner.mean, moved))
            square += cross + cross.transpose(1, 0, 2)
            own = placing @ over_nodes(inner.square)
            square += placing @ own.transpose(1, 0, 2)
            doubts += over_nodes(inner.doubts)
        return Posterior(peak + xp.log(total), mean / total, square / total, doubts / total)
