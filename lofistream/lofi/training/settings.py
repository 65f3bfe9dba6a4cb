"""The settings of gradient descent. docs/gradient-descent.md explains each."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from lofistream.data.epochs import STRIPS
from lofistream.features.backpropagation import Loss
from lofistream.features.updates import Schedule
from lofistream.settings import Count, Natural, Settings

MOST_SNAPSHOTS = 10_000


class TrainingSettings(Settings):
    steps: Annotated[Count, Field(le=10**12)]
    rate: float = Field(gt=0)
    batch: Count | None = None
    repeats: Count = 1
    loss: Loss = "squared"
    frozen: list[StrictInt] = Field(default=[])
    schedule: Schedule = "constant"
    warmup: Natural = 0
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    sphere: bool = False
    shuffle: bool = True
    shuffle_rows: Count | None = None
    strips: Annotated[Count, Field(le=2**14)] = STRIPS
    snapshots: list[Natural] = Field(default=[], max_length=MOST_SNAPSHOTS)
    route: Literal["auto", "passes", "loop"] = "auto"
    seed: Natural = 0

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.warmup > self.steps:
            raise ValueError(f"warmup is longer than the {self.steps:,} steps. Lower it.")
        if (last := max(self.snapshots, default=0)) > self.steps:
            raise ValueError(f"there is no step {last:,} to snapshot: steps is {self.steps:,}.")
        if self.sphere and self.weight_decay:
            raise ValueError("weights on the sphere cannot decay. Remove sphere or weight_decay.")
        return self
