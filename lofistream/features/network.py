"""A network of plain weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from lofistream.arrays.device import Array
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.features.positions import Normalize, Pool

Step: TypeAlias = RandomLift | ConvLift | Pool | Normalize


@dataclass(frozen=True)
class Network:
    """Maps, of which the last gives the outputs [row, output].

    A *layer* is the part of a step that has weights: gain·σ(x @ matrix + bias), of the whole row
    or of each patch.
    """

    steps: tuple[Step, ...]

    @property
    def places(self) -> list[int]:
        """Of the layers among the steps."""
        return [i for i, step in enumerate(self.steps) if isinstance(step, RandomLift | ConvLift)]

    @property
    def layers(self) -> list[RandomLift]:
        lifts = (step.lift if isinstance(step, ConvLift) else step for step in self.steps)
        return [lift for lift in lifts if isinstance(lift, RandomLift)]

    @property
    def parameters(self) -> int:
        return sum(array.size for layer in self.layers for array in weights_of(layer))

    def with_layers(self, layers: Iterable[RandomLift]) -> "Network":
        steps = list(self.steps)
        for place, layer in zip(self.places, layers, strict=True):
            step = steps[place]
            steps[place] = replace(step, lift=layer) if isinstance(step, ConvLift) else layer
        return Network(tuple(steps))

    def split(self, layer: int) -> tuple[tuple[Step, ...], "Network"]:
        """The steps below a layer, and the network from it up."""
        place = self.places[layer]
        return self.steps[:place], Network(self.steps[place:])


def weights_of(layer: RandomLift) -> list[Array]:
    return [layer.matrix] if layer.bias is None else [layer.matrix, layer.bias]
