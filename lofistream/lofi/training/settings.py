"""The settings of gradient descent."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from lofistream.data.epochs import STRIPS
from lofistream.features.backpropagation import Loss
from lofistream.features.updates import Schedule
from lofistream.settings import Count, Natural, Settings

MOST_SNAPSHOTS = 10_000


class TrainingSettings(Settings):
    steps: Annotated[Count, Field(le=10**12)]
    """How many steps to take; from a vanishing start, for each layer."""
    rate: float = Field(gt=0)
    """The learning rate."""
    batch: Count | None = None
    """Rows in a step: 1 is online SGD, and `None` is all the rows."""
    repeats: Count = 1
    """Consecutive steps on each batch."""
    loss: Loss = "squared"
    """½‖y − f‖², the logistic loss (the default from a logistic readout), or the correlation
    −y·f."""
    frozen: list[StrictInt] = Field(default=[])
    """Layers that stay as they are, counting the dense and convolutional ones from 0. The readout
    is −1."""
    schedule: Schedule = "constant"
    """How the rate falls after `warmup`."""
    warmup: Natural = 0
    """Steps in which the rate rises to its full value."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """In v ← momentum·v − rate·(∇ + weight_decay·w), which is followed by w ← w + v."""
    weight_decay: float = Field(default=0.0, ge=0)
    """In the same step."""
    sphere: bool = False
    """Keep each hidden unit's weights at norm 1, and project its gradient."""
    shuffle: bool = True
    """See the rows in a new random order in each epoch. False keeps the stored order."""
    shuffle_rows: Count | None = None
    """How many rows are held at once to be shuffled. By default, 256 MB of them."""
    strips: Annotated[Count, Field(le=2**14)] = STRIPS
    """Data beyond that size is cut into this many strips, or four for each class, and each shuffle
    takes a piece of every strip."""
    snapshots: list[Natural] = Field(default=[], max_length=MOST_SNAPSHOTS)
    """Steps after which to keep the model. They are outside the memory budget."""
    route: Literal["auto", "passes", "loop"] = "auto"
    """`"passes"` spreads each step over the cluster, and `"loop"` streams the rows through one
    worker. Both take the same steps, to round-off. Auto takes the faster."""
    seed: Natural = 0
    """Of new weights, and of the order of rows."""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.warmup > self.steps:
            raise ValueError(f"warmup is longer than the {self.steps:,} steps. Lower it.")
        if (last := max(self.snapshots, default=0)) > self.steps:
            raise ValueError(f"there is no step {last:,} to snapshot: steps is {self.steps:,}.")
        if self.sphere and self.weight_decay:
            raise ValueError("weights on the sphere cannot decay. Remove sphere or weight_decay.")
        return self
