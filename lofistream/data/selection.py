"""Some of a source's rows, numbered afresh from zero."""

import copy
import math
from abc import abstractmethod

import numpy as np

from lofistream.arrays.counter import random_bits
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import aligned_ranges, row_bytes
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.data.wrappers import Wrapper
from lofistream.errors import InputError
from lofistream.naming import digest

_SPAN = 2**16
_PIECE_BYTES = {"cpu": 2**23, "cuda": 2**26}


class Selection(Wrapper):
    def __init__(self, base: Source, rows: int) -> None:
        super().__init__(base)
        self.rows, self.chunk_rows = rows, 1

    @abstractmethod
    def origins(self, start: int, stop: int) -> np.ndarray:
        """The ascending rows of the base that [start, stop) stand for."""

    def reader(self) -> Reader:
        read_base, piece_rows = self.base.reader(), self._piece_rows()

        def read(start: int, stop: int) -> dict[str, Array]:
            origins = self.origins(start, stop)
            pieces: dict[str, list[Array]] = {}
            for wanted in np.split(origins, np.flatnonzero(np.diff(origins // piece_rows)) + 1):
                for name, array in read_base(int(wanted[0]), int(wanted[-1]) + 1).items():
                    index = namespace(array).asarray(wanted - wanted[0])
                    pieces.setdefault(name, []).append(array[index])
            return {name: namespace(p[0]).concatenate(p) for name, p in pieces.items()}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        piece_rows, size = self._piece_rows(), row_bytes(self.fields)
        base = self.base.read_cost(piece_rows)
        skipped = min(self.base.rows / max(self.rows, 1), piece_rows)
        return ReadCost(
            base.seconds * skipped + size / (2e9 if self.device == "cpu" else 2e11),
            base.memory + rows * (2 * size + 32),
        )

    def part(self, start: int, stop: int) -> Source:
        first, last = self.origins(start, start + 1)[0], self.origins(stop - 1, stop)[0]
        return self.over(self.base.part(int(first), int(last) + 1))

    def locate(self, name: str, row: int) -> str:
        return self.base.locate(name, int(self.origins(row, row + 1)[0]))

    def _piece_rows(self) -> int:
        chunk = self.base.chunk_rows
        fitting = max(1, _PIECE_BYTES[self.device] // row_bytes(self.fields))
        return chunk * max(1, fitting // chunk) if chunk <= 8 * fitting else fitting


class Window(Selection):
    """The rows [start, stop)."""

    def __init__(self, base: Source, start: int, stop: int) -> None:
        super().__init__(base, stop - start)
        self._start = start
        self.chunk_rows = 1 if start % base.chunk_rows else base.chunk_rows

    def origins(self, start: int, stop: int) -> np.ndarray:
        return np.arange(self._start + start, self._start + stop)

    def reader(self) -> Reader:
        read = self.base.reader()
        return lambda start, stop: read(self._start + start, self._start + stop)

    def read_cost(self, rows: int) -> ReadCost:
        return self.base.read_cost(rows)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "window", self._start, self.rows)


class Mirrored(Selection):
    """Each row, and after it the same with x reversed along the axis before its channels."""

    def __init__(self, base: Source) -> None:
        if len(shape := base.fields["x"].shape) < 2:
            raise InputError(
                f"data.flip mirrors images or sequences, but a row of x has the shape {shape}. "
                "Store x as [sample, height, width, channel], or remove it."
            )
        super().__init__(base, 2 * base.rows)
        self.chunk_rows = 2 * base.chunk_rows

    def origins(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) // 2

    def reader(self) -> Reader:
        read_base = self.base.reader()

        def read(start: int, stop: int) -> dict[str, Array]:
            arrays = {}
            for name, rows in read_base(start // 2, (stop + 1) // 2).items():
                mirrored = rows[..., ::-1, :] if name == "x" else rows
                pairs = namespace(rows).stack([rows, mirrored], axis=1).reshape(-1, *rows.shape[1:])
                arrays[name] = pairs[start % 2 :][: stop - start]
            return arrays

        return read

    def read_cost(self, rows: int) -> ReadCost:
        base, size = self.base.read_cost(rows // 2 + 1), row_bytes(self.fields)
        copying = size / (5e8 if self.device == "cpu" else 2e11)
        return ReadCost(base.seconds / 2 + copying, base.memory + (rows + 2) * size)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), "mirrored")


class Without(Selection):
    """All rows but the ascending `dropped`."""

    def __init__(self, base: Source, dropped: np.ndarray) -> None:
        super().__init__(base, base.rows - len(dropped))
        self._kept_before = dropped - np.arange(len(dropped))

    def origins(self, start: int, stop: int) -> np.ndarray:
        rows = np.arange(start, stop)
        return rows + np.searchsorted(self._kept_before, rows, side="right")

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._kept_before.tolist())


class Subset(Selection):
    """A uniform random subset: the `rows` rows with the smallest random keys.

    It holds one count for each span of 65,536 rows rather than an index of the rows, and subsets
    of one seed are nested. With `rest`, it is all the other rows instead. Each run of `copies`
    rows, which must divide `rows`, shares one key.
    """

    def __init__(
        self, base: Source, rows: int, seed: int, *, rest: bool = False, copies: int = 1
    ) -> None:
        super().__init__(base, base.rows - rows if rest else rows)
        self._seed, self._base_rows, self._rest, self._copies = seed, base.rows, rest, copies
        # The last key kept is within a few deviations of its expected place: sort only those.
        margin = 10 * math.sqrt(rows * copies) + 50 * copies
        low, high = (
            np.uint64(min(max(int((rows + side * margin) / base.rows * 2**64), 0), 2**64 - 1))
            for side in (-1, 1)
        )
        below, near = [], []
        for span in aligned_ranges(0, base.rows, _SPAN):
            keys = self._keys_of(np.arange(*span))
            below.append(np.count_nonzero(keys < low))
            near.append(keys[(keys >= low) & (keys <= high)])
        self.last_key = int(np.sort(np.concatenate(near))[rows - sum(below) - 1])
        counts = np.add(below, [np.count_nonzero(keys <= self.last_key) for keys in near])
        self._span_starts = np.append(0, np.cumsum(counts))
        if rest:
            self._span_starts = self._bounds() - self._span_starts
        self._crossed = np.zeros(0, np.int64)

    def others(self) -> "Subset":
        """The rows of the base that this leaves out."""
        other = copy.copy(self)
        other.rows, other._rest = self._base_rows - self.rows, not self._rest
        other._span_starts = self._bounds() - self._span_starts
        return other

    def crossed(self, rows: np.ndarray) -> "Subset":
        """With these ascending rows of the base on the other side than their keys put them."""
        inside = (self._keys_of(rows) <= self.last_key) != self._rest
        before = np.append(0, np.cumsum(1 - 2 * inside))[np.searchsorted(rows, self._bounds())]
        other = copy.copy(self)
        other._crossed, other._span_starts = rows, self._span_starts + before
        other.rows = int(other._span_starts[-1])
        return other

    def origins(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self._span_starts, [start, stop - 1], side="right") - 1
        spans = aligned_ranges(first * _SPAN, min((last + 1) * _SPAN, self._base_rows), _SPAN)
        chosen = np.concatenate(
            [low + np.flatnonzero(self.holds(low, high)) for low, high in spans]
        )
        return chosen[start - self._span_starts[first] : stop - self._span_starts[first]]

    def holds(self, start: int, stop: int) -> np.ndarray:
        """Whether each of these rows of the base is in the subset."""
        held = (self._keys_of(np.arange(start, stop)) <= self.last_key) != self._rest
        held[self._crossed[slice(*np.searchsorted(self._crossed, [start, stop]))] - start] ^= True
        return held

    def fingerprint(self) -> str:
        unusual = ["rest"] * self._rest + ["copy"] * (self._copies - 1) + self._crossed.tolist()
        return digest(self.base.fingerprint(), self.rows, self._seed, *unusual)

    def _bounds(self) -> np.ndarray:
        return np.array([*range(0, self._base_rows, _SPAN), self._base_rows])

    def _keys_of(self, rows: np.ndarray) -> np.ndarray:
        return row_keys(self._seed, rows // self._copies if self._copies > 1 else rows)


def row_keys(seed: int, rows: np.ndarray) -> np.ndarray:
    return random_bits(seed, rows.astype(np.uint64))
