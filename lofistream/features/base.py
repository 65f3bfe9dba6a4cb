"""The FeatureMap abstraction."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile


class FeatureMap(ABC):
    """A row-by-row function from tile to tile, on NumPy or CuPy.

    Subclasses are frozen dataclasses. Their array fields are their parameters, which the engine
    counts, sends to the workers and moves to the device. A map may replace "x", or add other
    named arrays for a statistic to sum or a pass to write.
    """

    @abstractmethod
    def __call__(self, tile: Tile) -> Tile: ...

    @abstractmethod
    def fields(self, before: Fields) -> Fields:
        """The fields of the tiles that come out."""

    @abstractmethod
    def cost(self, before: Fields) -> Cost: ...


def apply_maps(maps: Iterable[FeatureMap], tile: Tile) -> Tile:
    for feature_map in maps:
        tile = feature_map(tile)
    return tile


def trace_maps(maps: Iterable[FeatureMap], fields: Fields) -> tuple[Fields, Cost]:
    """The fields after `maps`, and their total cost."""
    cost = Cost()
    for feature_map in maps:
        cost += feature_map.cost(fields)
        fields = feature_map.fields(fields)
    return fields, cost
