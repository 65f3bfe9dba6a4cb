"""The order in which gradient descent sees the rows."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.arrays.tile import aligned_ranges, row_bytes
from lofistream.data.selection import Selection
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.naming import digest

BUFFER_BYTES, _MOST_BUFFER_ROWS = 2**28, 2**22
STRIPS = 64


class Epochs(Selection):
    """All the rows again and again, `rows` in all: in order, or with a `seed` shuffled each time.

    Rows are shuffled a buffer at a time. If they need several, the base is cut into `strips`, and
    each buffer takes a piece of every strip, so that it has all classes even of a sorted store.
    The order does not depend on the base's chunks.
    """

    def __init__(
        self,
        base: Source,
        rows: int,
        seed: int | None,
        buffer_rows: int | None = None,
        strips: int = STRIPS,
    ) -> None:
        super().__init__(base, rows)
        most = buffer_rows or min(BUFFER_BYTES // row_bytes(base.fields) or 1, _MOST_BUFFER_ROWS)
        self._seed, self._count, self._buffers = seed, base.rows, math.ceil(base.rows / most)
        self._strips = min(strips, base.rows // self._buffers) if self._buffers > 1 else 1
        # Rows in their own order are held only if that saves reading them again.
        self._buffered = seed is not None or (self._buffers == 1 and rows > base.rows)
        self.chunk_rows = 1 if self._buffered else base.chunk_rows
        self._shelf = _Shelf()

    @property
    def buffer_rows(self) -> int:
        """The most that a reader holds."""
        pieces = self._strips * self._buffers
        return self._buffered * self._strips * math.ceil(self._count / pieces)

    def origins(self, start: int, stop: int) -> np.ndarray:
        """Unlike those of other selections, they need not ascend."""
        if not self._buffered:
            return np.arange(start, stop) % self._count
        visits = self._visits(start, stop, self._pieces, self._order)
        return np.concatenate(
            [np.concatenate([np.arange(*p) for p in pieces])[chosen] for pieces, chosen in visits]
        )

    def reader(self) -> Reader:
        read_base = self.base.reader()
        pieces_of, order_of = lru_cache(1)(self._pieces), lru_cache(1)(self._order)
        held: dict[Any, dict[str, Array]] = {}

        def parts(start: int, stop: int) -> Iterator[dict[str, Array]]:
            if not self._buffered:
                for low, high in aligned_ranges(start, stop, self._count):
                    yield read_base(low % self._count, (high - 1) % self._count + 1)
                return
            for pieces, chosen in self._visits(start, stop, pieces_of, order_of):
                if pieces not in held:
                    held.clear()
                    held[pieces] = self._shelf.get(pieces, partial(self._load, read_base, pieces))
                yield {name: a.take(beside(a, chosen), axis=0) for name, a in held[pieces].items()}

        def read(start: int, stop: int) -> dict[str, Array]:
            first, *more = found = list(parts(start, stop))
            if not more:
                return first
            return {n: namespace(a).concatenate([f[n] for f in found]) for n, a in first.items()}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = row_bytes(self.fields)
        if not self._buffered:
            base = self.base.read_cost(min(rows, self._count))
            return ReadCost(base.seconds, base.memory + 2 * rows * size * (self.rows > self._count))
        base = self.base.read_cost(min(self._piece_rows(), self._count))
        # A piece costs at least the chunks that it touches.
        loads = 1 + self.base.chunk_rows * self._strips / self.buffer_rows
        loads = loads if self._buffers > 1 else self._count / self.rows
        held = self.buffer_rows * (size + 8) + 2 * rows * size
        return ReadCost(loads * base.seconds + size / 2e9, base.memory + held)

    def fingerprint(self) -> str:
        shelf = self._shelf
        shelf.name = shelf.name or self.base.fingerprint()
        return digest(shelf.name, "epochs", self.rows, self._seed, self._buffers, self._strips)

    def only(self, name: str) -> Source:
        return self

    def part(self, start: int, stop: int) -> Source:
        straight = not self._buffered and start // self._count == (stop - 1) // self._count
        return super().part(start, stop) if straight else self

    def _visits(
        self, start: int, stop: int, pieces_of: Callable[..., Any], order_of: Callable[..., Any]
    ) -> Iterator[tuple[tuple[tuple[int, int], ...], np.ndarray]]:
        """For each buffer that [start, stop) meets: its ranges of the base, and the rows wanted."""
        while start < stop:
            epoch, place = divmod(start, self._count)
            pieces, ends = pieces_of(epoch)
            buffer = int(np.searchsorted(ends, place, side="right")) - 1
            low, high = ends[buffer : buffer + 2].tolist()
            chosen = order_of(epoch, buffer, high - low)[place - low : place - low + stop - start]
            yield tuple(map(tuple, pieces[buffer].tolist())), chosen
            start += len(chosen)

    def _pieces(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """As [buffer, strip, start or stop], and where in the epoch each buffer starts."""
        strips, buffers = self._strips, self._buffers
        turns = np.random.default_rng([self._seed or 0, epoch]).integers(buffers, size=strips)
        numbers = buffers * np.arange(strips) + (np.arange(buffers)[:, None] + turns) % buffers
        size, more = divmod(self._count, strips * buffers)
        numbers = np.stack([numbers, numbers + 1], axis=2)
        pieces = numbers * size + numbers * more // (strips * buffers)
        return pieces, np.append(0, np.diff(pieces).sum(axis=(1, 2)).cumsum())

    def _order(self, epoch: int, buffer: int, rows: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(rows)
        return np.random.default_rng([self._seed, epoch, buffer + 1]).permutation(rows)

    def _load(self, read: Reader, pieces: tuple[tuple[int, int], ...]) -> dict[str, Array]:
        rows, filled = sum(stop - start for start, stop in pieces), 0
        arrays: dict[str, Array] = {}
        for start, stop in (r for p in pieces for r in aligned_ranges(*p, self._piece_rows())):
            for name, a in read(start, stop).items():
                if name not in arrays:
                    arrays[name] = namespace(a).empty((rows, *a.shape[1:]), a.dtype)
                arrays[name][filled : filled + stop - start] = a
            filled += stop - start
        return arrays


class _Shelf:
    """The last buffer, for all the readers in a process. It does not travel."""

    def __init__(self) -> None:
        self.name, self._lock = "", threading.Lock()
        self._kept: dict[Any, dict[str, Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shelf, ()

    def get(self, key: Any, load: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        with self._lock:
            if key not in self._kept:
                self._kept.clear()
                self._kept[key] = load()
            return self._kept[key]
