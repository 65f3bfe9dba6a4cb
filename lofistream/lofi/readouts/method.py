"""What all the methods of fitting a readout share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, to_host
from lofistream.data.labels import Labels
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.lofi.outputs import Scores
from lofistream.lofi.readouts.readout import Readout
from lofistream.lofi.settings import ReadoutSettings
from lofistream.sums.rows import Collect

GRID = np.logspace(-6, 6, 50)  # of GCV, times tr G / n
GATHERING = Pass((Collect("x"), Collect("y")))


@dataclass(frozen=True)
class Method(ABC):
    settings: ReadoutSettings
    labels: Labels
    seed: int
    copies: int  # consecutive rows that are one example

    @abstractmethod
    def plan(self, features: Features, resources: Resources) -> Plan: ...

    @abstractmethod
    def fit(self, features: Features, plan: Plan, runner: Runner) -> Readout: ...

    @property
    def route(self) -> str:
        return "dense"

    @property
    def logistic(self) -> bool:
        return self.settings.kind == "logistic"

    @property
    def chooses(self) -> bool:
        """Whether there is more than one penalty."""
        return len(self.penalties(1.0)) > 1

    def penalties(self, mean_square: float, grid: np.ndarray = GRID) -> np.ndarray:
        """The ascending choices, for centred rows whose norms have this `mean_square`."""
        asked = self.settings.penalty
        return grid * (mean_square or 1.0) if asked == "gcv" else np.unique(asked).astype(float)


def grid_end(penalty: float, penalties: np.ndarray) -> str | None:
    ends = {penalties[0]: "lowest", penalties[-1]: "highest"}
    return ends.get(penalty) if len(penalties) > 1 else None


def scores_about(mean: Array, coefficients: Array, intercept: Array, dtype: np.dtype) -> Scores:
    """(x − mean) @ coefficients + intercept, with its products in `dtype`."""
    origin = mean.astype(dtype)
    intercept = intercept + (origin - mean) @ coefficients
    return to_host(Scores(origin, coefficients.astype(dtype), intercept))
