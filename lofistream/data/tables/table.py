"""The Table abstraction: named columns, read a block of rows at a time."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.data.source import ReadCost

MOST_COLUMNS = 100_000
NUMERIC = ("number", "single", "integer", "boolean")  # a single fits in float32


@dataclass(frozen=True)
class Text:
    """A column as indexes into its distinct `values`; -1 where it is missing."""

    codes: np.ndarray
    values: list[str]

    @classmethod
    def of(cls, codes: np.ndarray, values: Sequence[Any], missing: frozenset[str]) -> "Text":
        """Values lose extra spaces, and those that spell one of `missing` are taken out."""
        places: dict[str, int] = {}
        recoded = [
            -1 if text.casefold() in missing else places.setdefault(text, len(places))
            for text in map(_spelt, values)
        ]
        return cls(np.array([*recoded, -1])[codes], list(places))

    def __getitem__(self, rows: Any) -> "Text":
        return Text(self.codes[rows], self.values)

    def strings(self) -> np.ndarray:
        return np.array([*self.values, ""], np.dtypes.StringDType())[self.codes]


@dataclass(frozen=True)
class Cells:
    numbers: np.ndarray  # [column, row], with NaN where one is missing
    texts: list[Text]


class Table(ABC):
    where: str
    names: list[str]  # "" for a column without one
    counts: list[int | None]  # the rows of each block, where that is known without reading it
    notes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()  # the columns that name the rows, and so are no features

    @abstractmethod
    def kind(self, column: int) -> str:
        """One of NUMERIC, "text", "digits" (text, such as 007), or what else it holds, in words."""

    @abstractmethod
    def cells(self, block: int, numbers: list[int], texts: list[int], *, check: bool) -> Cells:
        """With `check`, the other columns' cells must be in order too."""

    def as_written(self, block: int, column: int, parsed: Text) -> Text:
        """A column of identifiers, in which NA is not missing and 007 is not 7."""
        return parsed

    def for_lane(self) -> "Table":
        """The same table, keeping what it has open apart from other lanes'."""
        return self

    @abstractmethod
    def place(self, block: int, row: int) -> str:
        """Where the user would look for a row."""

    @abstractmethod
    def block_cost(self) -> ReadCost:
        """Of reading every column of one block."""

    @abstractmethod
    def fingerprint(self) -> Any: ...

    @abstractmethod
    def locations(self) -> list[str]: ...


def _spelt(value: Any) -> str:
    """As a text file would have it, so that a model reads both alike."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", " ".join(text.split()))
