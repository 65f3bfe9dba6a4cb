"""The arrays of a new store that a pass fills with its rows."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr

from lofistream.arrays.cuda.bus import Arrays, Bus
from lofistream.arrays.device import namespace
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.data.source import Source, Zip
from lofistream.data.writing import Draft, write_rows
from lofistream.data.zarr_array import ZarrArray

_ROW_AXES = {1: ["feature"], 2: ["position", "channel"], 3: ["height", "width", "channel"]}


@dataclass(frozen=True)
class Layout:
    """How rows are stored. One object (a shard, if it holds several chunks) has one writer."""

    chunk_rows: int
    object_rows: int


class Sink:
    """Arrays of a new store that a pass fills, row range by row range."""

    def __init__(
        self,
        draft: Draft,
        fields: Fields,
        rows: int,
        layout: Layout,
        *,
        compress: bool = False,
    ) -> None:
        self.fields, self.rows, self.layout = dict(fields), rows, layout
        self.location = str(draft.path)
        sharded = layout.object_rows > layout.chunk_rows
        self.arrays = {
            name: draft.create(
                name,
                (rows, *field.shape),
                field.dtype,
                compress=compress,
                chunks=(layout.chunk_rows, *field.shape),
                shards=(layout.object_rows, *field.shape) if sharded else None,
                dimension_names=dimension_names(name, field),
            )
            for name, field in fields.items()
        }

    def write(self, start: int, arrays: Mapping[str, np.ndarray]) -> None:
        """One whole object of each array, from its first row."""
        for name, rows in arrays.items():
            write_rows(self.arrays[name], start, rows)

    def source(self) -> Source:
        return Zip(*self._sources())

    def absent_keys(self) -> list[str]:
        """Before the commit, every object that the workers wrote must be visible from here."""
        return [key for source in self._sources() for key in source.absent_keys()]

    def _sources(self) -> list[ZarrArray]:
        return [ZarrArray(n, a, f"{self.location}/{n}", ours=True) for n, a in self.arrays.items()]


class RowWriter:
    """Gathers consecutive tiles, from the first row of an object on, into whole objects.

    With `bus_threads`, they are gathered on the GPU, and those threads fetch and write them.
    """

    def __init__(self, sink: Sink, bus_threads: int = 0) -> None:
        self._sink, self._threads, self._stack = sink, bus_threads, ExitStack()
        self._buffers: Arrays = {}
        self._writes: deque[Any] = deque()

    def __enter__(self) -> Self:
        self._bus = self._stack.enter_context(Bus(self._threads)) if self._threads else None
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            while self._writes and not failure:
                self._writes.popleft().result()

    def add(self, tile: Tile) -> None:
        size, done = self._sink.layout.object_rows, 0
        while done < len(tile):
            self._buffers = self._buffers or {
                name: namespace(tile[name]).empty((size, *field.shape), field.dtype)
                for name, field in self._sink.fields.items()
            }
            offset = (tile.start + done) % size
            count = min(size - offset, len(tile) - done)
            for name, buffer in self._buffers.items():
                buffer[offset : offset + count] = tile[name][done : done + count]
            done += count
            stop, filled = tile.start + done, offset + count
            if filled == size or stop == self._sink.rows:
                self._write(stop - filled, {n: b[:filled] for n, b in self._buffers.items()})

    def _write(self, start: int, arrays: Arrays) -> None:
        if not self._bus:
            self._sink.write(start, arrays)
            return
        if len(self._writes) > self._threads:
            self._writes.popleft().result()
        self._writes.append(self._bus.download(arrays, partial(self._sink.write, start)))
        self._buffers = {}


def planned_store(fields: Fields, rows: int, layout: Layout) -> Source:
    """A store that a later pass will write: it has costs, but no rows to read."""
    return Sink(
        Draft(zarr.create_group(zarr.storage.MemoryStore()), Path()), fields, rows, layout
    ).source()


def file_count(fields: Fields, rows: int, layout: Layout) -> int:
    return 1 + len(fields) * (1 + math.ceil(rows / layout.object_rows))


def dimension_names(name: str, field: Field) -> list[str]:
    if name != "x":
        return ["sample", *["label"] * len(field.shape)]
    numbered = [f"axis{index + 1}" for index in range(len(field.shape))]
    return ["sample", *_ROW_AXES.get(len(field.shape), numbered)]
