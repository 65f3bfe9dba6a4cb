"""The size of each feature in a row."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.positions import SpatialMap


@dataclass(frozen=True)
class Energy(SpatialMap):
    """x becomes the square of each channel, averaged over any positions."""

    def __call__(self, tile: Tile) -> Tile:
        x = tile["x"]
        return tile.updated(x=(x * x).reshape(len(x), -1, x.shape[-1]).mean(axis=1))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field(before["x"].shape[-1:], before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=3 * before["x"].nbytes, scratch=2 * before["x"].nbytes)
