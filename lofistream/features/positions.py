"""Maps of rows that are [*position, channel], and how they run a few rows at a time."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, array_bytes, namespace, on_gpu
from lofistream.arrays.kernels import square_norms
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap, apply_maps, trace_maps

_CACHED_BYTES, _MOST_SLAB_BYTES = 2**21, 2**26
_KEPT_BYTES = 2**24  # of one slab's arrays, that the allocator may keep beside the next one's
_GPU_ROW_BYTES = 2**15  # of work space for each row of a tile, so that slabs grow with the card
_NORM_FLOOR = 1e-8


class SpatialMap(FeatureMap):
    """Consecutive ones are run together by `InSlabs`. Those that `widen` start a new series."""

    widens = False


@dataclass(frozen=True)
class PerPosition(SpatialMap):
    """A dense map of each position's channels. A projection is then a 1×1 convolution."""

    inner: FeatureMap

    def __call__(self, tile: Tile) -> Tile:
        x = tile["x"]
        mapped = self.inner(Tile(0, {"x": x.reshape(-1, x.shape[-1])}))["x"]
        return tile.updated(x=mapped.reshape(*x.shape[:-1], -1))

    def fields(self, before: Fields) -> Fields:
        x = self.inner.fields({"x": one_position(before["x"])})["x"]
        return {**before, "x": Field((*before["x"].shape[:-1], x.width), x.dtype)}

    def cost(self, before: Fields) -> Cost:
        x = before["x"]
        return repeated(self.inner.cost({"x": one_position(x)}), position_count(x))


