"""Statistics that keep something of individual rows."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import to_host
from lofistream.arrays.kernels import bad_rows
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.labels import Label, python_values
from lofistream.engine.passes import Statistic
from lofistream.errors import InputError

MOST_DROPPED = 10**6
_Pieces: TypeAlias = list[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class Collect(Statistic[np.ndarray]):
    """The whole array `name`. It is the caller's to hold, and outside the memory budget."""

    name: str

    def add(self, accumulator: _Pieces | None, tile: Tile) -> _Pieces:
        accumulator = accumulator or []
        accumulator.append((tile.start, to_host(tile[self.name])))
        return accumulator

    def finish(self, total: _Pieces, rows: int) -> np.ndarray:
        return np.concatenate([piece for _, piece in sorted(total, key=lambda item: item[0])])

    def cost(self, fields: Fields) -> Cost:
        return Cost()


@dataclass(frozen=True)
class BadRows(Statistic[np.ndarray]):
    """The ascending numbers of the rows that hold NaN or infinity in the array `name`."""

    name: str

    def add(self, accumulator: np.ndarray | None, tile: Tile) -> np.ndarray:
        found = tile.start + bad_rows(tile[self.name])
        return found if accumulator is None else self.merge(accumulator, found)

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if len(first) + len(second) > MOST_DROPPED:
            raise InputError(
                f"More than {MOST_DROPPED:,} rows of {self.name} hold NaN or infinity, "
                "which is the most that can be dropped. Clean the data first."
            )
        return np.concatenate([first, second]) if len(second) else first

    def finish(self, total: np.ndarray, rows: int) -> np.ndarray:
        return np.sort(total)

    def cost(self, fields: Fields) -> Cost:
        field = fields[self.name]
        return Cost(traffic=field.nbytes, scratch=2 * field.width, partial=8 * MOST_DROPPED)


@dataclass(frozen=True)
class Distinct(Statistic[list[Label]]):
    """The sorted distinct values of "y", cut off at the first `most`."""

    most: int

    def add(self, accumulator: list[Label] | None, tile: Tile) -> list[Label]:
        if accumulator and len(accumulator) == self.most:
            return accumulator
        return self.merge(
            accumulator or [], python_values(np.unique(to_host(tile["y"]))[: self.most])
        )

    def merge(self, first: list[Label], second: list[Label]) -> list[Label]:
        return sorted({*first, *second})[: self.most]

    def finish(self, total: list[Label], rows: int) -> list[Label]:
        return total

    def cost(self, fields: Fields) -> Cost:
        return Cost(traffic=100 * fields["y"].width, scratch=3 * fields["y"].nbytes)
