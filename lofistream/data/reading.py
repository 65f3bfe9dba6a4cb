"""How to read the user's files."""

import codecs
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field, StrictInt, field_validator

from lofistream.data.schema import Schema
from lofistream.errors import InputError
from lofistream.settings import Count, Natural, Settings

MISSING_VALUES = ["NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?"]
LABEL_NAMES = ("y", "label", "labels", "target", "class")
PARTS = ("train", "validation", "test")
PART_WORDS = {
    "train": "train(ing)?",
    "validation": "val(id(ation)?)?",
    "test": "test(ing)?|t10k",
}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_EVERYWHERE = ("x", "y", "task", "absent", "class_names")


def _listed(value: Any) -> Any:
    """A lone name is a list of one, and a column may be called 5."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


Names = Annotated[list[str], BeforeValidator(_listed)]


class Reading(Settings):
    x: str = "x"
    """The name of the array of rows."""
    y: str | list[str] = "y"
    """The name of the array of labels, or of a table's label column; a list for several numeric
    columns. By default, the one called y, label, labels, target or class. Its flag is `--label`."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """Auto goes by the labels. Give `"regression"` for amounts that are whole numbers."""
    class_names: Names = Field(default=[])
    """Names for the labels 0, 1, 2, …"""
    absent: Literal["error", "fill"] = "error"
    """Stores: `"fill"` reads absent chunks as the array's fill value."""
    sample_axis: StrictInt | str | None = None
    """Arrays: the name or number of the axis that counts rows. By default it is found."""
    drop: Names = Field(default=[])
    """Tables: columns to leave out. `*` matches any text."""
    text: Names = Field(default=[])
    """Tables: columns to treat as text, whatever they hold."""
    most_values: Annotated[Count, Field(le=10_000)] = 100
    """Tables: the most distinct values that a text column may have."""
    missing: Literal["error", "drop", "impute"] = "error"
    """Tables: what to do with a row that lacks a value. `"impute"` takes the column's mean."""
    missing_values: Names = Field(default=MISSING_VALUES)
    """Tables: what marks a missing value besides an empty cell, in any letter case."""
    unseen: Literal["error", "ignore"] = "error"
    """Tables: `"ignore"` encodes a text value that the training rows lack as all zeros, and counts
    it."""
    dtype: Literal["auto", "float32", "float64"] = "auto"
    """Tables: the type of the features. Auto is float64, or float32 if a Parquet file's numbers all
    are. float32 halves a store, and runs on it use float32 products."""
    delimiter: str | None = None
    """Text tables: one character, `"tab"` or `"space"`. By default it is found."""
    decimal: Literal["auto", ".", ","] = "auto"
    """Text tables: the decimal mark."""
    header_line: Natural | None = None
    """Text tables: the header's line, counted from 1. With 0 there is none, and the columns are
    called 1, 2, 3, … By default it is found."""
    encoding: str = "utf-8"
    """Text tables: such as `"cp1252"` or `"utf-16"`. It is never guessed."""
    resize: tuple[int, int] | None = None
    """Images: scale and centre-crop each to this height and width, as `"64x64"`."""
    channels: Literal[1, 3, 4] | None = None
    """Images: by default 1 if every image is grey, and otherwise 3. 4 keeps transparency."""

    @property
    def label_names(self) -> list[str]:
        """Those that the user gave."""
        return [] if self.y == "y" else _listed(self.y)

    @field_validator("y", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        if not (names := _listed(value)):
            raise ValueError("needs at least one name.")
        return names[0] if len(names) == 1 else names

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = value and _DELIMITERS.get(value.lower(), value)
        if value is not None and (len(value.encode()) != 1 or value in '"\r\n'):
            raise ValueError(f'needs one character, "tab" or "space", not {value!r}.')
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            "".encode(value)
            return codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"{value!r} is unknown. Try utf-8, cp1252 or utf-16.") from None

    @field_validator("resize", mode="before")
    @classmethod
    def _two_sides(cls, value: Any) -> Any:
        if value is None:
            return None
        text = "x".join(_listed(value)).lower()
        if not (sides := re.fullmatch(r"([1-9]\d{0,3})(?:\s*[x×,]\s*([1-9]\d{0,3}))?", text)):
            raise ValueError(f"needs height x width, each under 10000, as 64x64, not {value!r}.")
        return int(sides[1]), int(sides[2] or sides[1])


