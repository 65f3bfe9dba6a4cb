"""The settings of backward correction."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from lofistream.lofi.settings import LayerSettings, ReadoutSettings
from lofistream.settings import Natural, Settings


class CorrectionSettings(Settings):
    rounds: Annotated[Natural, Field(le=1000)] = 0
    """The most rounds. 0 is no correction."""
    fraction: float = Field(default=0.15, gt=0, le=0.25)
    """The share of a filter's directions that one swap replaces. It replaces at least one."""
    step: float = Field(default=0.25, gt=0, le=100)
    """β, the size of a new direction's feature beside the mean of the forward ones."""
    signal: Literal["residual", "label"] = "residual"
    """What goes back through the network: the target less the readout's expectation (`"residual"`),
    or less its mean (`"label"`)."""
    guard: bool = True
    """Keep a round only if it lowers the loss on held-out rows. False keeps every round, and holds
    out nothing."""
    held_fraction: float = Field(default=0.1, gt=0, le=0.5)
    """The share of training rows that the guard holds out: at least 10 rows, and at most 20,000."""
    first_layer: Natural = 0
    """Layers before this one stay as they are, and may be of any kind."""

    def first_filter(self, layers: Sequence[LayerSettings]) -> int:
        """The first layer that changes. A convolution with no filter is only a boundary's lower
        side."""
        first = layers[self.first_layer]
        return self.first_layer + (first.lift == "conv" and first.rank is None)

    def check(self, layers: Sequence[LayerSettings], readout: ReadoutSettings) -> None:
        """Raises ValueError, as a validator does, for a network that it cannot change."""
        if readout.kind not in ("ridge", "logistic"):
            raise ValueError(
                f'backward correction needs a ridge or logistic readout, not "{readout.kind}". '
                "Change readout.kind, or set correction.rounds = 0."
            )
        if len(layers) - self.first_layer < 2:
            raise ValueError(
                "backward correction works between two layers, from correction.first_layer on. "
                "Add a layer, or set correction.rounds = 0."
            )
        for index in reversed(range(self.first_filter(layers), len(layers))):
            if obstacle := _obstacle(layers[index]):
                later = f"set correction.first_layer = {index + 1} to leave it as it is"
                fix = later if index + 2 < len(layers) else "set correction.rounds = 0"
                raise ValueError(
                    f"backward correction cannot change layer {index}, which has {obstacle}. "
                    f"Change that, or {fix}."
                )


def _obstacle(layer: LayerSettings) -> str | None:
    obstacles = {
        f'lift = "{layer.lift}"': layer.lift not in ("random", "sorf", "conv"),
        "no rank": layer.rank is None,
        "no width": not layer.width,
        f'whiten = "{layer.whiten}"': layer.whiten != "none",
        'activation = "step", whose slope is zero': layer.activation == "step",
    }
    return next(filter(obstacles.get, obstacles), None)
