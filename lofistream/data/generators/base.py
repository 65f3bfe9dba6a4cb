"""What all generators share: a recipe, and the source that computes its rows."""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.device import Array, Device, library
from lofistream.arrays.tile import Fields
from lofistream.data.source import Reader, Source
from lofistream.naming import digest
from lofistream.settings import Count, Settings

TRUTH = "truth"  # the name of its record in a generated store

MOST_ROWS = 2**42
ROW_KEYS = ("rows", "rows_ratio", "rows_exponent")  # the ways to give n


class Recipe(Settings):
    generator: str
    """Which model makes the rows."""
    rows: Count | None = Setting(None, le=MOST_ROWS)
    """n, the number of rows."""
    rows_exponent: float | None = Setting(None, gt=0, le=42)
    """Or α, for n = round(d^α)."""
    rows_ratio: float | None = Setting(None, gt=0)
    """Or n/d. Setting one of these three with `--set` removes the others."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if sum(getattr(self, key) is not None for key in ROW_KEYS) != 1:
            raise ValueError(
                "needs either rows (n) or a rule for it, rows_ratio (n/d) or rows_exponent "
                "(α in n = d^α), but not both."
            )
        if (self.rows_ratio or 0) * self.width > MOST_ROWS:
            raise ValueError(f"rows_ratio gives more than {MOST_ROWS:,} rows. Lower it.")
        if (self.rows_exponent or 0) * math.log(self.width) > math.log(MOST_ROWS):
            raise ValueError(f"rows_exponent gives more than {MOST_ROWS:,} rows. Lower it.")
        return self

    @property
    def count(self) -> int:
        if self.rows_ratio:
            return max(round(self.rows_ratio * self.width), 1)
        return self.rows or round(self.width ** (self.rows_exponent or 0))

    @property
    def capacity(self) -> int:
        """How many distinct rows there are, for training and test together."""
        return 2 * MOST_ROWS

    @property
    def discrete(self) -> bool:
        """Whether two seeds can draw the same row."""
        return False

    @property
    @abstractmethod
    def width(self) -> int:
        """d, the number of values in a row."""

    @property
    @abstractmethod
    def classes(self) -> tuple[Any, ...]:
        """The label values; none for regression."""

    @abstractmethod
    def source(self, draw: "Draw") -> "Generated": ...

    def teacher_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={*ROW_KEYS, "link_folder"})


@dataclass(frozen=True)
class Draw:
    """Which of a recipe's rows."""

    teacher_seed: int
    row_seed: int
    rows: int
    role: Literal["train", "test"] = "train"
    folder: str = "."  # where the user's own link is looked for


class Generated(Source):
    """Each row is a pure function of the seeds and its number. The learner sees only x and y."""

    costly_labels = False  # whether y is worth storing, rather than computing in every pass

    def __init__(self, recipe: Recipe, draw: Draw, fields: Fields) -> None:
        self.recipe, self.draw, self.rows, self.fields = recipe, draw, draw.rows, fields

    @abstractmethod
    def truth(self) -> Any:
        """What the labels were made from."""

    @abstractmethod
    def compute(self, numbers: Array) -> dict[str, Array]:
        """The rows `numbers`, on their device. Arrays that are not in `fields` may be left out."""

    def reader(self) -> Reader:
        def read(start: int, stop: int) -> dict[str, Array]:
            numbers = library(self.device).arange(start, stop)
            # Test rows count down from the end, so the two sets never meet.
            if self.draw.role == "test":
                numbers = self.recipe.capacity - 1 - numbers
            arrays = self.compute(numbers)
            return {name: arrays[name] for name in self.fields}

        return read

    def only(self, name: str) -> Source:
        other = copy.copy(self)
        other.fields = {name: self.fields[name]}
        return other

    def near(self, device: Device) -> Source:
        other = copy.copy(self)
        other.device = device
        return other

    def origin(self) -> dict[str, Any]:
        """What a store keeps, so that it can be told from another made by the same recipe."""
        draw = self.draw
        return {
            "recipe": self.recipe.teacher_settings(),
            "teacher_seed": draw.teacher_seed,
            "row_seed": draw.row_seed,
            "role": draw.role,
            "rows": draw.rows,
            "capacity": self.recipe.capacity,
            "discrete": self.recipe.discrete,
        }

    def fingerprint(self) -> str:
        return digest(self.origin())
