"""What rows are made from, so that later data can be read in the same way."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lofistream.errors import some_of

_IDENTIFIER = re.compile(r"[a-z]I[dD]$|(?i:(^|[\W_])id$|^(index|idx|#|row[\W_]?(no|num(ber)?)?)$)")


@dataclass(frozen=True)
class Column:
    """One feature, or if it holds text, one for each of its `values`."""

    name: str
    values: tuple[str, ...] = ()
    mean: float | None = None  # stands in for a missing number

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.values] or [self.name]


@dataclass(frozen=True)
class Schema:
    """Kept in a data set's mark and in a model, so its fields are part of the stored format."""

    columns: tuple[Column, ...] = ()
    labels: tuple[str, ...] = ()  # the names of the label's columns
    text_label: bool = False
    imputes: bool = False
    missing_values: tuple[str, ...] | None = None  # where the user chose them
    task: str = "auto"
    dimension: str | None = None  # the name of the sample axis, where it was not the first
    resized: bool = False  # whether images are scaled to the training rows' size

    @property
    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    def as_json(self) -> dict[str, Any]:
        """What `asdict` gives, in a twentieth of the time for a wide table."""
        return {**vars(self), "columns": tuple(map(vars, self.columns))}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema":
        columns = tuple(Column(**_frozen(column)) for column in values.get("columns", ()))
        return cls(**{**_frozen(values), "columns": columns})


def name_key(name: str) -> str:
    """The same for names that differ only in letter case, spaces and underscores."""
    return "".join(unicodedata.normalize("NFKC", name).split()).replace("_", "").casefold()


def lookalikes(values: Iterable[object], subject: str) -> list[str]:
    """A note, if two text values seem to be one that was typed in two ways."""
    first: dict[str, str] = {}
    for value in (value for value in values if isinstance(value, str)):
        if (other := first.setdefault(name_key(value).rstrip("."), value)) != value:
            return [f"{subject} has both {other!r} and {value!r}, which count as different values."]
    return []


def names_rows(column: str) -> bool:
    return bool(_IDENTIFIER.search(column))


def row_numbers(schema: Schema) -> list[str]:
    """A warning of features that are named like identifiers. In sorted rows they tell the label."""
    names = [c.name for c in schema.columns if not c.values and names_rows(c.name)]
    text = (
        f"The column(s) {some_of(map(repr, names))} are used as features. If they only number the "
        "rows, they can give the label away: leave them out with --drop (data.drop in a pipeline)."
    )
    return [text] * bool(names)


def _frozen(values: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
