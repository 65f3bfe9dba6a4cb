"""What a pass is: features to stream, statistics to sum over them, and output to write."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.sink import Sink
from lofistream.data.source import Source
from lofistream.engine import rates
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.features.views import View, fuse
from lofistream.features.weights import Weigh

Result = TypeVar("Result")


class Statistic(ABC, Generic[Result]):
    """A sum over rows. Subclasses are frozen dataclasses, and their arrays are parameters.

    A lane folds its tiles into an accumulator with `add`, on its device, and `seal`s it into a
    partial sum. Partial sums are `merge`d in a fixed tree and `finish`ed, on a device too.
    """

    @abstractmethod
    def add(self, accumulator: Any, tile: Tile) -> Any:
        """The accumulator, which is None at first and may be changed in place, plus a tile."""

    def seal(self, accumulator: Any) -> Any:
        return accumulator

    def merge(self, first: Any, second: Any) -> Any:
        """The partial sum of both, changing neither: a task may be run again."""
        return first + second

    @abstractmethod
    def finish(self, total: Any, rows: int) -> Result: ...

    @abstractmethod
    def cost(self, fields: Fields) -> Cost: ...


@dataclass(frozen=True)
class Features:
    """A source seen through maps. Nothing is computed until a pass streams it."""

    source: Source
    maps: tuple[FeatureMap, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "maps", fuse(self.maps))

    @property
    def rows(self) -> int:
        return self.source.rows

    @property
    def fields(self) -> Fields:
        return trace_maps(self.maps, self.source.fields)[0]

    def then(self, *maps: FeatureMap) -> "Features":
        return Features(self.source, self.maps + maps)

    def weighted(self, weigh: Weigh) -> "Features":
        """With weights "w". They are added first, so that the last map can still be a view."""
        return Features(self.source, (weigh, *self.maps))

    def viewed(self) -> tuple["Features", View]:
        """The least that must be formed, and the view that makes these features of it."""
        if self.maps and isinstance(view := self.maps[-1], View):
            return Features(self.source, self.maps[:-1]), view
        return self, View()


@dataclass(frozen=True)
class Pass:
    """Apply `maps` to each tile of the features, add it to `statistics`, and write some arrays."""

    statistics: tuple[Statistic[Any], ...] = ()
    maps: tuple[FeatureMap, ...] = ()
    writes: tuple[str, ...] = ()
    check_values: bool = True  # stop at NaN or infinity in the source
    tensor_cores: bool = False  # whether the statistics' products, never the maps', may use TF32
    sink: Sink | None = field(default=None, repr=False)  # where `writes` go; set by the stream

    def cost(self, fields: Fields) -> Cost:
        fields, cost = trace_maps(self.maps, fields)
        each = [statistic.cost(fields) for statistic in self.statistics]
        sums = sum(each, Cost())
        scratch = max((one.scratch for one in each), default=0)  # they take a tile in turn
        gain = rates.TENSOR_CORE_GAIN if self.tensor_cores else 1
        return cost + replace(sums, work=sums.work / gain, scratch=scratch)

    def written(self, fields: Fields) -> Fields:
        fields = trace_maps(self.maps, fields)[0]
        return {name: fields[name] for name in self.writes}

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        return [s.merge(a, b) for s, a, b in zip(self.statistics, first, second, strict=True)]
