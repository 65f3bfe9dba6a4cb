"""A second set of features beside x."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.features.base import FeatureMap, apply_maps, trace_maps


@dataclass(frozen=True)
class Branch(FeatureMap):
    """Adds the array `name`: what `maps` make of the array `start`."""

    start: str
    maps: tuple[FeatureMap, ...]
    name: str

    def __call__(self, tile: Tile) -> Tile:
        mapped = apply_maps(self.maps, Tile(tile.start, {"x": tile[self.start]}))
        return tile.updated(**{self.name: mapped["x"]})

    def fields(self, before: Fields) -> Fields:
        return {**before, self.name: trace_maps(self.maps, {"x": before[self.start]})[0]["x"]}

    def cost(self, before: Fields) -> Cost:
        return trace_maps(self.maps, {"x": before[self.start]})[1]
