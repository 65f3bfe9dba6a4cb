"""Writing a pass's tiles to a sink, a whole stored object at a time."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from lofistream.arrays.cuda.bus import Arrays, Bus
from lofistream.arrays.device import namespace
from lofistream.arrays.tile import Tile
from lofistream.data.writing import Sink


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
