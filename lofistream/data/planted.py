"""A generator: Gaussian rows whose label depends on a few hidden directions."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.tile import Field, even_ranges
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.naming import digest, split_seed
from lofistream.settings import Count, Settings

# Test rows are numbered from here on, so they never meet the training rows.
TEST_START = 2**42
_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "identity": np.positive,
    "sign": lambda s: 2.0 * (s > 0) - 1,
}


class PlantedRecipe(Settings):
    """y = link(Σ_j c_j (z_j² − 1)) + noise, with x ~ N(0, I) and z its hidden coordinates."""

    generator: Literal["planted"]
    dimension: Count = Setting(le=2**20)
    rows: Count = Setting(le=TEST_START)
    strengths: list[float] = Setting(min_length=1)
    link: Literal["tanh", "identity", "sign"] = "tanh"
    noise: float = Setting(0.0, ge=0)

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if len(self.strengths) > self.dimension:
            raise ValueError(f"{len(self.strengths)} strengths need a dimension at least as large.")
        return self

    @property
    def task(self) -> Literal["classification", "regression"]:
        return "classification" if self.link == "sign" and not self.noise else "regression"


class Planted(Source):
    """Rows `first` to `first + rows`, each a pure function of the seeds and its number."""

    def __init__(
        self, recipe: PlantedRecipe, teacher_seed: int, row_seed: int, rows: int, first: int = 0
    ) -> None:
        self.recipe, self.rows, self._first = recipe, rows, first
        self._teacher_seed, self._row_seed = teacher_seed, row_seed
        single = np.dtype(np.float32)
        self.fields = {"x": Field((recipe.dimension,), single), "y": Field((), single)}
        shape = (recipe.dimension, len(recipe.strengths))
        gaussian = np.random.default_rng(teacher_seed).standard_normal(shape)
        self.directions = np.linalg.qr(gaussian)[0].astype(single)

    def reader(self) -> Reader:
        recipe = self.recipe
        link = _LINKS[recipe.link]

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            numbers = np.arange(self._first + start, self._first + stop)
            x = np.empty((len(numbers), recipe.dimension), np.float32)
            for low, high in even_ranges(len(x), max(1, 2**16 // recipe.dimension)):  # in cache
                x[low:high] = normal_rows(self._row_seed, numbers[low:high], recipe.dimension)
            y = link(((x @ self.directions) ** 2 - 1) @ np.array(recipe.strengths))
            if recipe.noise:
                y += (
                    recipe.noise
                    * normal_rows(split_seed(self._row_seed, "noise"), numbers, 1)[:, 0]
                )
            return {"x": x, "y": y.astype(np.float32)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        per_row = 4 * self.recipe.dimension + 24 * len(self.recipe.strengths) + 64
        return ReadCost(3e-9 * self.recipe.dimension, rows * per_row + 2**22)

    def fingerprint(self) -> str:
        seeds = (self._teacher_seed, self._row_seed)
        return digest(self.recipe.model_dump(), seeds, self.rows, self._first)
