"""The convolutional lift: a random lift of every patch, and pooling."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.counter import random_choices
from lofistream.arrays.device import Array, beside, namespace, on_gpu
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.activations import RISING
from lofistream.features.lift import RandomLift, activated
from lofistream.features.positions import Pool, SpatialMap, position_count, repeated


@dataclass(frozen=True)
class Patches:
    """Where a kernel lies on a map with `sides`. Each tuple has one number for each axis.

    "same" pads with zeros, the odd one at the end, to give ⌈side/stride⌉ positions.
    """

    sides: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Literal["same", "valid"]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def centre(self) -> int:
        """The middle tap, or the earlier of two."""
        return int(np.ravel_multi_index([(size - 1) // 2 for size in self.kernel], self.kernel))

    @property
    def counts(self) -> tuple[int, ...]:
        lost = [(size - 1) * (self.padding == "valid") for size in self.kernel]
        return tuple(
            math.ceil((side - less) / step)
            for side, less, step in zip(self.sides, lost, self.stride, strict=True)
        )

    def table(self, window: tuple[int, ...]) -> np.ndarray:
        """The flat position that each tap reads, as [place in a window, window, tap].

        Padding reads one past the last position.
        """
        flat: np.ndarray = np.zeros((1, 1, 1), np.intp)
        outside = flat > 0
        axes = zip(self.sides, self.kernel, self.stride, self.counts, window, strict=True)
        for side, size, step, count, span in axes:
            lead = max((count - 1) * step + size - side, 0) // 2
            outputs = np.arange(span)[:, None] + span * np.arange(count // span)
            places = (step * outputs[:, :, None] + np.arange(size) - lead)[None, :, None, :, None]
            shape = np.multiply(flat.shape, (span, count // span, size))
            earlier = np.s_[:, None, :, None, :, None]
            flat = (flat[earlier] * side + places).reshape(shape)
            outside = (outside[earlier] | (places < 0) | (places >= side)).reshape(shape)
        return np.where(outside, math.prod(self.sides), flat)


@dataclass(frozen=True)
class ConvLift(SpatialMap):
    """`lift` applied to each patch, as [tap, channel] flattened, and then `pool`."""

    lift: RandomLift
    patches: Patches
    pool: Pool

    widens = True

    @property
    def width(self) -> int:
        return self.lift.width

    @property
    def sides(self) -> tuple[int, ...]:
        return self.pool.sides(self.patches.counts)

    def __call__(self, tile: Tile) -> Tile:
        z = self._lifted(gathered(tile["x"], self._table))
        return tile.updated(x=z.reshape(len(tile), *self.sides, self.width))

    def at(self, x: Array, chosen: Array) -> Array:
        """Only the pooled positions `chosen` [row, count], as [row, count, channel]."""
        padded = _padded(x)
        firsts = padded.shape[1] * namespace(x).arange(len(x))
        table = self._table[:, chosen].transpose(1, 0, 2, 3) + firsts[:, None, None, None]
        return self._lifted(_take(padded.reshape(-1, x.shape[-1]), table, axis=0))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((*self.sides, self.width), self.lift.matrix.dtype)}

    def cost(self, before: Fields) -> Cost:
        return self.cost_at(before["x"], math.prod(self.sides))

    def cost_at(self, x: Field, count: int) -> Cost:
        taps, span = self.patches.taps, math.prod(self.pool.window)
        patch, pooled = Field((taps, x.shape[-1]), x.dtype), self.width * x.dtype.itemsize
        # Copying a tap takes as long as 64 bytes do, however few channels it has.
        gathering = Cost(traffic=patch.nbytes + 64 * taps, scratch=patch.nbytes + 16 * taps)
        each = repeated(self.lift.cost({"x": patch}) + gathering, span)
        table = 8 * taps * span * math.prod(self.sides)
        padding = Cost(traffic=x.nbytes, scratch=2 * x.nbytes, accumulator=4 * table)
        return repeated(each + Cost(scratch=pooled * (span > 1)), count) + padding

    @cached_property
    def _table(self) -> Array:
        return beside(self.lift.matrix, self.patches.table(self.pool.window))

    def _lifted(self, patches: Array) -> Array:
        """[row, place in a window, window, tap, channel] -> [row, window, channel]."""
        lift, (rows, span, count) = self.lift, patches.shape[:3]
        z = matmul(patches.reshape(rows * span * count, -1), lift.matrix)
        # The largest of a window stays the largest, so only it need be activated.
        early = self.pool.kind == "max" and lift.activation in RISING
        how = (lift.bias, lift.activation, lift.gain)
        z = z if early else activated(z, *how)
        if span > 1:
            z = self.pool.reduce(z.reshape(rows, span, -1), 1).reshape(-1, self.width)
        return (activated(z, *how) if early else z).reshape(rows, count, self.width)


@dataclass(frozen=True)
class SamplePositions(SpatialMap):
    """x becomes `count` random positions of itself, or of what `lift` makes of it.

    They depend only on the seed and the row's number, and no others are computed.
    """

    count: int
    seed: int
    lift: ConvLift | None = None

    def __call__(self, tile: Tile) -> Tile:
        x, xp = tile["x"], namespace(tile["x"])
        numbers, sides = xp.arange(len(x)), self.lift.sides if self.lift else x.shape[1:-1]
        chosen = random_choices(self.seed, tile.start + numbers, self.count, math.prod(sides))
        if self.lift:
            return tile.updated(x=self.lift.at(x, chosen))
        return tile.updated(x=x.reshape(len(x), -1, x.shape[-1])[numbers[:, None], chosen])

    def fields(self, before: Fields) -> Fields:
        x = (self.lift.fields(before) if self.lift else before)["x"]
        return {**before, "x": Field((self.count, x.shape[-1]), x.dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        drawing = Cost(traffic=100 * self.count, scratch=32 * self.count)
        if self.lift:
            return drawing + self.lift.cost_at(before["x"], self.count)
        return drawing + Cost(traffic=2 * size, scratch=size)


def gathered(x: Array, table: Array) -> Array:
    """The positions of each row that part of a `Patches.table` lists, as [row, *table, channel]."""
    return _take(_padded(x), table, axis=1)


def _padded(x: Array) -> Array:
    """[row, position, channel], with one more position of zeros."""
    count = position_count(Field(x.shape[1:], x.dtype))
    padded = namespace(x).empty((len(x), count + 1, x.shape[-1]), x.dtype)
    padded[:, :count], padded[:, count] = x.reshape(len(x), count, -1), 0
    return padded


def _take(x: Array, table: Array, axis: int) -> Array:
    # NumPy skips its check of each index if it may clip them; CuPy has no such option.
    return x.take(table, axis=axis) if on_gpu(x) else x.take(table, axis=axis, mode="clip")
