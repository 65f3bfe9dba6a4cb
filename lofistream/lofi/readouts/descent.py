"""Readouts that take many passes: logistic, softmax, and ridge without its Gram matrix."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.device import Array, Device, to_device, to_host
from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.progress import Progress
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.affine import Standardize
from lofistream.features.base import FeatureMap
from lofistream.features.draws import HoldOut
from lofistream.features.logistic import CurvatureWeights
from lofistream.linalg.lbfgs import HISTORY
from lofistream.linalg.penalty_path import Fit, Gram, Losses, PenaltyPath, Walk
from lofistream.lofi.labelling import target_spread
from lofistream.lofi.readouts.method import Method, grid_end, scores_about
from lofistream.lofi.readouts.preconditioning import Preconditioning
from lofistream.lofi.readouts.readout import Readout
from lofistream.sums.gradients import Gradient
from lofistream.sums.spread import Columns, Spread

_GRID = np.logspace(-6, 6, 25)  # times tr G / n
_HELD_SHARE, _MOST_HELD, _LEAST_ROWS = 0.2, 20_000, 50
_FAR = 30  # deviations from zero, beyond which a feature's mean costs float32 too many digits
_CHOOSING_PASSES, _FITTING_PASSES = 10, 5  # typically; a softmax takes twice as many


@dataclass(frozen=True)
class Descending(Method):
    sketch_rank: int = 0  # of the preconditioner; 0 for the Gram matrix itself

    @property
    def route(self) -> str:
        return "matrix-free" if self.sketch_rank else "dense"

    def plan(self, features: Features, resources: Resources) -> Plan:
        x, outputs = features.fields["x"], self.labels.outputs
        steps = _FITTING_PASSES + _CHOOSING_PASSES * self.chooses
        steps = min(steps * (1 + (self.logistic and outputs > 1)), self._most_steps)
        block = placeholder(x.width, outputs, dtype=x.dtype)
        centring = _centring(placeholder(x.width), x)
        preconditioning = self.preconditioning(features, resources.device)
        summing = preconditioning.planned(x, (centring, CurvatureWeights(block, block[0])))
        passes = [
            (Pass((Spread(),)), 1),
            (summing, 1 + self.logistic),
            (self.gradient(block, block[0], 0), steps),
            (self.gradient(block, block[0], 0, centring), 0),  # room for it, though few need it
        ]
        client = preconditioning.client(x, 2 * steps, 2 * outputs, resources.device)
        # Two histories while the penalty changes or G is summed again, and the vectors of a step.
        walk = 8 * block.size * (4 * HISTORY + 22) + 48 * outputs**2
        return plan_passes(features, passes, resources, replace(client, held=client.held + walk))

    def fit(self, features: Features, plan: Plan, runner: Runner) -> Readout:
        targets = target_spread(features.source, self.labels, runner)
        with Stream(features, plan, runner) as stream:
            return self._fit(stream, targets, runner.progress)

    def _fit(self, stream: Stream, targets: Columns, progress: Progress) -> Readout:
        progress.step("readout: summing the Gram matrix")
        passes = _Passes(self, stream, stream.once("mean", lambda: stream.sum(Spread())))
        penalties, first = self._penalties(passes.columns, targets)
        outputs, most = self.labels.outputs, self._most_steps

        def descend(walk: Walk) -> Walk:
            """As far as one Gram matrix takes it. That is summed outside the walk's checkpoints,
            each of which supersedes all passes before it."""
            gram = passes.gram(walk.fit)
            how = (self.logistic, self.settings.tolerance, 2 * most // 3, gram)
            path = PenaltyPath(penalties, first, outputs, *how)
            with stream.keeping("walk") as keeper:
                walk = keeper.recall() or path.entered(walk)
                while walk.trial is not None and walk.steps < most:
                    what = "choosing the penalty" if walk.holds_out else "fitting all rows"
                    progress.step(f"readout: {what}, pass {stream.passes + 1}")
                    keeper.keep(walk)
                    walk = path.advance(walk, *passes.evaluate(walk))
            return walk

        start = np.zeros((passes.x.width + 1, outputs))
        start[-1] = self._constant_scores(targets.mean)
        walk = stream.once("even", partial(descend, Walk(to_device(start.ravel(), stream.device))))
        if walk.reweighted:
            walk = stream.once("reweighted", partial(descend, walk))

        assert walk.fit
        block = to_host(walk.fit.descent.position).reshape(-1, outputs)
        penalty, dtype = float(penalties[walk.fit.index]), passes.x.dtype
        return Readout(
            scores_about(passes.columns.mean, block[:-1], block[-1], dtype),
            penalty,
            grid_end(penalty, penalties),
            dtype.name,
            walk.fit.losses.squared_error / (targets.rows * float(targets.variance.mean())),
            logistic=self.logistic,
            route=self.route,
            passes=stream.passes,
            converged=walk.trial is None and not walk.hurried,
        )

    def preconditioning(self, features: Features, device: Device) -> Preconditioning:
        return Preconditioning.of(features, self.sketch_rank, self.seed, device)

    @property
    def _most_steps(self) -> int:
        return self.settings.max_passes - 2 - self.logistic  # the mean, and each Gram matrix

    def _penalties(self, columns: Columns, targets: Columns) -> tuple[np.ndarray, int]:
        """The ascending choices, and the one to start from."""
        trace = float(columns.variance.sum()) or 1.0
        penalties = self.penalties(trace, _GRID)
        # The walk starts near the Hessian's mean eigenvalue, where few passes are enough.
        h = float(targets.variance.mean()) / (1 + 3 * self.labels.binary) if self.logistic else 1
        guess = 0.3 * h * trace * max(columns.rows / len(columns.mean), 1)
        first = int(np.abs(np.log(penalties.clip(1e-300)) - np.log(guess)).argmin())
        enough = columns.rows >= _LEAST_ROWS * self.copies
        return (penalties, first) if enough else (penalties[[first]], 0)

    def _constant_scores(self, means: np.ndarray) -> np.ndarray:
        """The best that do without features."""
        if not self.logistic:
            return means
        return 2 * np.arctanh(means) if self.labels.binary else np.log(means.clip(1e-15))

    def gradient(
        self, coefficients: Array, intercept: Array, held: float, *first: FeatureMap
    ) -> Pass:
        maps = (*first, HoldOut(self.seed, held, self.copies))
        return Pass((Gradient(coefficients, intercept, self.labels, self.logistic),), maps)


class _Passes:
    """What the walk asks of the rows. Its positions are for features less their mean."""

    def __init__(self, task: Descending, stream: Stream, columns: Columns) -> None:
        self._task, self._stream, self.columns = task, stream, columns
        self.x = stream.features.fields["x"]
        self._centring = _centring(columns.mean, self.x)
        # A near mean is taken out of the sums instead, which saves a copy of each tile.
        self._far = bool((columns.mean**2 > _FAR**2 * columns.variance).any())
        self._mean = to_device(columns.mean * (not self._far), stream.device)

    def evaluate(self, walk: Walk) -> tuple[Array, Losses]:
        coefficients, intercept = self._split(walk.trial)
        held = min(_HELD_SHARE, _MOST_HELD / self.columns.rows) * walk.holds_out
        intercept = intercept - self._mean @ coefficients
        work = self._task.gradient(coefficients, intercept, held, *[self._centring] * self._far)
        ((gradient, losses),) = self._stream.run_on_device(work)
        gradient[:-1] -= self._mean[:, None] * gradient[-1]
        return gradient, losses

    def gram(self, fit: Fit | None) -> Gram:
        """With each row weighted by the loss's curvature at the `fit`; without one, all alike."""
        at = fit.descent.position if fit else np.zeros(self.x.width + 1)
        maps = (self._centring, CurvatureWeights(*self._split(at)))
        weight = float(fit.losses.curvature.trace()) / fit.losses.rows if fit else 0.25
        method = self._task.preconditioning(self._stream.features, self._stream.plan.device)
        return method.gram(self._stream, maps, weight * self.columns.variance)

    def _split(self, position: Array) -> tuple[Array, Array]:
        block = position.reshape(self.x.width + 1, -1)
        return block[:-1].astype(self.x.dtype), block[-1]


def _centring(mean: np.ndarray, x: Field) -> Standardize:
    return Standardize(mean, np.ones(x.width), x.dtype.name)