class Files(Reading):
    """A recipe for rows that lie in files: where they are, and how to read them."""

    source: str
    """The file or folder. A path starts from the recipe's own folder."""
    labels: str | None = None
    """A file of labels. It is also looked for anywhere inside `source`."""
    partition: str | None = None
    """For images: a table of each one's part, as 0, 1, 2 or train, validation, test. A `.txt` has
    no header."""
    part: Literal["auto", "train", "validation", "test"] = "auto"
    """The part to read. Auto takes the training part for `data.train`, and the test part for
    `data.test`."""
    has_test: bool = False
    """Whether a pipeline without a test set should take the test part."""
    downloads: dict[str, str] = Field(default={})
    """A table of the files' URLs, each with its MD5 checksum."""
    download: bool = False
    """Fetch those of them that `source` lacks."""

    @field_validator("source", "labels", "partition", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class Scanner(Protocol):
    """What the engine does for files that take long to open."""

    def summary(self, sections: Any) -> Any:
        """The sum of a table's section summaries, from a pass."""

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The value of `compute`, which a command that resumes need not compute again."""

    def waiting(self, step: str) -> None:
        """Called now and then during long work outside a pass."""


@dataclass(frozen=True)
class Request:
    """One opening of some files."""

    files: Files
    scanner: Scanner
    labelled: bool | None = True  # None: if the files have labels
    like: Schema | None = None  # of the training rows, if these are not
    shape: tuple[int, ...] = ()  # of a training row, likewise
    identifier: str | None = None  # a column to hand on as "id"; "" for an image's file name
    role: str = "train"

    @property
    def part(self) -> str:
        return self.role if self.files.part == "auto" else self.files.part

    @property
    def markers(self) -> tuple[str, ...] | None:
        """What the user chose to mark a missing value, for these rows or the training rows."""
        if self.files.missing_values != MISSING_VALUES:
            return tuple(self.files.missing_values)
        return self.like.missing_values if self.like else None

    def refuse_parts(self) -> None:
        """Otherwise the same rows would pass for both the training and the test part."""
        if self.files.part != "auto" or self.files.has_test:
            raise InputError(
                f"{self.files.source} has no {self.part} part of its own. Give what holds all the "
                f"parts, or remove {option('part') if self.files.part != 'auto' else 'has_test'}."
            )

    def refuse_other_options(self, kind: str, own: Collection[str]) -> None:
        """Test rows share the training rows' options, but may be in another format."""
        given = self.files.model_dump(exclude_defaults=True)
        for key in given if self.like is None else ():
            # Rows of any format can be dropped, by a scan for NaN.
            applies = key in (*own, *_EVERYWHERE) or (key, given[key]) == ("missing", "drop")
            if key in (*Reading.model_fields, "labels", "partition") and not applies:
                raise InputError(
                    f"{option(key)} does not apply to {self.files.source}, which is {kind}. "
                    "Remove it."
                )


def option(key: str, value: object = None) -> str:
    """A setting in both of its spellings, for a message."""
    flag = "--label" if key == "y" else f"--{key.replace('_', '-')}"
    shown = "" if value is None else f" {value}" if str(value).isalnum() else f" {value!r}"
    table = "data.train" if key in ("labels", "partition", "part", "download") else "data"
    return f"{flag}{shown} ({table}.{key} in a pipeline)"


def optional_library(module: str, extra: str, subject: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"Reading {subject} needs {module.partition('.')[0]}. "
            f'Run pip install "lofistream[{extra}]".'
        ) from None
