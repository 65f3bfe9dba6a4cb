"""Links that see only the signs of z, and the grand staircase, which is one once z₁ is given."""

import math
from itertools import product

import numpy as np

from lofistream.arrays.device import Array, beside, namespace, scipy_module
from lofistream.data.generators.link import Link
from lofistream.multiindex.denoisers.curves import rounding
from lofistream.multiindex.denoisers.posterior import (
    NEVER,
    Posterior,
    Split,
    interval,
    log_normal,
    only_where,
    union,
)
from lofistream.multiindex.denoisers.rules import REACH, legendre, window

_SIGNS = (-1.0, 1.0)


def of_signs(
    link: Link, y: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    xp = namespace(y)
    corners = np.array(list(product(_SIGNS, repeat=link.rank)))
    misses = y - beside(y, link(corners))[:, None]
    if link.noise:
        table = log_normal(misses, link.noise**2)
    else:
        table = xp.where(abs(misses) <= rounding(y), 0.0, NEVER)
    return orthants(table, omega, covariance, count, reach)


def orthants(
    table: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    """`table` [orthant, row] is the log likelihood, with z₁'s sign as the leading binary digit."""
    xp = namespace(omega)
    if len(omega) == 1:
        far, variance = xp.full_like(omega[0], np.inf), float(covariance[0, 0])
        below, above = interval(-far, -omega[0], variance), interval(-omega[0], far, variance)
        return union([below.times(table[0]), above.times(table[1])])
    if len(omega) > 2:
        return _by_halves(table, omega, covariance, count, reach)
    whole = _quadrants(table, omega, covariance)
    # The slow way is taken only by rows that were sent back because their doubts mattered.
    if len(rows := xp.flatnonzero((whole.doubts[1] > 0) & (reach > REACH))):
        whole.put(rows, _by_halves(table[:, rows], omega[:, rows], covariance, count, reach[rows]))
    return whole


def grand_staircase(
    y: Array, noise: float, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    """y = z₁² + sign(z₁z₂z₃) + noise·ε, as a part for each value of that sign and of z₁'s."""
    xp, split = namespace(y), Split(covariance, 0)
    rule = beside(y, legendre(count if noise else 1))

    def part(step: float, side: float) -> Posterior:
        squares = y - step
        spread = reach * noise if noise else rounding(y)
        if noise:  # a label far below the step is still best explained by z₁ near 0
            spread = xp.hypot(spread, xp.minimum(squares, 0))
        near, far = (xp.sqrt(xp.maximum(squares + s * spread, 0)) for s in _SIGNS)
        if noise:
            far = xp.minimum(far, xp.maximum(side * omega[0], near) + reach * split.variance**0.5)
            near = xp.maximum(near, xp.minimum(side * omega[0], far) - reach * split.variance**0.5)
        agree = np.array([0.0 if a * b * side == step else NEVER for a in _SIGNS for b in _SIGNS])

        def solve(rows: Array) -> Posterior:
            z, factors = window(rule, near[rows], far[rows])
            if noise:
                factors += log_normal(squares[rows, None] - z * z, noise**2)
            else:
                factors -= xp.log(2 * spread[rows, None])
            offsets = side * z - omega[0, rows, None]
            inner = orthants(
                xp.broadcast_to(beside(y, agree)[:, None], (4, z.size)),
                split.rest_means(omega[:, rows], offsets),
                split.rest_covariance,
                count,
                reach[rows].repeat(z.shape[1]),
            )
            return split.join(offsets, factors, rule.probes, inner, (near[rows] > 0, True))

        return only_where(far > near, omega, solve)

    return union(part(step, side) for step in _SIGNS for side in _SIGNS)


def _by_halves(
    table: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    """Put nodes on each side of z₁ = 0. This keeps its digits however far out the rows are."""
    xp, split, rule = namespace(omega), Split(covariance, 0), beside(omega, legendre(count))
    half = reach * math.sqrt(split.variance)

    def part(side: float, table: Array) -> Posterior:
        def solve(rows: Array) -> Posterior:
            centre = side * omega[0, rows]
            far = centre + xp.hypot(half[rows], xp.minimum(centre, 0))
            near = xp.maximum(centre - half[rows], 0)
            z, factors = window(rule, near, far)
            offsets = side * (z - centre[:, None])
            inner = orthants(
                table[:, rows].repeat(count, axis=1),
                split.rest_means(omega[:, rows], offsets),
                split.rest_covariance,
                count,
                reach[rows].repeat(count),
            )
            return split.join(offsets, factors, rule.probes, inner, open_ends=(near > 0, True))

        return only_where(table.max(axis=0) > NEVER / 2, omega, solve)

    middle = len(table) // 2
    return union([part(-1.0, table[:middle]), part(1.0, table[middle:])])


def _quadrants(table: Array, omega: Array, covariance: np.ndarray) -> Posterior:
    """Rank 2 by Plackett's formula. Rows whose digits it loses are marked as doubtful."""
    xp, ndtr = namespace(omega), scipy_module("special", omega).ndtr
    deviations = np.sqrt(np.diag(covariance))
    rho = float(covariance[0, 1] / deviations.prod())
    root = math.sqrt(1 - rho**2)
    a, b = omega[0] / deviations[0], omega[1] / deviations[1]
    peak = table.max(axis=0)
    low_low, low_high, high_low, high_high = xp.exp(xp.maximum(table - peak, -1e3))
    twist = low_low - low_high - high_low + high_high

    # What the correlation adds to a quadrant's probability: ∫ φ₂(a, b; t) dt from 0 to ρ.
    rule, arc = legendre(16 if abs(rho) < 0.8 else 64), math.asin(rho)
    sines = np.sin(arc * rule.nodes)
    exponents = beside(a, np.stack([np.full_like(sines, -0.5), sines]) / (1 - sines**2))
    heights = xp.exp(xp.maximum(xp.stack([a * a + b * b, a * b], axis=1) @ exponents, -700))
    added = twist * (heights @ beside(a, np.exp(rule.log_weights) * arc / (2 * math.pi)))

    def halves(t: Array) -> tuple[Array, Array]:
        small = ndtr(-abs(t))
        return xp.where(t > 0, small, 1 - small), xp.where(t > 0, 1 - small, small)

    (a_low, a_high), (b_low, b_high) = halves(a), halves(b)
    mass = a_low * (low_low * b_low + low_high * b_high) + added
    mass += a_high * (high_low * b_low + high_high * b_high)
    sound = (mass > 1e-8) | ((mass > 1e-250) & (abs(added) < 1e-6 * mass))
    mass = xp.where(sound, mass, abs(mass) + xp.minimum(abs(added), 1e-10) + 1e-250)

    # Derivatives in a and b, over the mass. Each comes from the line or the point where z is 0.
    b_low, b_high = halves(given := (b - rho * a) / root)
    a_low, a_high = halves((a - rho * b) / root)
    at_a, at_b = xp.exp(log_normal(a, 1.0)) / mass, xp.exp(log_normal(b, 1.0)) / mass
    by_a = at_a * ((high_low - low_low) * b_low + (high_high - low_high) * b_high)
    by_b = at_b * ((low_high - low_low) * a_low + (high_high - high_low) * a_high)
    both = twist * at_a * xp.exp(log_normal(given, 1.0)) / root
    second = xp.stack([-a * by_a - rho * both, both, both, -b * by_b - rho * both])
    scaled = covariance / deviations
    mean = beside(a, scaled) @ xp.stack([by_a, by_b])
    square = beside(a, np.kron(scaled, scaled)) @ second + beside(a, covariance.reshape(4, 1))
    doubts = xp.stack([0 * a, 1.0 * ~sound])
    return Posterior(peak + xp.log(mass), mean * sound, square.reshape(2, 2, -1) * sound, doubts)
