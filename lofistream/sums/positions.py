"""Sums in which each position of a feature map counts as a row, with its own row's label."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import array_bytes
from lofistream.arrays.tile import Field, Fields, Tile, row_bytes
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap, apply_maps, trace_maps
from lofistream.features.convolution import ConvLift, SamplePositions
from lofistream.features.positions import (
    InSlabs,
    Slabs,
    one_position,
    position_count,
    repeated,
    tile_fields,
)

_WIDEST_FORMED = 2**16  # bytes of a row's map that a tile may hold, and so a lane may cache


@dataclass(frozen=True)
class OverSlabs(Statistic[list[Any]]):
    """`statistics` of what `maps` make, which is never formed for more than a slab of rows."""

    statistics: tuple[Statistic[Any], ...]
    maps: tuple[FeatureMap, ...]

    def add(self, accumulator: list[Any] | None, tile: Tile) -> list[Any]:
        sums = accumulator or [None] * len(self.statistics)
        for slab in self._slabs(tile_fields(tile)).split(tile):
            rows = self._rows(slab)
            sums = [s.add(a, rows) for s, a in zip(self.statistics, sums, strict=True)]
            del rows
        return sums

    def seal(self, accumulator: list[Any]) -> list[Any]:
        return [s.seal(a) for s, a in zip(self.statistics, accumulator, strict=True)]

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        return Pass(self.statistics).merge(first, second)

    def finish(self, total: list[Any], rows: int) -> list[Any]:
        return [s.finish(t, rows) for s, t in zip(self.statistics, total, strict=True)]

    def cost(self, fields: Fields) -> Cost:
        return self._slabs(fields).cost

    def _rows(self, slab: Tile) -> Tile:
        return apply_maps(self.maps, slab)

    def _summing(self, fields: Fields) -> Cost:
        return Pass(self.statistics).cost(fields)

    def _slabs(self, fields: Fields) -> Slabs:
        fields, mapping = trace_maps(self.maps, fields)
        sums = self._summing(fields)
        return Slabs(mapping + sums, self._operands + sums.result // 2)

    @cached_property
    def _operands(self) -> int:
        return array_bytes(self)


@dataclass(frozen=True)
class OverPositions(OverSlabs):
    """The same over the `count` positions that `maps` make of each row."""

    count: int

    def finish(self, total: list[Any], rows: int) -> list[Any]:
        return super().finish(total, rows * self.count)

    def _rows(self, slab: Tile) -> Tile:
        x = super()._rows(slab)["x"]
        labels = {n: a.repeat(self.count, axis=0) for n, a in slab.arrays.items() if n != "x"}
        return Tile(slab.start * self.count, {**labels, "x": x.reshape(-1, x.shape[-1])})

    def _summing(self, fields: Fields) -> Cost:
        sums = super()._summing({**fields, "x": one_position(fields["x"])})
        return repeated(sums + Cost(scratch=row_bytes(fields) - fields["x"].nbytes), self.count)


@dataclass(frozen=True)
class Positions:
    """The map that a filter sums over: `maps` make it of the features that are streamed."""

    maps: tuple[FeatureMap, ...]
    sampling: tuple[FeatureMap, ...]  # make only the positions that are summed
    row: Field  # of one position
    count: int  # summed for each row

    @classmethod
    def of(cls, features: Features, most: int | None, seed: int) -> tuple[Features, "Positions"]:
        """What to stream so that no wide map is formed for a tile, and how to sum over it."""
        x, last = features.fields["x"], features.maps[-1] if features.maps else None
        sampled = most is not None and most < position_count(x)
        maps: tuple[FeatureMap, ...] = ()
        if isinstance(last, InSlabs) and (sampled or x.nbytes > _WIDEST_FORMED):
            features, maps = Features(features.source, features.maps[:-1]), last.maps
        if not (most and sampled):
            return features, cls(maps, maps, one_position(x), position_count(x))
        sampling = (*maps, SamplePositions(most, seed))
        if maps and isinstance(lift := maps[-1], ConvLift):
            sampling = (*maps[:-1], SamplePositions(most, seed, lift))
        return features, cls(maps, sampling, one_position(x), most)

    def over(self, work: Pass) -> Pass:
        """A pass over rows as one over positions. Its own maps, of labels, still see whole rows."""
        if any(isinstance(statistic, OverPositions) for statistic in work.statistics):
            return work
        summing = OverPositions(work.statistics, self.sampling, self.count)
        return replace(work, statistics=(summing,))


class PositionStream(Stream):
    """A stream whose passes sum over positions, so that no solver need know of them."""

    def __init__(self, features: Features, plan: Plan, runner: Runner, positions: Positions):
        super().__init__(features, plan, runner)
        self._positions = positions

    def run_on_device(self, work: Pass) -> list[Any]:
        return super().run_on_device(self._positions.over(work))[0]

    def write(self, work: Pass, *place: Any, **facts: Any) -> list[Any]:
        return super().write(self._positions.over(work), *place, **facts)[0]
