"""Residual refinement of a filter. docs/method.md has the model and the schedule."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Pass
from lofistream.engine.planner import Client
from lofistream.engine.stream import Stream
from lofistream.features.draws import HoldOut
from lofistream.features.link import Link, best_coefficients, mean_square_error
from lofistream.features.views import View
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.linalg.lbfgs import HISTORY, Descent
from lofistream.linalg.orthogonal import fix_signs
from lofistream.lofi.routes import Sequel
from lofistream.sums.moments import Linear, MeanSquare
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.residuals import Residuals, ResidualSums
from lofistream.sums.spread import Columns, Spread

K = lambda n, v: type(v)(os.environ.get(n, v))
LEAST_ROWS = 500
_START_PASSES = K("START", 8)
_STRETCH_PASSES = K("STRETCH", 12)
_PATIENCE = K("PAT", 3)
_FIRST_STRENGTH = K("KAPPA", 2.0)
_DECAY = K("DECAY", 0.7)
_DAMPING = K("DAMP", 0.1)
_SPARE_SIZE = K("SPARE", 0.3)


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

    def sequel(self, view: View, x: Field) -> Sequel:
        width = view.feature_count(x)
        lanczos = self._lanczos(width)
        block = placeholder(width, lanczos.block + self.linear, dtype=x.dtype)
        residuals = Residuals(block, block[0], 0, Link(0, 1), 0, 1, view)
        work = Pass((residuals,), (HoldOut(0, 0),))
        held = max(lanczos.nbytes, (2 * HISTORY + 12) * 8 * block.size)
        seconds = self.most_passes * 12 * HISTORY * block.nbytes / rates.FRESH_MEMORY / 2
        return Sequel([(work, self.most_passes)], Client(held=held, seconds=seconds))

    def fit(
        self, stream: Stream, view: View, labels: Columns, report: Callable[[str], None]
    ) -> Refinement:
        first_pass, rows = stream.passes, stream.features.rows
        hold_out = HoldOut(self.held_seed, min(max(0.04, 2000 / rows), 0.2, 20_000 / rows))
        problem, position = self._start(stream, view, hold_out, labels)
        sums = problem.sums(position)
        spectral = best = _Candidate(_held_error(sums), position, 0.0)
        strength, stalled, history = _FIRST_STRENGTH, 0, ()

        def left() -> int:
            return self.most_passes - (stream.passes - first_pass)

        while left() > 1 and stalled < _PATIENCE:
            before = best.error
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
                    if (error := _held_error(sums)) < best.error:
                        best = _Candidate(error, position, problem.penalty)
            history = descent.history if K("KEEP", 1) else ()
            stalled = 0 if best.error < 0.99 * before - 1e-6 else stalled + 1
            if os.environ.get("TRACE"):
                print(
                    f"{self.most_passes - left()} k={strength:.3f} mu={problem.penalty:.4f} train={mean_square_error(sums.fitted, problem.link.coefficients):.4f} held={_held_error(sums):.4f} spread={problem.link.spread:.3f}",
                    np.round(problem.directions(position, 99)[2] / problem.link.spread, 2)[:14],
                    flush=True,
                )
            strength = max(strength * _DECAY, K("FLOOR", 0.0))
            report(f"held-out MSE {best.error:.3g} after {self.most_passes - left()} passes")

        held_rows = round(sums.held[0, 0])
        # The least of many noisy errors is below the first by chance, so ask for a margin.
        kept = bool(best.error < spectral.error * (0.99 - 20 / max(held_rows, 1)))
        return Refinement(
            kept,
            *problem.directions(best.position, self.rank),
            best.penalty,
            spectral.error,
            best.error,
            held_rows,
            stream.passes - first_pass,
            stalled == _PATIENCE,
        )

    def _lanczos(self, width: int) -> Lanczos:
        """Twice the rank: the signs of the directions still hidden in the noise are not known."""
        count = min(int(K("OVER", 2.0) * self.rank), width)
        capacity = Lanczos.least_capacity(width, count, count) if count else 0
        order = "ends" if self.order == "magnitude" else self.order
        return Lanczos(Goal(count, order, 1e-2, 3e-3, 1e-6), width, count, capacity, self.seed)

    def _start(
        self, stream: Stream, view: View, hold_out: HoldOut, labels: Columns
    ) -> tuple["_Problem", np.ndarray]:
        """The spectral filter again, without the held-out rows, so that they judge both fairly."""
        x = stream.features.fields["x"]
        width = view.feature_count(x)
        u, square = stream.run(Pass((Linear(view), MeanSquare("x", view)), (hold_out,)))
        columns, values = np.zeros((width, 0)), np.zeros(0)
        if self.rank:
            lanczos, operator = self._lanczos(width), StreamedMoment(stream, view, (hold_out,))
            steps = min(_START_PASSES, self.most_passes // 3)
            pairs = lanczos.solve(operator, lanczos.start(u), steps)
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
        problem = _Problem(
            stream, view, hold_out, signs, labels, float(square[0]) / width or 1.0, Link(0, 1)
        )
        centre = sizes @ np.where(signs == 0, mean, signs * (variance + mean**2))
        return problem, np.append(block.ravel(), centre - problem.isotropic_mean(block))


@dataclass(frozen=True)
class _Candidate:
    error: float
    position: np.ndarray
    penalty: float


@dataclass(frozen=True)
class _Problem:
    """½ Ê(φ(s) − y)² + ½ μ‖V‖² for one link φ and penalty μ. A position is V, flat, and then b."""

    stream: Stream
    view: View
    hold_out: HoldOut
    signs: np.ndarray
    labels: Columns
    feature_square: float  # Ê z², for one feature
    link: Link
    penalty: float = 0.0

    def isotropic_mean(self, block: np.ndarray) -> float:
        """The score's mean, were the features white. Subtracting it uncouples V's size from b."""
        return self.feature_square * float(np.einsum("fc,fc->c", block, block) @ self.signs)

    def sums(self, position: np.ndarray) -> ResidualSums:
        block = self._block(position)
        residuals = Residuals(
            block.astype(self.stream.features.fields["x"].dtype),
            self.signs,
            float(position[-1]) + self.isotropic_mean(block),
            self.link,
            float(self.labels.mean[0]),
            math.sqrt(self.labels.variance[0]),
            self.view,
        )
        return self.stream.run(Pass((residuals,), (self.hold_out,)))[0]

    def penalized(self, sums: ResidualSums, strength: float) -> "_Problem":
        """With μ at `strength` times the noise in Ê[w z zᵀ], which falls with the residuals."""
        noise = math.sqrt(sums.weights[1] * len(sums.gradient)) / sums.fitted[0, 0]
        return replace(self, penalty=strength * noise * self.feature_square)

    def objective(self, position: np.ndarray, sums: ResidualSums) -> tuple[float, np.ndarray]:
        block, rows = self._block(position), sums.fitted[0, 0]
        mean_weight = sums.weights[0] / rows
        error = mean_square_error(sums.fitted, self.link.coefficients)
        shrinking = self.penalty - 2 * self.feature_square * mean_weight * self.signs
        gradient = np.append(sums.gradient / rows + block * shrinking, -mean_weight)
        return (error + self.penalty * float(np.vdot(block, block))) / 2, gradient

    def preconditioner(self, sums: ResidualSums) -> Callable[[np.ndarray], np.ndarray]:
        """Gauss–Newton across the columns, so that weak directions move as fast as strong ones."""
        curvature = sums.curvature / sums.fitted[0, 0]
        columns = self.feature_square * curvature[:-1, :-1]
        damping = self.penalty + _DAMPING * columns.diagonal().max() or 1.0
        inverse = np.linalg.inv(columns + damping * np.eye(len(columns)))
        return lambda vector: np.append(
            self._block(vector) @ inverse, vector[-1] / (curvature[-1, -1] or 1.0)
        )

    def directions(
        self, position: np.ndarray, rank: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The linear direction, and the leading eigenvectors and values of V diag(signs) Vᵀ."""
        block, squared = self._block(position), self.signs != 0
        basis, triangle = np.linalg.qr(block[:, squared])
        values, rotation = np.linalg.eigh((triangle * self.signs[squared]) @ triangle.T)
        leading = np.argsort(-np.abs(values))[:rank]
        linear = block[:, ~squared] / (np.linalg.norm(block[:, ~squared]) or 1.0)
        return linear, fix_signs(basis @ rotation[:, leading]), values[leading]

    def _block(self, vector: np.ndarray) -> np.ndarray:
        return vector[:-1].reshape(-1, len(self.signs))


def _held_error(sums: ResidualSums) -> float:
    """With the link fitted to the held-out rows too: later layers will learn their own."""
    gram = sums.held
    variance = (gram[-1, -1] - gram[0, -1] ** 2 / max(gram[0, 0], 1)) / max(gram[0, 0], 1)
    return (
        float(mean_square_error(gram, best_coefficients(gram)) / variance) if variance > 0 else 1.0
    )
