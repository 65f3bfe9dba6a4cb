"""A pandas data frame as a table."""

import copy
import uuid
from typing import Any

import numpy as np
from pandas.api.types import infer_dtype, is_hashable

from lofistream.data.source import ReadCost
from lofistream.data.tables.table import DATES, Cells, Table, Text, section_rows
from lofistream.errors import InputError

_INFERRED = {
    "number": "floating mixed-integer-float decimal",
    "integer": "integer",
    "boolean": "boolean",
    "text": "string categorical mixed mixed-integer empty",
    DATES: "date datetime datetime64 time timedelta timedelta64 period",
}
_KINDS = {name: kind for kind, names in _INFERRED.items() for name in names.split()}


class Frame(Table):
    where = "The data frame"

    def __init__(self, frame: Any) -> None:
        self.names, self._name = [str(name).strip() for name in frame.columns], uuid.uuid4().hex
        self._kinds = [_kind(column) for _, column in frame.items()]
        self._rows = section_rows(len(self.names))
        starts = enumerate(range(0, len(frame), self._rows))
        self._sections = {at: frame.iloc[start : start + self._rows] for at, start in starts}
        self.counts = [len(section) for section in self._sections.values()]

    def kind(self, column: int) -> str:
        return self._kinds[column]

    def cells(self, section: int, numbers: list[int], texts: list[int]) -> Cells:
        rows = self._sections[section]
        values = np.empty((len(numbers), len(rows)))
        for out, column in zip(values, numbers, strict=True):
            try:
                if self._kinds[column] == DATES:  # pandas would give their ticks since 1970
                    raise TypeError(f"it holds {DATES}")
                out[:] = rows.iloc[:, column].to_numpy(np.float64, na_value=np.nan)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{self.where}'s column {self.names[column]!r} must hold numbers ({error})."
                ) from None
        coded = (rows.iloc[:, column].factorize() for column in texts)
        return Cells(values, [Text.of(c, v.tolist(), frozenset({""})) for c, v in coded])

    def part(self, sections: range) -> Table:
        part = copy.copy(self)
        part._sections = {section: self._sections[section] for section in sections}
        return part

    def place(self, section: int, row: int) -> str:
        return f"{self.where}, row {section * self._rows + row}"

    def section_cost(self) -> ReadCost:
        size = 8 * len(self.names) * (self.counts[0] or 0)
        return ReadCost(size / 1e9, 3 * size)

    def fingerprint(self) -> Any:
        return self._name

    def locations(self) -> list[str]:
        return []


def _kind(column: Any) -> str:
    if str(column.dtype).lower() in ("float16", "float32"):
        return "single"
    if (inferred := infer_dtype(column)).startswith("mixed") and not all(map(is_hashable, column)):
        return "lists or other collections"
    return _KINDS.get(inferred, f"values of the type {column.dtype}")
