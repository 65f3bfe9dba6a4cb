"""The Table abstraction: named columns, read a section of about 2 MB at a time."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.data.source import ReadCost

MOST_COLUMNS = 100_000
SECTION_VALUES = 2**19
DATES = "dates or times"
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
    counts: list[int | None]  # the rows of each section, where that is known without reading it
    notes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()  # the columns that name the rows, and so are no features

    @abstractmethod
    def kind(self, column: int) -> str:
        """One of NUMERIC, "text", "digits" (text, such as 007), or what else it holds, in words."""

    @abstractmethod
    def cells(self, section: int, numbers: list[int], texts: list[int]) -> Cells: ...

    def identifiers(self, section: int, column: int) -> np.ndarray:
        """A column as it is written, so that NA is not missing and 007 is not 7."""
        return self.cells(section, [], [column]).texts[0].strings()

    def part(self, sections: range) -> "Table":
        """What one lane needs to read these, with nothing open that another lane uses."""
        return self

    @abstractmethod
    def place(self, section: int, row: int) -> str:
        """Where the user would look for a row."""

    @abstractmethod
    def section_cost(self) -> ReadCost:
        """Of reading every column of one section."""

    @abstractmethod
    def fingerprint(self) -> Any: ...

    @abstractmethod
    def locations(self) -> list[str]: ...


def section_rows(columns: int) -> int:
    """For tables that can be cut at any row."""
    return max(SECTION_VALUES // max(columns, 8), 256)


def _spelt(value: Any) -> str:
    """As a text file would have it, so that a model reads both alike."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", " ".join(text.split()))