@dataclass(frozen=True)
class Pool(SpatialMap):
    """The max or mean of each channel in windows that do not overlap. A remainder is dropped."""

    window: tuple[int, ...]
    kind: Literal["max", "mean"]

    def __call__(self, tile: Tile) -> Tile:
        x = tile["x"]
        for axis, size in enumerate(self.window, 1):
            if size > 1:
                count = x.shape[axis] // size
                x = x[(slice(None),) * axis + (slice(count * size),)]
                x = self.reduce(
                    x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis + 1
                )
        return tile.updated(x=x)

    def reduce(self, x: Array, axis: int) -> Array:
        if self.kind == "max":
            return x.max(axis=axis)
        total = x.sum(axis=axis)
        total *= 1 / x.shape[axis]
        return total

    def back(self, x: Array, pooled: Array, signal: Array) -> Array:
        """From a gradient in the output to the one in x. Equal maxima share it."""
        xp, pairs = namespace(x), list(zip(pooled.shape[1:-1], self.window, strict=True))
        whole = (slice(None), *(slice(count * size) for count, size in pairs))
        windows = x[whole].reshape(len(x), *(n for pair in pairs for n in pair), -1)
        single = (len(x), *(n for count, _ in pairs for n in (count, 1)), -1)
        if self.kind == "max":
            shares = (windows == pooled.reshape(single)).astype(x.dtype)
        else:
            shares = xp.ones(windows.shape, x.dtype)
        within = tuple(range(2, windows.ndim, 2))
        shares *= signal.reshape(single) / shares.sum(axis=within, keepdims=True)
        if shares.size == x.size:
            return shares.reshape(x.shape)
        padded = xp.zeros(x.shape, x.dtype)
        padded[whole] = shares.reshape(padded[whole].shape)
        return padded

    def sides(self, before: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(side // size for side, size in zip(before, self.window, strict=True))

    def fields(self, before: Fields) -> Fields:
        x = before["x"]
        return {**before, "x": Field((*self.sides(x.shape[:-1]), x.shape[-1]), x.dtype)}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=2 * before["x"].nbytes, scratch=before["x"].nbytes)


@dataclass(frozen=True)
class Normalize(SpatialMap):
    """Each position divided by √(Σ_channels x² + 10⁻⁸)."""

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(x=tile["x"] * self._gains(tile["x"]))

    def back(self, x: Array, normalized: Array, signal: Array) -> Array:
        """From a gradient in the output to the one in x."""
        along = (normalized * signal).sum(axis=-1, keepdims=True)
        return (signal - along * normalized) * self._gains(x)

    def _gains(self, x: Array) -> Array:
        squares = square_norms(x.reshape(-1, x.shape[-1]))
        return ((squares + _NORM_FLOOR) ** -0.5).reshape(*x.shape[:-1], 1)

    def fields(self, before: Fields) -> Fields:
        return before

    def cost(self, before: Fields) -> Cost:
        x = before["x"]
        return Cost(traffic=4 * x.nbytes, scratch=x.nbytes + 3 * x.nbytes // x.shape[-1])


@dataclass(frozen=True)
class InSlabs(FeatureMap):
    """`maps`, of which only the last one's output is ever formed for a whole tile."""

    maps: tuple[FeatureMap, ...]

    def __call__(self, tile: Tile) -> Tile:
        fields = tile_fields(tile)
        x = self.fields(fields)["x"]
        out = namespace(tile["x"]).empty((len(tile), *x.shape), x.dtype)
        for slab in self._slabs(fields).split(tile):
            first = slab.start - tile.start
            out[first : first + len(slab)] = apply_maps(self.maps, slab)["x"]
        return tile.updated(x=out)

    def fields(self, before: Fields) -> Fields:
        return trace_maps(self.maps, before)[0]

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        return self._slabs(before).cost + Cost(traffic=size, scratch=size)

    def _slabs(self, before: Fields) -> "Slabs":
        return Slabs(trace_maps(self.maps, before)[1], self._operands)

    @cached_property
    def _operands(self) -> int:
        return array_bytes(self.maps)


@dataclass(frozen=True)
class Slabs:
    """How a tile is cut for steps that cost `whole`, and multiply by `operands` bytes of matrices.

    A slab stays in a core's cache, unless it needs more rows to pay for reading those matrices.
    """

    whole: Cost
    operands: int

    @property
    def rows(self) -> int:
        size = min(max(_CACHED_BYTES, 2 * self.operands), _MOST_SLAB_BYTES)
        return max(size // max(self.whole.scratch, 1), 1)

    @property
    def cost(self) -> Cost:
        size = self.rows * self.whole.scratch
        held = self.whole.accumulator + size + min(size, _KEPT_BYTES)
        return replace(
            self.whole, scratch=min(self.whole.scratch, _GPU_ROW_BYTES), accumulator=held
        )

    def split(self, tile: Tile) -> list[Tile]:
        afforded = len(tile) * _GPU_ROW_BYTES // max(self.whole.scratch, 1)
        return tile.split(max(self.rows, afforded if on_gpu(tile["x"]) else 1))


def in_slabs(maps: tuple[FeatureMap, ...]) -> tuple[FeatureMap, ...]:
    """The same maps, with each widening one joined to the spatial maps around it."""
    joined: list[FeatureMap] = []
    for each in (m for a in maps for m in (a.maps if isinstance(a, InSlabs) else (a,))):
        if not isinstance(each, SpatialMap):
            joined.append(each)
        elif joined and isinstance(last := joined[-1], InSlabs) and not _both_widen(last, each):
            joined[-1] = InSlabs((*last.maps, each))
        else:
            joined.append(InSlabs((each,)))
    return tuple(joined)


def _both_widen(series: InSlabs, following: SpatialMap) -> bool:
    return following.widens and any(isinstance(m, SpatialMap) and m.widens for m in series.maps)


def tile_fields(tile: Tile) -> Fields:
    return {name: Field(array.shape[1:], array.dtype) for name, array in tile.arrays.items()}


def one_position(x: Field) -> Field:
    return Field(x.shape[-1:], x.dtype)


def position_count(x: Field) -> int:
    return math.prod(x.shape[:-1])


def repeated(cost: Cost, count: int) -> Cost:
    """For a row that stands for `count` of those that `cost` is for."""
    each = ("operations", "work", "traffic", "scratch")
    return replace(cost, **{name: count * getattr(cost, name) for name in each})
