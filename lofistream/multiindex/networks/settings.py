"""The settings of the network estimators. docs/two-layer-networks.md explains each."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from lofistream.lofi.settings import MOST_LIFT_WIDTH, ActivationName
from lofistream.multiindex.estimator import EstimatorSettings, EstimatorTask, Setup
from lofistream.settings import Count

MOST_RANK, MOST_RECORDS = 32, 1000
_SECOND_LAYERS = {"ones": (1.0,), "signs": (1.0, -1.0), "spread": tuple(np.arange(7, -8, -2) / 7)}


class NetworkSettings(EstimatorSettings):
    """Random features: the first layer stays as it was drawn."""

    default_readout: ClassVar[str] = "ridge"
    own_readout: ClassVar[bool] = True

    width: Annotated[Count, Field(le=MOST_LIFT_WIDTH)]
    activation: ActivationName = "relu"
    bias: float = Field(0.0, ge=0)
    sphere: bool = False

    def task(self, setup: Setup) -> EstimatorTask:
        from lofistream.multiindex.networks.random_features import RandomFeaturesTask

        return RandomFeaturesTask(self, setup)


class GiantStepSettings(NetworkSettings):
    rate: float = Field(gt=0)
    rows: Count | None = None
    rank: Annotated[Count, Field(le=MOST_RANK)] | None = None
    second_layer: Literal["ones", "signs", "spread"] = "ones"
    center: bool = True
    shuffle: bool | None = None  # by default, unless the rows were generated

    @field_validator("activation")
    @classmethod
    def _has_gradient(cls, name: str) -> str:
        if name == "step":
            raise ValueError('"step" has no gradient, so it cannot be trained. Choose another.')
        return name

    @property
    def second_values(self) -> tuple[float, ...]:
        """The a_j, which repeat along the layer."""
        return _SECOND_LAYERS[self.second_layer][: self.width]

    def as_sgd(self, rows: int) -> "SgdSettings":
        """For training on `rows` rows unless told otherwise."""
        rows = self.rows or rows
        return SgdSettings.model_validate(dict(self) | {"rows": rows, "batch": rows})

    def task(self, setup: Setup) -> EstimatorTask:
        from lofistream.multiindex.networks.training import TrainingTask

        return TrainingTask(self, setup)


class SgdSettings(GiantStepSettings):
    batch: Count = 1
    steps: Annotated[Count, Field(le=10**12)] | None = None
    repeats: Count = 1
    loss: Literal["correlation", "squared"] = "correlation"
    shuffle_rows: Count | None = None
    records: Annotated[Count, Field(le=MOST_RECORDS)] = 20
    route: Literal["auto", "passes", "loop"] = "auto"

    def as_sgd(self, rows: int) -> "SgdSettings":
        needed = self.steps and -(-self.steps // self.repeats) * self.batch
        return self.model_copy(update={"rows": self.rows or needed or max(rows, self.batch)})

    @property
    def batches(self) -> int:
        """How many there are in `rows`."""
        return (self.rows or 0) // self.batch

    @property
    def step_count(self) -> int:
        return self.steps or self.batches * self.repeats

    @property
    def recorded_steps(self) -> list[int]:
        """The start, and up to `records` steps at even spaces, which end with the last."""
        count, records = self.step_count, self.records
        return sorted({-(-k * count // records) for k in range(records + 1)})
