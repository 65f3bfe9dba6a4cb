"""The readout. Ridge is one pass for the centred sums and then a solve, wherever those fit."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import to_host
from lofistream.arrays.kernels import square_norms
from lofistream.arrays.tile import Field
from lofistream.data.labels import Labels
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import BudgetError, InputError
from lofistream.features.base import FeatureMap
from lofistream.features.polynomial import Polynomial
from lofistream.linalg.operator import BelowRounding
from lofistream.linalg.ridge import Ridge
from lofistream.lofi.labelling import target_spread
from lofistream.lofi.outputs import Scores, Targets, planned_scores, scoring
from lofistream.lofi.readouts.descent import DescentTask
from lofistream.lofi.settings import ReadoutSettings
from lofistream.lofi.tensor_cores import Rule, tensor_core_choices
from lofistream.lofi.whitening import fit_whitening, planned_whitening
from lofistream.sums.spread import Covariance, Scatter, Spread

GRID = np.logspace(-6, 6, 50)  # times tr G / n
MOST_TERMS = 20_000
_TF32_TOLERANCE = 1e-3  # of the mean squared error


@dataclass(frozen=True)
class Readout:
    scores: Scores
    penalty: float  # α in Σ (y − aᵀz − b)² + α‖a‖²
    grid_end: str | None  # "lowest" or "highest", if the best penalty was at an end of the choice
    precision: str  # of the Gram product
    train_mse: float  # relative to the label's variance
    expansion: tuple[FeatureMap, ...] = ()  # from the last layer's features to those of `scores`
    logistic: bool = False  # whether the scores are log odds, and α goes with their loss
    route: str = "dense"
    passes: int = 1
    converged: bool = True

    def doubt(self) -> str | None:
        """A warning, if the fit or the choice of penalty was cut short."""
        if not self.converged:
            return (
                f"The readout did not converge in {self.passes} passes. "
                "Raise readout.max_passes, or readout.penalty."
            )
        meanings = {
            "lowest": "a smaller one may fit better",
            "highest": "the features may say nothing about the label",
        }
        kind = "logistic" if self.logistic else "ridge"
        return self.grid_end and (
            f"The best {kind} penalty, {self.penalty:.3g}, is the {self.grid_end} one tried: "
            f"{meanings[self.grid_end]}. Set readout.penalty to try others."
        )


@dataclass(frozen=True)
class ReadoutRoute:
    name: str
    plan: Plan
    descent: DescentTask | None = None  # unless one solve is enough
    tensor_cores: bool = False


@dataclass(frozen=True)
class ReadoutTask:
    settings: ReadoutSettings
    labels: Labels
    seed: int
    tensor_cores: Rule = "never"
    copies: int = 1  # consecutive rows that are one example

    def __post_init__(self) -> None:
        if self.settings.kind == "logistic" and not self.labels.classes:
            raise InputError(
                'readout.kind is "logistic", but the labels are taken as numbers. '
                'Use "ridge", or set data.task = "classification".'
            )

    def planned_expansion(self, x: Field) -> tuple[FeatureMap, ...]:
        if self.settings.kind != "polynomial":
            return ()
        polynomial = Polynomial(self.settings.degree)
        if (terms := polynomial.fields({"x": x})["x"].width) > MOST_TERMS:
            raise InputError(
                f"A polynomial readout of degree {polynomial.degree} in {x.width:,} features has "
                f"{terms:,} terms; the limit is {MOST_TERMS:,}. "
                "End with a narrow filter, or use ridge."
            )
        return *planned_whitening("centred", x), polynomial

    def plan(self, features: Features, resources: Resources, dtype: np.dtype) -> ReadoutRoute:
        """For `features` that have been through the expansion. Dense, where it fits."""
        descent = DescentTask(self.settings, self.labels, self.seed, self.copies)
        route = self.settings.route
        if route != "matrix-free":
            try:
                if descent.logistic:
                    return ReadoutRoute("dense", descent.plan(features, resources), descent)
                return self._plan_solve(features, resources, dtype)
            except BudgetError:
                if route == "dense":
                    raise
        descent, plan = descent.sketched(features, resources)
        return ReadoutRoute("matrix-free", plan, descent)

    def _plan_solve(
        self, features: Features, resources: Resources, dtype: np.dtype
    ) -> ReadoutRoute:
        x, rows, device = features.fields["x"], features.rows, resources.device
        penalties = self.settings.penalty
        exact = penalties != "gcv" and dtype == np.float64 and min(np.atleast_1d(penalties)) == 0
        client = Client(
            between=Ridge.nbytes(x.width, rows, dtype, device, exact=bool(exact)),
            seconds=rates.solver_seconds(Ridge.work(x.width, rows, dtype) / 2, 10, device),
        )
        check = (scoring(self.labels, planned_scores(x, self.labels)), 1)
        routes = []
        for rounded in tensor_core_choices(self.tensor_cores, dtype, resources):
            passes = [(self._summing(dtype, rounded), 1), *[check] * rounded]
            plan = plan_passes(features, passes, resources, client)
            routes.append(ReadoutRoute("dense", plan, tensor_cores=rounded))
        return min(routes, key=lambda route: route.plan.estimate.seconds)

    def fit(self, features: Features, runner: Runner) -> Readout:
        x = features.fields["x"]
        if expansion := self.planned_expansion(x):
            (columns,) = run_once(features, Pass((Spread(),)), runner)
            expansion = (*fit_whitening("centred", columns, x.dtype)[0], expansion[-1])
        return replace(self._fit_linear(features.then(*expansion), runner), expansion=expansion)

    def _fit_linear(self, features: Features, runner: Runner) -> Readout:
        try:
            return self._fit(features, runner, features.fields["x"].dtype)
        except BelowRounding:
            runner.progress.note(
                "readout: the penalty is within float32's rounding; using float64."
            )
        return self._fit(features, runner, np.dtype(np.float64))

    def _fit(self, features: Features, runner: Runner, dtype: np.dtype) -> Readout:
        route = self.plan(features, runner.resources, dtype)
        if route.descent:
            return self._descend(features, route, route.descent, runner)
        rounded = route.tensor_cores
        with Stream(features, route.plan, runner) as stream:
            readout, predicted = self._sum_and_solve(stream, runner, dtype, rounded)
            if not rounded:
                return readout
            # Rounding that misleads the solve also makes it mistake its own error.
            losses, _ = stream.run(scoring(self.labels, readout.scores))
            if abs(losses.mean[0] - predicted) <= _TF32_TOLERANCE * predicted:
                return replace(readout, precision="tf32")
            runner.progress.note("readout: TF32 moved the fit; using float32.")
            return self._sum_and_solve(stream, runner, dtype, rounded=False)[0]

    def _descend(
        self, features: Features, route: ReadoutRoute, task: DescentTask, runner: Runner
    ) -> Readout:
        targets = target_spread(features.source, self.labels, runner)
        with Stream(features, route.plan, runner) as stream:
            found = task.fit(stream, targets, runner.progress)
        precision = features.fields["x"].dtype.name
        return Readout(**vars(found), precision=precision, logistic=task.logistic, route=route.name)

    def _sum_and_solve(
        self, stream: Stream, runner: Runner, dtype: np.dtype, rounded: bool
    ) -> tuple[Readout, float]:
        runner.progress.step("readout: summing the Gram matrix")
        (scatter,) = stream.run_on_device(self._summing(dtype, rounded))
        runner.progress.step("readout: solving")
        width = stream.features.fields["x"].width
        with client_threads(Ridge.work(width, scatter.rows, dtype)):
            return self._solve(scatter, width, dtype)

    def _summing(self, dtype: np.dtype, rounded: bool) -> Pass:
        statistic = Covariance(("x", "target"), dtype.name)
        return Pass((statistic,), (Targets(self.labels),), tensor_cores=rounded)

    def _solve(self, scatter: Scatter, width: int, dtype: np.dtype) -> tuple[Readout, float]:
        """The readout, and the mean squared error that the sums say it has."""
        gram, cross = scatter.matrix[:width, :width], scatter.matrix[:width, width:]
        total = float(scatter.matrix[width:, width:].trace())
        summed = math.sqrt(square_norms(gram).sum()) + float(scatter.offsets[:width].sum())
        rounding = 4 * float(np.finfo(dtype).eps) * summed
        if self.settings.penalty == "gcv":
            penalties = GRID * (float(gram.trace()) / scatter.rows or 1.0)
        else:
            penalties = np.unique(self.settings.penalty)
        ridge = Ridge(gram, cross, total, scatter.rows, dtype, rounding, self.copies)
        fit = ridge.fit(penalties, self.seed)

        origin = scatter.mean[:width].astype(dtype)
        intercept = scatter.mean[width:] + (origin - scatter.mean[:width]) @ fit.coefficients
        ends = {penalties[0]: "lowest", penalties[-1]: "highest"} if len(penalties) > 1 else {}
        scores = to_host(Scores(origin, fit.coefficients.astype(dtype), intercept))
        readout = Readout(
            scores, fit.penalty, ends.get(fit.penalty), dtype.name, fit.residual / total
        )
        return readout, fit.residual / (scatter.rows * self.labels.outputs)
