"""The grand staircase: directions that are known act as labels, and can unlock hard ones."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import brentq

from lofistream.data.generators.link import Link, as_link
from lofistream.multiindex.theory.channel import Denoising, Slicing, channel_for
from lofistream.multiindex.theory.evolution import evolve
from lofistream.multiindex.theory.laws import slices_of
from lofistream.multiindex.theory.recovery import subspaces, threshold
from lofistream.multiindex.theory.slices import Slices

_LEAST = 1e-3  # known directions are known only so well, and their error looks like signal
_TIE = 0.02
_PARTLY = 0.9


@dataclass(frozen=True)
class Step:
    alpha: float  # above which the directions are found; 0 for any α
    directions: np.ndarray  # [rank, direction], orthonormal, and orthogonal to earlier steps'


def grand_staircase(link: Link | str) -> tuple[Step, ...]:
    """The order in which AMP finds the directions as α grows. Any left out are never found."""
    link = as_link(link)
    alpha = threshold(link)
    if alpha == math.inf:
        return ()
    new = subspaces(link).trivial if not alpha else _first_to_grow(slices_of(link))
    if new.shape[1] == link.rank:
        return (Step(alpha, np.eye(link.rank)),)
    channel, known = channel_for(link), np.zeros((link.rank, 0))
    steps: list[Step] = []
    while new.size:
        new = np.hstack([new, _following(channel, np.hstack([known, new]))])
        known = np.hstack([known, new])
        if steps and alpha <= steps[-1].alpha * (1 + _TIE):
            last = steps.pop()
            alpha, new = last.alpha, np.hstack([last.directions, new])
        steps.append(Step(alpha, new))
        if known.shape[1] == link.rank:
            break
        alpha, new = _next_step(channel, known, alpha)
    return tuple(steps)


def _following(channel: Denoising | Slicing, known: np.ndarray) -> np.ndarray:
    """The directions that become trivial, one after another, once `known` has any overlap."""
    found = known
    while (rest := null_space(found.T)).size:
        new, _ = channel.at(_PARTLY * found @ found.T).seen_through(rest).first_range(_LEAST)
        if not new.size:
            break
        found = np.hstack([found, rest @ new])
    return found[:, known.shape[1] :]


def _next_step(
    channel: Denoising | Slicing, known: np.ndarray, least: float
) -> tuple[float, np.ndarray]:
    """The first α from `least` on at which the fixed point within `known` becomes unstable."""
    rest = null_space(known.T)
    # A denoiser would need very many nodes for a prior that is this thin in a slanted direction.
    best = Slicing(channel.link).at(known @ known.T).seen_through(rest)
    if not best.second_range(_LEAST)[0].size:
        return math.inf, rest[:, :0]
    reached = {0.0: 0.01 * known @ known.T}
    seen: dict[float, Slices] = {}

    def excess(alpha: float) -> float:
        if alpha not in seen:  # overlaps grow with α, so a lower α's fixed point is a valid start
            start = reached[max(lower for lower in reached if lower < alpha)]
            reached[alpha] = evolve(channel, alpha, start, within=known).matrix
            seen[alpha] = channel.at(reached[alpha]).seen_through(rest)
        return alpha * _gain(seen[alpha]) - 1

    low = high = max(least, 0.9 / _gain(best))  # no α does better than knowing `known` exactly
    while excess(high) < -_TIE / 10:
        low, high = high, high * min(1 / max(excess(high) + 1, 1e-9), 2)
    if high > low and excess(high) > _TIE / 10:
        high = brentq(excess, low, high, rtol=_TIE / 5)
    unstable = seen[min(alpha for alpha in seen if alpha >= high)]
    return float(high), rest @ _first_to_grow(unstable)


def _gain(slices: Slices) -> float:
    return float(np.linalg.eigvalsh(slices.feedback())[-1])


def _first_to_grow(slices: Slices) -> np.ndarray:
    """The range of what is left of M = I after many steps of M ← E[G M G]."""
    values, vectors = np.linalg.eigh(slices.feedback())
    top = vectors[:, values > (1 - _TIE) * values[-1]]
    mode = (top @ top.T @ np.eye(slices.rank).ravel()).reshape(slices.rank, slices.rank)
    sizes, directions = np.linalg.eigh(mode)
    return directions[:, sizes > _TIE * sizes[-1]][:, ::-1]
