"""Quadrature rules that notice their own failure, and the loop that then refines them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import roots_legendre

from lofistream.arrays.device import Array, Device, device_of, namespace
from lofistream.arrays.tile import even_ranges
from lofistream.multiindex.denoisers.posterior import NEVER, Posterior

REACH = 6.0  # of the first nodes, in deviations of the prior
_EDGE_SHARE = 1e-5
_MOST_WIDENINGS = 10
_SLAB_VALUES = {"cpu": 2**15, "cuda": 2**20}
# The posterior of some rows, from so many nodes along each axis and each row's reach.
Solve = Callable[[Array, int, Array], Posterior]


@dataclass(frozen=True)
class Rule:
    """On [0, 1]. Weighted by the integrand, the first two `probes` give its content at about half
    the frequency at which the rule goes wrong, and the others its share at each end."""

    nodes: Array
    log_weights: Array
    probes: Array  # [node, 4]


@cache
def trapezoid(count: int) -> Rule:
    """For integrands that die away at both ends."""
    steps = np.arange(count)
    angles = 0.9 * math.pi * steps
    probes = np.column_stack([np.cos(angles), np.sin(angles), steps == 0, steps == count - 1])
    return Rule(steps / (count - 1), np.full(count, -math.log(count - 1)), probes)


@cache
def legendre(count: int) -> Rule:
    """For integrands that are cut off."""
    nodes, weights = roots_legendre(count)
    probes = np.zeros((count, 4))
    if count > 1:
        probes[:, :2] = np.polynomial.legendre.legvander(nodes, count - 1)[:, -2:] * count**0.5
        probes[0, 2] = probes[-1, 3] = 2 / (count * weights[0])  # as if the nodes were even
    return Rule((nodes + 1) / 2, np.log(weights / 2), probes)


def window(rule: Rule, low: Array, high: Array) -> tuple[Array, Array]:
    """The nodes [row, node] of each row's interval, and their log weights."""
    widths = (high - low)[:, None]
    return low[:, None] + widths * rule.nodes, namespace(low).log(widths) + rule.log_weights


@dataclass(frozen=True)
class Ladder:
    """How many nodes to try along each of `axes` nested axes, and the roughness that will do."""

    first: int = 1
    last: int = 1
    axes: int = 0
    roughness: float = 0.01
    slab_nodes: int = 1  # that a row holds at once, on the first rung

    def most_held(self, device: Device) -> int:
        """Nodes in a slab, which is never less than one row's."""
        return max(_SLAB_VALUES[device], self.last**self.axes)

    def climb(self, solve: Solve, omega: Array) -> Posterior:
        """Rough rows get more nodes, and rows with weight at the ends also a longer reach.
        What a row gets depends on that row alone."""
        xp, whole = namespace(omega), Posterior.nowhere(omega)
        rows, count, spare = xp.arange(omega.shape[1]), self.first, _MOST_WIDENINGS
        reach = xp.full(len(rows), REACH)
        while len(rows):
            held = self.slab_nodes if count == self.first else count**self.axes
            slab = max(_SLAB_VALUES[device_of(omega)] // max(held, 8), 1)
            for low, high in even_ranges(len(rows), slab):
                some = rows[low:high]
                whole.put(some, solve(some, count, reach[some]))
            if not self.axes or not spare:
                break
            rough, edge = whole.doubts[:, rows]
            short = (edge > _EDGE_SHARE) | (whole.log_mass[rows] <= NEVER / 2)
            reach[rows[short]] *= 2
            rows = rows[short | (rough > self.roughness) if count < self.last else short]
            count, spare = min(count * 3 // 2, self.last), spare - (count == self.last)
        return whole
