"""What the first layer is trained to fit."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap, apply_maps, trace_maps
from lofistream.features.network import Network


@dataclass(frozen=True)
class Centred(FeatureMap):
    """Adds "target" [row, 1] = y − mean, plus the output of any `initial` network.

    Adding that to the target is the same as subtracting it from the network being trained.
    """

    mean: float
    initial: Network | None = None

    def __call__(self, tile: Tile) -> Tile:
        target = (tile.flat("y") - self.mean).astype(tile["x"].dtype)
        if self.initial:
            target += apply_maps(self.initial.steps, tile)["x"]
        return tile.updated(target=target)

    def fields(self, before: Fields) -> Fields:
        return {**before, "target": Field((1,), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        steps = self.initial.steps if self.initial else ()
        return trace_maps(steps, before)[1] + Cost(traffic=32, scratch=16)
