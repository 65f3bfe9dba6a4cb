"""The settings of the network estimators."""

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
    """p, the number of neurons."""
    activation: ActivationName = "relu"
    """Any that a layer takes."""
    bias: float = Field(0.0, ge=0)
    """The standard deviation of random biases. They are added after training, for the readout."""
    sphere: bool = False
    """Neurons have length 1. A step moves them along the sphere, and scales them back to it."""

    def task(self, setup: Setup) -> EstimatorTask:
        from lofistream.multiindex.networks.random_features import RandomFeaturesTask

        return RandomFeaturesTask(self, setup)


class GiantStepSettings(NetworkSettings):
    rate: float = Field(gt=0)
    """In w_j ← w_j + rate·a_j·Ê[y σ′(w_jᵀx) x]. On the mean loss, it is a learning rate of
    rate·√p."""
    rows: Count | None = None
    """How many rows train the first layer; the readout sees only the rest. By default, what `steps`
    needs, or else half. Without a readout: all generated rows, and of others all but a fifth, or
    16,384, which give the verdict."""
    rank: Annotated[Count, Field(le=MOST_RANK)] | None = None
    """How many directions to report. By default the link's rank, or 1."""
    second_layer: Literal["ones", "signs", "spread"] = "ones"
    """The a_j during training: all 1, ±1 (`"signs"`), or eight values from 1 to −1 (`"spread"`)."""
    center: bool = True
    """Subtract the label's mean, which is taken over at most 2²⁰ rows."""
    shuffle: bool | None = None
    """Draw those rows from all over, and see them in a random order. With false, they are the first
    ones, in order. By default it is done, except to generated rows."""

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
    """Rows in a step, whatever the chunks."""
    steps: Annotated[Count, Field(le=10**12)] | None = None
    """Counting repeats. By default, once through `rows`. Batches come round again only if `rows` is
    set, and too few."""
    repeats: Count = 1
    """Consecutive steps on each batch. With `batch = 1`, 2 sees each row twice."""
    loss: Literal["correlation", "squared"] = "correlation"
    """`"squared"` puts y − f(x) + f₀(x) in place of y in the step, for the initial network f₀."""
    shuffle_rows: Count | None = None
    """How many rows are held at once to be shuffled. By default, 256 MB of them."""
    records: Annotated[Count, Field(le=MOST_RECORDS)] = 20
    """How many evenly spaced steps to measure."""
    route: Literal["auto", "passes", "loop"] = "auto"
    """`"passes"` spreads each step over the cluster, and `"loop"` streams the rows through one
    worker. Auto takes the faster."""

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
