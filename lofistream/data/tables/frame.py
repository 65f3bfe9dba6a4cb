"""A pandas data frame as a table."""

import uuid
from typing import Any

import numpy as np

from lofistream.data.source import ReadCost
from lofistream.data.tables.table import Cells, Table, Text
from lofistream.errors import InputError

_BLOCK_VALUES = 2**19
_KINDS = {"f": "number", "i": "integer", "u": "integer", "b": "boolean", "O": "text"}


class Frame(Table):
    where = "The data frame"

    def __init__(self, frame: Any) -> None:
        self._frame, self.names = frame, [str(name).strip() for name in frame.columns]
        self._rows = max(_BLOCK_VALUES // max(len(self.names), 8), 256)
        starts = range(0, len(frame), self._rows)
        self.counts = [min(self._rows, len(frame) - start) for start in starts]

    def kind(self, column: int) -> str:
        dtype = self._frame.dtypes.iloc[column]
        return _KINDS.get(dtype.kind, f"values of the type {dtype}")

    def cells(self, block: int, numbers: list[int], texts: list[int], *, check: bool) -> Cells:
        rows = self._frame.iloc[block * self._rows : (block + 1) * self._rows]
        values = np.empty((len(numbers), len(rows)))
        for out, column in zip(values, numbers, strict=True):
            try:
                out[:] = rows.iloc[:, column].to_numpy(np.float64, na_value=np.nan)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{self.where}'s column {self.names[column]!r} must hold numbers ({error})."
                ) from None
        coded = (rows.iloc[:, column].factorize() for column in texts)
        return Cells(values, [Text.of(c, v.tolist(), frozenset({""})) for c, v in coded])

    def place(self, block: int, row: int) -> str:
        return f"{self.where}, row {block * self._rows + row}"

    def block_cost(self) -> ReadCost:
        size = 8 * len(self.names) * (self.counts[0] or 0)
        return ReadCost(size / 1e9, 3 * size)

    def fingerprint(self) -> Any:
        return uuid.uuid4().hex

    def locations(self) -> list[str]:
        return []
