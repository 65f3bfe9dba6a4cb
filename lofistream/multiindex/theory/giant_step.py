"""The first gradient steps of a wide network on n₀ = α·d rows each, in the limit of large d.

The network is Σ a_j σ(w_jᵀx)/√p, and a step is w_j ← w_j + rate·a_j·Ê[y σ′(w_jᵀx) x] for centred y.
`second_layer` lists the values that the a_j take, equally often.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.multiindex.theory.activation import Activation, require_positive, smoothed
from lofistream.multiindex.theory.nodes import check_rank, draw_nodes, joint_nodes, wide_points
from lofistream.multiindex.theory.random_features import label_variance

_POINTS = 2**16


@dataclass(frozen=True)
class Spike:
    """The step is nearly rate·b₁·a vᵀ, where v = Ê[y x]."""

    direction: np.ndarray  # E[y z], which Uᵀv tends to
    strength: float  # u = rate·b₁·‖E[y z]‖
    overlap: float  # the squared cosine between v and the span of U
    alignment: float  # the same for a neuron after the step, averaged over the neurons


@dataclass(frozen=True)
class Bounds:
    """On the test error against noisy labels, at the best penalty and with many readout rows.

    `lower` is for a step that is exactly its spike. A real one also rescales each neuron, and can
    do a little better.
    """

    lower: float
    upper: float
    variance: float  # of the label


def giant_step_spike(
    link: Link | str,
    *,
    alpha: float,
    rate: float,
    activation: Any = "tanh",
    second_layer: Sequence[float] = (1,),
) -> Spike:
    """The limit of one giant step on n = alpha·d rows: the `overlap` of its spike with U, the
    neurons' `alignment`, and the spike's `direction` and `strength`."""
    step = _Step(link, activation, alpha, rate)
    signal = float(step.direction @ step.direction)
    noise, sizes = step.variance / alpha, np.square(second_layer) * rate**2
    moved = sizes * step.linear**2 * signal
    return Spike(
        step.direction,
        rate * step.linear * math.sqrt(signal),
        signal / (signal + noise) if signal else 0.0,
        float(np.mean(moved / (1 + moved + sizes * noise * step.sigma.slope_power))),
    )


def giant_step_bounds(
    link: Link | str,
    *,
    rate: float,
    alpha: float = math.inf,
    activation: Any = "tanh",
    second_layer: Sequence[float] = (1,),
) -> Bounds:
    """The `lower` and `upper` bounds on the test error after one giant step on alpha·d rows.

    Given τ = rate·b₁·vᵀx, a neuron is μ₀(a τ) + μ₁(a τ)·w_jᵀx and noise. The readout can always
    fit y by the μ₀ and a constant, and at best also by the μ₁ times any linear function.
    """
    step = _Step(link, activation, alpha, rate)
    link, rank = step.link, step.link.rank
    points, weights = wide_points(_POINTS, rank + 2)
    z = points[:, :rank]
    y = link.labels(z, points[:, -1]) if link.sampler else link(z)
    stray = math.sqrt(step.variance / alpha) * points[:, rank]  # v's part outside U, times x
    spike = rate * step.linear * (z @ step.direction + stray)
    # The part of the step that differs between neurons widens their own pre-activations.
    widening = rate**2 * step.variance / alpha * (step.sigma.slope_power - step.linear**2)
    means, slopes = [np.ones(len(y))], []
    for a in np.unique(second_layer):
        spread = math.sqrt(1 + a * a * max(widening, 0))
        reach = float(np.abs(a * spike).max())
        mean, first = (smoothed(step.sigma, spread, reach, k)(a * spike) for k in (0, 1))
        means.append(mean)
        slopes += [first * coordinate for coordinate in (*z.T, stray)]
    lower, upper = (
        _residual(np.stack(columns, 1), y, weights) + link.noise**2
        for columns in (means + slopes, means)
    )
    return Bounds(lower, upper, step.variance)


def two_steps(
    link: Link | str,
    *,
    alpha: float,
    rate: float,
    reuse: bool,
    activation: Any = "tanh",
    second_layer: Sequence[float] = (1,),
) -> np.ndarray:
    """[step, coordinate]: the mean over neurons of sign(a_j)·Uᵀw_j after one step and after two.

    With `reuse` the second step sees the same rows, each of which has moved its own pre-activation
    by rate·a·y·σ′/α. That makes the gradient a non-linear function of the label.
    """
    step = _Step(link, activation, alpha, rate)
    nodes, sigma = draw_nodes(step.link, 2**14 if step.link.rank == 1 else 2**16), step.sigma
    y = nodes.y - nodes.weights @ nodes.y
    moves = np.zeros((2, step.link.rank))
    for a in second_layer:
        size = rate * a
        shifts = size * step.linear * (nodes.z @ step.direction)
        stray = abs(size) * math.sqrt(step.variance * sigma.slope_power / alpha)
        if reuse and stray:
            slopes = _reused_slopes(sigma, shifts, size / alpha * y, stray)
        else:
            spread = math.hypot(1, stray)
            slopes = smoothed(sigma.slope, spread, float(np.abs(shifts).max()))(shifts)
        second = (nodes.weights * y * slopes) @ nodes.z
        moves += abs(size) * np.stack([step.linear * step.direction, second])
    return moves.cumsum(axis=0) / len(second_layer)


class _Step:
    def __init__(self, link: Link | str, activation: Any, alpha: float, rate: float) -> None:
        require_positive(alpha=alpha, rate=rate)
        self.link, self.sigma = as_link(link), Activation.of(activation)
        check_rank(self.link)
        self.linear = float(self.sigma.coefficients(1)[1])
        self.variance, nodes = label_variance(self.link), joint_nodes(self.link, noisy=False)
        direction = (nodes.weights * (nodes.y - nodes.weights @ nodes.y)) @ nodes.z
        # What quadrature leaves of an exact zero would be a whole spike when α is infinite.
        self.direction = direction * (direction @ direction > 1e-6 * self.variance)


def _reused_slopes(
    sigma: Activation, shifts: np.ndarray, kicks: np.ndarray, stray: float
) -> np.ndarray:
    """E σ′(t + shift + kick·σ′(t) + stray·ξ) for each node, over standard normal t and ξ."""
    edges = np.linspace(-6, 6, 97)
    t = (edges[1:] + edges[:-1]) / 2
    weights, slopes = np.exp(-t * t / 2), sigma.slope(t)
    reach = 6 + float(np.abs(shifts).max() + np.abs(kicks).max() * np.abs(slopes).max())
    table = smoothed(sigma.slope, max(stray, 0.05), reach)
    terms = zip(weights / weights.sum(), t, slopes, strict=True)
    return sum((w * table(at + shifts + kicks * own) for w, at, own in terms), 0 * shifts)


def _residual(columns: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    roots = np.sqrt(weights)
    columns, y = columns * roots[:, None], y * roots
    left = y - columns @ np.linalg.lstsq(columns, y, rcond=1e-7)[0]
    return float(left @ left)
