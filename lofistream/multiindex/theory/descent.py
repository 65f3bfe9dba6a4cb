"""Neurons under the correlation loss at finite d, followed through their cosines m = Uᵀw."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError
from lofistream.multiindex.theory.activation import Activation, require_positive
from lofistream.multiindex.theory.forces import Forces, RepeatedForces
from lofistream.multiindex.theory.nodes import normal_points

MOST_STRIDES = 20_000
_NEURONS = 512
_STRIDE_CHANGE = 0.03  # the most that m changes in the steps that are taken as one


@dataclass(frozen=True)
class Path:
    """Means over neurons, after each of the chosen numbers of steps."""

    cosines: np.ndarray  # [step, coordinate]: Uᵀw
    alignment: np.ndarray  # [step]: ‖Uᵀw‖²


def sgd_path(
    link: Link | str,
    steps: int | Sequence[int],
    *,
    dimension: int,
    rate: float,
    batch: int = 1,
    repeats: int = 1,
    activation: Any = "tanh",
    start: float | Sequence[float] | None = None,
    second_layer: Sequence[float] = (1,),
    center: bool = True,
) -> Path:
    """The neurons' mean `cosines` with U and their `alignment` under spherical SGD, in theory.

    On each fresh batch, w moves by the part of rate·a·Ê[y σ′(wᵀx) x] across it, and is scaled back
    to length 1. `steps` lists the steps to report; a number means all up to it.

    From the cosines `start`, this is the recursion for large d. Without them the neurons start at
    random, and the batches' noise along U is kept, since it is then as large as m itself.
    """
    link, sigma = as_link(link), Activation.of(activation)
    require_positive(dimension=dimension, rate=rate, batch=batch, repeats=repeats)
    if repeats > 1 and batch > 1:
        raise InputError("Repeats are followed only for a batch of one row. See `two_steps`.")
    if isinstance(steps, int) and steps > MOST_STRIDES:
        raise InputError(
            f"That is over {MOST_STRIDES:,} steps to report. Ask for fewer, as a list."
        )
    marks = np.arange(steps + 1) if isinstance(steps, int) else np.array(steps, np.int64)
    if not len(marks) or (np.diff(marks, prepend=0) < 0).any():
        raise InputError(f"steps needs a count, or a list of rising counts, not {steps!r}.")
    once = Forces(link, sigma, center) if repeats == 1 else None
    m, paths = _neurons(link.rank, dimension, start, _NEURONS), []
    for size in rate * np.array(second_layer, np.float64):
        forces = once or RepeatedForces(link, sigma, center, size * dimension, repeats)
        walk = _Walk(forces, size, dimension, batch, jolted=start is None)
        paths.append(list(walk.visit(m, marks // repeats)))
    path = np.concatenate(paths, axis=1)
    return Path(path.mean(axis=1), np.square(path).sum(axis=2).mean(axis=1))


def step_alignment(
    link: Link | str,
    *,
    dimension: int,
    rows: int,
    rate: float,
    activation: Any = "tanh",
    second_layer: Sequence[float] = (1,),
) -> float:
    """The neurons' mean squared cosine with the span of U after one giant step on `rows` rows.

    If the label's lowest Hermite degree is k, the gradient along U is of order d^((1−k)/2) and
    differs between neurons. So they turn to several directions, given d^k rows and a rate to match.
    """
    require_positive(dimension=dimension, rows=rows, rate=rate)
    link = as_link(link)
    forces = Forces(link, Activation.of(activation), center=True)
    m = _neurons(link.rank, dimension, None, 16 * _NEURONS)
    sizes = rate * np.array(second_layer, np.float64)[:, None]  # [value, neuron]
    kept = 1 + sizes * forces.swell(m)
    jolts = np.random.default_rng(0).standard_normal(m.shape) @ forces.jolt / math.sqrt(rows)
    moved = kept[..., None] * m + sizes[..., None] * (forces.pull(m) + jolts)
    inside, outside = np.square(moved).sum(axis=2), kept**2 * (1 - np.square(m).sum(axis=1))
    stray = sizes**2 * forces.noise(m) * (dimension - link.rank) / rows
    return float(np.mean(inside / (inside + outside + stray)))


@dataclass(frozen=True)
class _Walk:
    forces: Forces | RepeatedForces
    size: float  # rate·a
    dimension: int
    batch: int
    jolted: bool

    def visit(self, m: np.ndarray, marks: np.ndarray) -> Iterator[np.ndarray]:
        """The cosines [neuron, coordinate] after each number of batches."""
        forces, size, load = self.forces, self.size, self.dimension / self.batch
        speed = abs(size) * forces.steepness + size**2 * load * float(forces.noise(0 * m[:1])[0])
        stride = max(int(_STRIDE_CHANGE / max(speed, 1e-18)), 1)
        if marks[-1] > (most := stride * MOST_STRIDES):
            raise InputError(f"The theory can follow {most:,} batches at this rate. Ask for fewer.")
        rng, done = np.random.default_rng(0), 0
        for mark in marks.tolist():
            while done < mark:
                count = min(stride, mark - done)
                pull, outside = forces.pull(m), (1 - _sums(m * m)).clip(0)
                kept = 1 - count * size * _sums(pull * m)
                inside = kept * m + count * size * pull
                if self.jolted:
                    jolts = rng.standard_normal(m.shape) @ forces.jolt
                    inside += size * np.sqrt(count / self.batch * outside) * jolts
                stray = count * size**2 * load * forces.noise(m)[:, None]
                m = inside / np.sqrt(_sums(inside**2) + outside * kept**2 + stray)
                done += count
            yield m


def _neurons(rank: int, dimension: int, start: Any, count: int) -> np.ndarray:
    """The cosines [neuron, coordinate] of one given neuron, or of `count` random ones."""
    if dimension <= rank:
        raise InputError(f"dimension must be above the link's rank, {rank}.")
    if start is None:
        from scipy.special import chdtri, ndtr

        points = normal_points(count, rank + 1)
        m, rest = points[:, 1:], chdtri(dimension - rank, ndtr(points[:, :1]))
        return m / np.sqrt(_sums(m * m) + rest)
    m = np.array(start, np.float64).reshape(1, -1)
    if m.shape[1] != rank or not (m * m).sum() <= 1:
        raise InputError(f"start needs {rank} cosine(s), whose squares sum to at most 1.")
    return m


def _sums(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=1, keepdims=True)
