"""Links that are linear in each coordinate. The last one to be integrated is done exactly."""

import math

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.multiindex.denoisers.posterior import LOG_ROOT_TWO_PI, Posterior, Split
from lofistream.multiindex.denoisers.rules import trapezoid


def monomial(
    y: Array,
    noise: float,
    omega: Array,
    covariance: np.ndarray,
    count: int,
    reach: Array,
    gain: Array | None = None,
) -> Posterior:
    """y = gain·z₁⋯z_r + noise·ε, with a gain for each row."""
    xp = namespace(y)
    gain = xp.ones_like(y) if gain is None else gain
    if len(omega) == 1:
        return _linear(y, noise, omega[0], float(covariance[0, 0]), gain)
    deviations = beside(y, np.sqrt(np.diag(covariance)))[:, None]
    # y says least about the coordinate that is furthest from 0, so its integrand is the smoothest.
    furthest, whole = abs(omega / deviations).argmax(axis=0), Posterior.nowhere(omega)
    sizes, rule = abs(omega) + 4 * deviations, beside(y, trapezoid(count))
    others = abs(gain) * sizes.prod(axis=0) / sizes
    for outer in range(len(omega)):
        if not len(rows := xp.flatnonzero(furthest == outer)):
            continue
        split, centre = Split(covariance, outer), omega[outer, rows]
        half = reach[rows] * math.sqrt(split.variance)
        # Nodes z = scale·sinh(u) crowd near 0, down to where the others could no longer make y.
        scale = xp.hypot(y[rows], noise) / xp.maximum(others[outer, rows], 1e-100)
        scale = xp.clip(scale, 1e-9 * half, 1e3 * half)
        low, high = xp.arcsinh((centre - half) / scale), xp.arcsinh((centre + half) / scale)
        growing = xp.exp(low[:, None] + (high - low)[:, None] * rule.nodes)
        shrinking, scale = 1 / growing, scale[:, None] / 2
        z = scale * (growing - shrinking)
        steps = (growing + shrinking) * (scale * (high - low)[:, None] / (count - 1))
        offsets = z - centre[:, None]
        inner = monomial(
            y[rows].repeat(count),
            noise,
            split.rest_means(omega[:, rows], offsets),
            split.rest_covariance,
            count,
            reach[rows].repeat(count),
            (gain[rows, None] * z).ravel(),
        )
        whole.put(rows, split.join(offsets, xp.log(steps), rule.probes, inner))
    return whole


def staircase(
    y: Array,
    noise: float,
    omega: Array,
    covariance: np.ndarray,
    count: int,
    reach: Array,
    gain: Array | None = None,
) -> Posterior:
    """y = z₁(1 + z₂(1 + … z_r·gain)) + noise·ε."""
    xp = namespace(y)
    gain = xp.ones_like(y) if gain is None else gain
    if len(omega) <= 2:  # z₁(1 + gain·z₂) is a monomial in z₁ and a shifted z₂
        gain, shifted = xp.where(abs(gain) < 1e-6, 1e-6, gain), omega.copy()
        shifted[1:] += 1 / gain
        return monomial(y, noise, shifted, covariance, count, reach, gain)
    split, rule = Split(covariance, len(omega) - 1), beside(y, trapezoid(count))
    width = 2 * math.sqrt(split.variance) * reach[:, None]
    offsets = width * (rule.nodes - 0.5)
    inner = staircase(
        y.repeat(count),
        noise,
        split.rest_means(omega, offsets),
        split.rest_covariance,
        count,
        reach.repeat(count),
        (1 + gain[:, None] * (omega[-1][:, None] + offsets)).ravel(),
    )
    return split.join(offsets, xp.log(width) + rule.log_weights, rule.probes, inner)


def _linear(y: Array, noise: float, omega: Array, variance: float, gain: Array) -> Posterior:
    """In place where it can be, since this runs at every node of the coordinates outside it."""
    xp, shared = namespace(y), gain * variance  # the covariance of y and z
    precision = gain * shared
    precision += noise**2 + 1e-200
    xp.reciprocal(precision, out=precision)
    misfit = gain * omega
    xp.subtract(y, misfit, out=misfit)
    mean = misfit * precision
    misfit *= mean
    mean *= shared
    square = xp.multiply(precision, variance * noise**2, out=shared)
    square += mean * mean
    log_mass = xp.log(precision, out=precision)
    log_mass -= misfit
    log_mass *= 0.5
    log_mass -= LOG_ROOT_TWO_PI
    return Posterior.exact(log_mass, mean[None], square[None, None])
