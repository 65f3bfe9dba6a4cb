"""Ridge by one pass for the centred sums, and then a solve."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, Device
from lofistream.arrays.kernels import square_norms
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import BudgetError
from lofistream.features.split import SplitOff
from lofistream.linalg.operator import BelowRounding
from lofistream.linalg.ridge import Ridge
from lofistream.lofi.outputs import Scores, Targets, planned_scores, scoring
from lofistream.lofi.readouts.method import Method, grid_end, scores_about
from lofistream.lofi.readouts.pilot import Pilot
from lofistream.lofi.readouts.readout import Readout
from lofistream.sums.classes import ClassLinears, ClassShares
from lofistream.sums.spread import Covariance, Scatter

_TF32_TOLERANCE = 1e-3  # of the mean squared error
_MOST_ONE_HOT = 64
_LEAST_APART = 1e-2  # an eigenvalue of correlations


@dataclass(frozen=True)
class Solving(Method):
    """Raises BelowRounding if the best penalty needs products of a higher precision."""

    dtype: np.dtype  # of the products
    tensor_cores: bool
    split: SplitOff | None = None

    def plan(self, features: Features, resources: Resources) -> Plan:
        x, device = features.fields["x"], resources.device
        exact = self.dtype == np.float64 and self.penalties(1.0)[0] == 0
        client = Client(
            between=Ridge.nbytes(x.width, features.rows, self.dtype, device, exact=bool(exact)),
            seconds=rates.solver_seconds(self._work(features), 10, device),
        )
        checking = [(scoring(self.labels, planned_scores(x, self.labels)), 1)] * self.tensor_cores
        passes = [(self._summing(device), 1), *checking]
        if pilot := self._pilot(features, device):  # room for it, and for what it may ask for
            passes.append((replace(self, split=pilot.planned_split())._summing(device), 0))
            client = replace(client, between=max(client.between, pilot.nbytes))
        return plan_passes(features, passes, resources, client)

    def fit(self, features: Features, plan: Plan, runner: Runner) -> Readout:
        method = replace(self, split=self._foreseen_split(features, plan, runner))
        with Stream(features, plan, runner) as stream:
            readout, predicted = method._sum_and_solve(stream, runner)
            if not self.tensor_cores:
                return readout
            # Rounding that misleads the solve also makes it mistake its own error.
            losses, _ = stream.run(scoring(self.labels, readout.scores))
            if abs(losses.mean[0] - predicted) <= _TF32_TOLERANCE * predicted:
                return replace(readout, precision="tf32")
            runner.progress.note("readout: TF32 moved the fit; using float32.")
            return replace(self, tensor_cores=False)._sum_and_solve(stream, runner)[0]

    def _foreseen_split(self, features: Features, plan: Plan, runner: Runner) -> SplitOff | None:
        pilot = self._pilot(features, plan.device)
        try:
            return pilot.split(plan.estimate.seconds, runner) if pilot else None
        except BelowRounding:
            try:
                replace(self, dtype=np.dtype(np.float64)).plan(features, runner.resources)
            except BudgetError:  # a guess is no reason to give up a route that fits
                return None
            raise

    def _pilot(self, features: Features, device: Device) -> Pilot | None:
        pilot = Pilot(self, features)
        return pilot if self.dtype == np.float32 and device == "cpu" and pilot.possible else None

    def _summing(self, device: Device) -> Pass:
        """On a host, many classes' sums take less time than products with one-hot targets."""
        labels, precision = self.labels, self.dtype.name
        work = Pass((Covariance(("x", "target"), precision),), (Targets(labels),))
        if labels.classes and labels.outputs > _MOST_ONE_HOT and device == "cpu":
            classes = ClassLinears(labels.outputs), ClassShares(labels.outputs)
            work = Pass((Covariance(("x",), precision), *classes))
        maps = (self.split, *work.maps) if self.split else work.maps
        return Pass(work.statistics, maps, tensor_cores=self.tensor_cores)

    def _work(self, features: Features) -> float:
        width = features.fields["x"].width
        return Ridge.work(width, features.rows, self.dtype, choosing=self.chooses)

    def _sum_and_solve(self, stream: Stream, runner: Runner) -> tuple[Readout, float]:
        runner.progress.step("readout: summing the Gram matrix")
        scatter, *classes = stream.run_on_device(self._summing(stream.plan.device))
        runner.progress.step("readout: solving")
        rows, width = scatter.rows, len(scatter.mean) - self.labels.outputs * (not classes)
        if classes:
            linears, means = classes
            cross = rows * (linears - means[:, None] * linears.sum(axis=0)).T
            total = rows * float(means @ (1 - means))
        else:
            cross, means = scatter.matrix[:width, width:], scatter.mean[width:]
            total = float(scatter.matrix[width:, width:].trace())
        with client_threads(self._work(stream.features)):
            return self._solve(scatter, cross, means, total)

    def _solve(
        self, scatter: Scatter, cross: Array, means: Array, total: float
    ) -> tuple[Readout, float]:
        """The readout, and the mean squared error that the sums say it has. The targets have these
        `means`, and `total` is their centred sum of squares."""
        width, dtype = len(cross), self.dtype
        gram = scatter.matrix[:width, :width]
        rounding = 4 * float(np.finfo(dtype).eps) * self._rounded_size(gram, scatter.offsets)
        penalties = self.penalties(float(gram.trace()) / scatter.rows)
        ridge = Ridge(gram, cross, total, scatter.rows, dtype, rounding, self.copies)
        fit = ridge.fit(penalties, self.seed)
        scores = scores_about(scatter.mean[:width], fit.coefficients, means, dtype)
        if split := self.split:  # so small a penalty may leave large coefficients, which cancel
            intercept = means - scatter.mean[:width] @ fit.coefficients
            scores = Scores(split.origin.astype(float), split.joined(fit.coefficients), intercept)
        end = grid_end(fit.penalty, penalties)
        readout = Readout(scores, fit.penalty, end, dtype.name, fit.residual / total)
        return readout, fit.residual / (scatter.rows * self.labels.outputs)

    def _rounded_size(self, gram: Array, offsets: Array) -> float:
        """The size of the sums whose rounding a penalty must exceed.

        Columns that were split off err by a share of their own size, which is harmless as long as
        no combination of them is much smaller.
        """
        width = len(gram)
        if self.split:
            rest = len(self.split.strong)
            sizes = np.sqrt(gram.diagonal()[rest:] + offsets[rest:width]).clip(1e-150)
            if np.linalg.eigvalsh(gram[rest:, rest:] / sizes / sizes[:, None])[0] > _LEAST_APART:
                width = rest
        summed = math.sqrt(square_norms(gram[:width, :width]).sum())
        return summed + float(offsets[:width].sum())
