"""Foreseeing from a few rows whether ridge's best penalty will lie under float32's rounding.

A wrong guess costs time and nothing else: the solve checks the sums that it is given. So it does
no harm that the rows are numbered afresh, even to a map that reads state by row number.
"""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import placeholder
from lofistream.data.selection import Selection
from lofistream.data.source import Source
from lofistream.engine import rates
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import BudgetError
from lofistream.features.split import SplitOff
from lofistream.linalg.operator import BelowRounding
from lofistream.linalg.row_space import RowSpace
from lofistream.lofi.readouts.method import GATHERING, Method
from lofistream.naming import digest, split_seed

_ROWS, _LEAST_ROWS = 384, 4096  # of the pilot, and of a fit that has one
_STRONG, _LEAST_WIDTH = 32, 256  # with fewer features, float64 costs no more than splitting
_MARGIN = 8  # by which the best penalty for all rows is seldom below the pilot's
_MOST_SHARE = 0.25  # of the fit's own time


class _Spaced(Selection):
    """A random row from each of equal stretches. A `Subset` would draw a key for every row."""

    def __init__(self, base: Source, rows: int, seed: int) -> None:
        super().__init__(base, rows)
        bounds = np.arange(rows + 1) * base.rows // rows
        self._origins = np.random.default_rng(seed).integers(bounds[:-1], bounds[1:])

    def origins(self, start: int, stop: int) -> np.ndarray:
        return self._origins[start:stop]

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "spaced", self._origins.tolist())


@dataclass(frozen=True)
class Pilot:
    method: Method
    features: Features

    @property
    def possible(self) -> bool:
        x = self.features.fields["x"]
        return x.dtype == np.float32 and self.features.rows >= max(2 * x.width, _LEAST_ROWS)

    @property
    def nbytes(self) -> int:
        return RowSpace.nbytes(_ROWS, self.features.fields["x"])

    def planned_split(self) -> SplitOff | None:
        x = self.features.fields["x"]
        if x.width < _LEAST_WIDTH:
            return None
        return SplitOff(*(placeholder(x.width, *more, dtype=x.dtype) for more in ((), (_STRONG,))))

    def split(self, seconds: float, runner: Runner) -> SplitOff | None:
        """What a fit of so many `seconds` should sum through, if plain float32 will not do.

        Raises BelowRounding if nothing but float64 will.
        """
        method, features = self.method, self.features
        rows = _Spaced(features.source, _ROWS, split_seed(method.seed, "pilot"))
        sample = Features(rows, features.maps)
        plan = self._plan(sample, runner.resources)
        if not plan or plan.estimate.seconds > _MOST_SHARE * seconds:
            return None
        with Stream(sample, plan, runner) as stream:
            z, y = stream.run(GATHERING)
        space = RowSpace.of(z.reshape(_ROWS, -1))
        penalties = method.penalties(float(space.values.sum()) / _ROWS)
        penalty = space.ridge(method.labels.targets(y)).fit(penalties, _ROWS).penalty
        sizes = 4 * np.finfo(z.dtype).eps * features.rows / _ROWS * space.values
        bearable = penalty / (_MARGIN if method.chooses else 1)
        if np.linalg.norm(sizes) <= bearable:
            return None
        if not self.planned_split() or np.linalg.norm(sizes[:-_STRONG]) >= bearable:
            raise BelowRounding
        # The weakest may be near the rounding of the rows' products, and so not orthonormal.
        strong = np.linalg.qr(space.widened(np.eye(len(sizes))[:, : -_STRONG - 1 : -1]))[0]
        return SplitOff(space.mean.astype(z.dtype), strong.astype(z.dtype))

    @staticmethod
    def _plan(sample: Features, resources: Resources) -> Plan | None:
        x = sample.fields["x"]
        seconds = rates.solver_seconds(RowSpace.work(_ROWS, x), 1, "cpu")
        try:
            return plan_passes(sample, [(GATHERING, 1)], resources, Client(seconds=seconds))
        except BudgetError:
            return None
