"""Residual refinement of a filter. docs/method.md has the model and the schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, Device, to_device, to_host
from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Pass
from lofistream.engine.planner import Client
from lofistream.features.draws import HoldOut
from lofistream.features.link import Link
from lofistream.features.views import View
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.linalg.lbfgs import HISTORY, Descent, History
from lofistream.lofi.routes import Sequel
from lofistream.lofi.single_index import SingleIndex, held_error
from lofistream.sums.moments import Linear, MeanSquare
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.residuals import Residuals
from lofistream.sums.spread import Columns, Spread

LEAST_ROWS = 500
_START_PASSES, _STRETCH_PASSES = 8, 10
_SPARE_SIZE = 0.3  # at the start, of the columns beyond the rank
_FIRST_STRENGTH, _DECAY = 2.0, 0.7  # of the penalty; 2 is the edge of the gradient's noise
# Shares of the held-out error that a stretch must gain: to keep its spare columns, and to count.
_SLOW, _STALLED = 0.1, 0.01
_PATIENCE = 3
_EXACT = 1e-5


@dataclass(frozen=True)
class Refinement:
    """Errors are on the held-out rows, relative to the variance of their labels."""

    kept: bool  # whether it beat the spectral filter
    linear: np.ndarray  # [feature, 1 or 0]
    vectors: np.ndarray  # [feature, direction]
    strengths: np.ndarray  # the signed weight of each squared direction in the score
    penalty: float  # μ
    spectral_mse: float
    refined_mse: float
    held_rows: int
    passes: int
    settled: bool  # whether the held-out error stopped it, rather than the limit on passes


@dataclass(frozen=True)
class RefinementTask:
    rank: int
    linear: bool
    order: str
    most_passes: int
    seed: int
    held_seed: int

    def sequel(self, view: View, x: Field, device: Device) -> Sequel:
        width = view.feature_count(x)
        lanczos = self._lanczos(width)
        block = placeholder(width, lanczos.block + self.linear, dtype=x.dtype)
        residuals = Residuals(block, block[0], 0, Link(0, 1), 0, 1, view)
        work = Pass((residuals,), (HoldOut(0, 0),))
        held = max(lanczos.nbytes, (2 * HISTORY + 12) * 8 * block.size)
        seconds = self.most_passes * 12 * HISTORY * block.nbytes / rates.CACHING[device] / 2
        return Sequel(
            [(work, self.most_passes)], Client(held=held, seconds=seconds), rounds_too=True
        )

    def fit(
        self, moment: StreamedMoment, labels: Columns, report: Callable[[str], None]
    ) -> Refinement:
        stream = moment.stream
        first_pass, rows = stream.passes, stream.features.rows
        hold_out = HoldOut(self.held_seed, min(max(0.04, 2000 / rows), 0.2, 20_000 / rows))
        problem, position = self._start(replace(moment, maps=(hold_out,)), labels)
        sums = problem.sums(position)
        spectral = best = _Candidate(held_error(sums), problem, position)
        strength, stalled = _FIRST_STRENGTH, 0
        history: History = ()

        def left() -> int:
            return self.most_passes - (stream.passes - first_pass)

        while left() > 1 and stalled < _PATIENCE and best.error > _EXACT:
            before = held_error(sums)
            problem = replace(problem, link=problem.link.refitted(sums.fitted))
            sums = problem.sums(position)
            problem = problem.penalized(sums, strength)
            descent = Descent(position, *problem.objective(position, sums), history)
            for _ in range(min(_STRETCH_PASSES, left())):
                trial = descent.trial(problem.preconditioner(sums))
                tried = problem.sums(trial)
                descent = descent.advance(trial, *problem.objective(trial, tried))
                if descent.position is trial:
                    position, sums = trial, tried
                    if (error := held_error(sums)) < best.error:
                        best = _Candidate(error, problem, position)
            history, gain = descent.history, 1 - held_error(sums) / (before or 1.0)
            strength *= _DECAY
            # Spare columns help the search early on, and later only fit the training rows' noise.
            if (spare := len(problem.signs) - self.linear - self.rank) and gain < _SLOW:
                problem, position = problem.narrowed(position, self.rank + int(0.7 * spare))
                history = ()
            else:
                stalled = stalled + 1 if gain < _STALLED else 0
            report(f"held-out MSE {best.error:.3g} after {self.most_passes - left()} passes")

        held_rows = round(sums.held[0, 0])
        # The least of many noisy errors is below the first by chance, so ask for a margin.
        kept = bool(best.error < spectral.error * (0.99 - 20 / max(held_rows, 1)))
        return Refinement(
            kept,
            *to_host(best.problem.directions(best.position, self.rank)),
            best.problem.penalty,
            spectral.error,
            best.error,
            held_rows,
            stream.passes - first_pass,
            stalled == _PATIENCE or best.error <= _EXACT,
        )

    def _lanczos(self, width: int) -> Lanczos:
        """Twice the rank: the signs of the directions still hidden in the noise are not known."""
        count = min(2 * self.rank, width)
        capacity = Lanczos.least_capacity(width, count, count) if count else 0
        order = "ends" if self.order == "magnitude" else self.order
        return Lanczos(Goal(count, order, 1e-2, 3e-3, 1e-6), width, count, capacity, self.seed)

    def _start(self, moment: StreamedMoment, labels: Columns) -> tuple[SingleIndex, Array]:
        """The spectral filter again, without the held-out rows, so that they judge both fairly."""
        stream, view = moment.stream, moment.view
        x = stream.features.fields["x"]
        width = view.feature_count(x)
        u, square = stream.run(Pass((Linear(view), MeanSquare("x", view)), moment.maps))
        columns, values = np.zeros((width, 0)), np.zeros(0)
        if self.rank:
            lanczos = self._lanczos(width)
            steps = min(_START_PASSES, self.most_passes // 3)
            pairs = lanczos.solve(moment, lanczos.start(stream.device), steps)
            strongest = np.argsort(-np.abs(pairs.values))
            columns, values = pairs.vectors[:, strongest], pairs.values[strongest]
        signs = np.where(values < 0, -1.0, 1.0)
        if self.linear:
            length = float(np.linalg.norm(u)) or 1.0
            columns, signs = np.hstack([u.T / length, columns]), np.append(0, signs)
            values = np.append(length, values)

        # Each term starts at its own least-squares size, as if the projections were Gaussian.
        work = Pass((Spread(),), (view.projection(columns.astype(x.dtype)),))
        (projected,) = stream.run(work)
        mean, variance = projected.mean, projected.variance
        variances = np.where(signs == 0, variance, 2 * variance * (variance + 2 * mean**2))
        sizes = np.abs(values) / np.where(variances > 0, variances, np.inf)
        sizes[self.linear + self.rank :] *= _SPARE_SIZE**2
        sizes /= math.sqrt(sizes**2 @ variances) or 1.0
        block = columns * np.where(signs == 0, sizes, np.sqrt(sizes))
        problem = SingleIndex(moment, signs, labels, float(square[0]) / width or 1.0, Link(0, 1))
        centre = sizes @ np.where(signs == 0, mean, signs * (variance + mean**2))
        position = np.append(block.ravel(), centre - problem.isotropic_mean(block))
        return problem, to_device(position, stream.device)


@dataclass(frozen=True)
class _Candidate:
    error: float
    problem: SingleIndex
    position: Array
