"""Readouts on fewer rows than features: one pass gathers the rows, and the fit is in their span."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, to_device, to_host
from lofistream.arrays.tile import placeholder
from lofistream.data.trees import content_digest
from lofistream.engine import rates
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.linalg.row_space import RowSpace
from lofistream.lofi.readouts.descent import Descending
from lofistream.lofi.readouts.method import GATHERING, Method, grid_end, scores_about
from lofistream.lofi.readouts.readout import Readout


@dataclass(frozen=True)
class FewRows(Method):
    def plan(self, features: Features, resources: Resources) -> Plan:
        x, rows = features.fields["x"], features.rows
        seconds = rates.solver_seconds(RowSpace.work(rows, x), 10, resources.device)
        # Collected rows are no part of a pass's own memory.
        held = RowSpace.nbytes(rows, x) + 24 * self.labels.outputs * (rows + x.width)
        plan = plan_passes(features, [(GATHERING, 1)], resources, Client(held, seconds=seconds))
        if not self.logistic:
            return plan
        narrow = Features(open_data((placeholder(rows, rows, dtype=x.dtype), placeholder(rows))))
        descent = self._descending.plan(narrow, resources.holding(held))
        return replace(plan, estimate=plan.estimate + descent.estimate)

    def fit(self, features: Features, plan: Plan, runner: Runner) -> Readout:
        x = features.fields["x"]
        runner.progress.step(f"readout: solving in the span of {features.rows:,} rows")
        with Stream(features, plan, runner) as stream:
            rows, y = stream.run(GATHERING)
        with client_threads(RowSpace.work(len(y), x)):
            space = RowSpace.of(to_device(rows.reshape(len(y), -1), runner.device))
        if self.logistic:
            return self._descend(space, y, x.dtype, runner)
        return self._solve(space, to_device(self.labels.targets(y), runner.device), x.dtype)

    def _solve(self, space: RowSpace, targets: Array, dtype: np.dtype) -> Readout:
        mean, basis = targets.mean(axis=0), space.ridge(targets)
        penalties = self.penalties(float(space.values.sum()) / len(targets))
        fit = basis.fit(penalties, len(targets) // self.copies)
        scores = scores_about(space.mean, space.widened(fit.coefficients), mean, dtype)
        end = grid_end(fit.penalty, penalties)
        return Readout(scores, fit.penalty, end, "float64", fit.residual / basis.total)

    def _descend(self, space: RowSpace, y: np.ndarray, dtype: np.dtype, runner: Runner) -> Readout:
        # One more coordinate of zeros, since constant features have none.
        coordinates = np.pad(to_host(space.coordinates).astype(dtype), ((0, 0), (0, 1)))
        narrow, method = Features(open_data((coordinates, y))), self._descending
        # Another machine may find another basis, in which a saved walk would mean nothing.
        with runner.checkpoints.within(f"span-{content_digest(coordinates)}"):
            found = method.fit(narrow, method.plan(narrow, runner.resources), runner)
        along = to_device(found.scores, runner.device)
        intercept = along.intercept - along.origin @ along.coefficients
        coefficients = space.widened(along.coefficients[:-1])
        return replace(found, scores=scores_about(space.mean, coefficients, intercept, dtype))

    @property
    def _descending(self) -> Descending:
        return Descending(self.settings, self.labels, self.seed, self.copies)
