"""Tiles: the unit of computation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from lofistream.arrays.device import Array


@dataclass(frozen=True)
class Field:
    """The shape and type of one row of a named array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        # Text of variable length is counted with room for the characters it points to.
        return self.width * (64 if self.dtype.kind in "OT" else self.dtype.itemsize)


Fields: TypeAlias = Mapping[str, Field]
Ranges: TypeAlias = list[tuple[int, int]]  # of rows, each as (start, stop)


def row_bytes(fields: Fields) -> int:
    return sum(field.nbytes for field in fields.values())


@dataclass(frozen=True)
class Tile:
    """The rows from `start` on, as named arrays whose first axis is the row.

    "x" holds features, "y" labels and "w" weights; any other name is per-row state. Tiles are
    cached and shared, so their arrays are never changed in place.
    """

    start: int
    arrays: Mapping[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def flat(self, name: str = "x") -> Array:
        """An array as [row, feature]."""
        return self.arrays[name].reshape(len(self), -1)

    def updated(self, **arrays: Array) -> "Tile":
        return Tile(self.start, {**self.arrays, **arrays})

    def split(self, most: int) -> list["Tile"]:
        """Views of nearly equal length, with at most `most` rows each."""
        return [
            Tile(self.start + start, {name: a[start:stop] for name, a in self.arrays.items()})
            for start, stop in even_ranges(len(self), most)
        ]


def even_ranges(rows: int, most: int) -> Ranges:
    """The fewest ranges of at most `most` rows that cover `rows`, nearly equal in length."""
    step = math.ceil(rows / math.ceil(rows / most))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def aligned_ranges(start: int, stop: int, step: int) -> Ranges:
    """[start, stop), cut at every multiple of `step`."""
    cuts = [start, *range((start // step + 1) * step, stop, step), stop]
    return [(low, high) for low, high in pairwise(cuts) if low < high]


def placeholder(*shape: int, dtype: np.dtype | type = np.float64) -> np.ndarray:
    """An array that takes no memory, to stand for a parameter while planning."""
    return np.broadcast_to(np.zeros((), dtype), shape)
