"""Residual refinement of a filter. docs/methods/lofi.md has the model and the schedule."""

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
from lofistream.features.link import LearnedLink
from lofistream.features.views import View
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Eigenpairs, Lanczos
from lofistream.linalg.lbfgs import HISTORY, Descent, History
from lofistream.lofi.layers.routes import Sequel
from lofistream.lofi.layers.single_index import SingleIndex, held_error
from lofistream.sums.moments import Linear, MeanSquare
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.residuals import Residuals, ResidualSums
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
    copies: int = 1  # consecutive rows that are one example

    def sequel(self, view: View, x: Field, device: Device) -> Sequel:
        width = view.feature_count(x)
        lanczos = self._lanczos(width)
        block = placeholder(width, lanczos.block + self.linear, dtype=x.dtype)
        residuals = Residuals(block, block[0], 0, LearnedLink(0, 1), 0, 1, view)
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
        share = min(max(0.04, 2000 / rows), 0.2, 20_000 / rows)
        moment = replace(moment, maps=(HoldOut(self.held_seed, share, self.copies),))

        def left() -> int:
            return self.most_passes - 2 * moment.tensor_cores - (stream.passes - first_pass)

        with stream.keeping("search") as keeper:
            search = keeper.recall() or self._first(moment, labels)
            while search.descent or (left() > 1 and not search.settled):
                keeper.keep(search)
                if not search.descent:
                    search = _begin_stretch(search, moment, min(_STRETCH_PASSES, left() - 1))
                    continue
                search = _try(search, moment)
                if not search.trials:
                    search = self._end_stretch(search)
                    passes = stream.passes - first_pass
                    report(f"held-out MSE {search.best.error:.3g} after {passes} passes")
            keeper.keep(search)
            spectral, best = search.spectral, search.best
            if moment.tensor_cores:  # TF32 may steer the search, but not judge it
                exact = replace(moment, tensor_cores=False)
                spectral, best = (
                    _scored(c.problem, exact, c.position)[0] for c in (spectral, best)
                )

        held_rows = round(search.sums.held[0, 0])
        # The least of many noisy errors is below the first by chance, so ask for a margin.
        kept = bool(best.error < spectral.error * (0.99 - 20 * self.copies / max(held_rows, 1)))
        linear, vectors, strengths = to_host(best.problem.directions(best.position, self.rank))
        return Refinement(
            kept,
            linear,
            vectors,
            strengths,
            best.problem.penalty,
            spectral.error,
            best.error,
            held_rows,
            stream.passes - first_pass,
            search.settled,
        )

    def _first(self, moment: StreamedMoment, labels: Columns) -> "_Search":
        problem, position = self._start(moment, labels)
        spectral, sums = _scored(problem, moment, position)
        return _Search(problem, position, sums, spectral, spectral)

    def _end_stretch(self, search: "_Search") -> "_Search":
        assert search.descent
        problem, gain = search.problem, 1 - held_error(search.sums) / (search.before or 1.0)
        history = search.descent.history
        search = replace(search, descent=None, history=history, strength=search.strength * _DECAY)
        # Spare columns help the search early on, and later only fit the training rows' noise.
        if (spare := len(problem.signs) - self.linear - self.rank) and gain < _SLOW:
            problem, position = problem.narrowed(search.position, self.rank + int(0.7 * spare))
            return replace(search, problem=problem, position=position, history=())
        return replace(search, stalled=search.stalled + 1 if gain < _STALLED else 0)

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

            def solve() -> Eigenpairs:
                with stream.keeping("lanczos") as keeper:
                    return lanczos.solve(moment, lanczos.start(stream.device), steps, keeper=keeper)

            pairs = stream.once("start", solve)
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
        problem = SingleIndex(signs, labels, float(square[0]) / width or 1.0, LearnedLink(0, 1))
        centre = sizes @ np.where(signs == 0, mean, signs * (variance + mean**2))
        position = np.append(block.ravel(), centre - problem.isotropic_mean(block))
        return problem, to_device(position, stream.device)


@dataclass(frozen=True)
class _Candidate:
    error: float
    problem: SingleIndex
    position: Array


@dataclass(frozen=True)
class _Search:
    """The state between two passes. A stretch is some L-BFGS trials with one link and penalty."""

    problem: SingleIndex
    position: Array
    sums: ResidualSums
    spectral: _Candidate
    best: _Candidate
    strength: float = _FIRST_STRENGTH
    stalled: int = 0  # stretches in a row
    history: History = ()  # between stretches
    descent: Descent | None = None  # within one
    trials: int = 0  # that it has left
    before: float = 0.0  # the held-out error as it began

    @property
    def settled(self) -> bool:
        return self.stalled == _PATIENCE or self.best.error <= _EXACT


def _scored(
    problem: SingleIndex, moment: StreamedMoment, position: Array
) -> tuple[_Candidate, ResidualSums]:
    sums = problem.sums(moment, position)
    return _Candidate(held_error(sums), problem, position), sums


def _begin_stretch(search: _Search, moment: StreamedMoment, trials: int) -> _Search:
    problem = replace(search.problem, link=search.problem.link.refitted(search.sums.fitted))
    sums = problem.sums(moment, search.position)
    problem = problem.penalized(sums, search.strength)
    descent = Descent(search.position, *problem.objective(search.position, sums), search.history)
    stretch = {"descent": descent, "trials": trials, "before": held_error(search.sums)}
    return replace(search, problem=problem, sums=sums, history=(), **stretch)  # type: ignore[arg-type]


def _try(search: _Search, moment: StreamedMoment) -> _Search:
    assert search.descent
    problem = search.problem
    trial = search.descent.trial(problem.preconditioner(search.sums))
    tried, sums = _scored(problem, moment, trial)
    descent = search.descent.advance(trial, *problem.objective(trial, sums))
    search = replace(search, descent=descent, trials=search.trials - 1)
    if descent.position is not trial:
        return search
    best = tried if tried.error < search.best.error else search.best
    return replace(search, position=trial, sums=sums, best=best)
