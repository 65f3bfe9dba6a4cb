"""Generators whose rows are x ~ N(0, I), and whose label is a link of one hidden score."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator
from pydantic import Field as Setting

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.hermite import Hermite, Packed
from lofistream.arrays.tile import Field, even_ranges
from lofistream.data.generators.base import Draw, Generated, Recipe
from lofistream.data.source import ReadCost
from lofistream.naming import split_seed
from lofistream.settings import Count, name_or_function
from lofistream.user_code import UserFunction, named_function

_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "identity": np.positive,
    "sign": lambda s: 2.0 * (s > 0) - 1,
    "relu": lambda s: s.clip(0),
    "abs": np.abs,
}
SLAB_ROWS = 1024


@dataclass(frozen=True)
class Level:
    """h = H(input) @ directions, for the Hermite features H of `degree`; at degree 1, H(x) = x."""

    inputs: int
    degree: int
    directions: Array  # [feature, direction], orthonormal

    @cached_property
    def _packed(self) -> Packed:
        return Hermite(self.inputs, self.degree).pack(self.directions)

    def __call__(self, x: Array) -> Array:
        x = x.astype(self.directions.dtype, copy=False)
        if self.degree == 1:
            return x @ self.directions
        hermite, slabs = Hermite(self.inputs, self.degree), even_ranges(len(x), SLAB_ROWS)
        parts = [hermite.times(hermite.factors(x[a:b]), self._packed).T for a, b in slabs]
        return namespace(x).concatenate(parts)


@dataclass(frozen=True)
class Truth:
    """The hidden features that the label depends on, each level a function of the one before."""

    levels: tuple[Level, ...]

    def hidden(self, x: Array) -> list[Array]:
        """Each level's features [row, direction] for the rows x."""
        features = [x]
        for level in self.levels:
            features.append(level(features[-1]))
        return features[1:]


class GaussianRecipe(Recipe):
    dimension: Count = Setting(le=2**20)
    link: Annotated[str, BeforeValidator(lambda name: name_or_function(name, _LINKS))] = "tanh"
    link_folder: str | None = None  # of the user's own link; a recipe file's own folder by default
    noise: float = Setting(0.0, ge=0)

    @property
    def width(self) -> int:
        return self.dimension

    @property
    def classes(self) -> tuple[Any, ...]:
        return (-1.0, 1.0) if self.link == "sign" and not self.noise else ()


class GaussianRows(Generated):
    recipe: GaussianRecipe

    def __init__(self, recipe: GaussianRecipe, draw: Draw) -> None:
        single = np.dtype(np.float32)
        fields = {"x": Field((recipe.dimension,), single), "y": Field((), single)}
        super().__init__(recipe, draw, fields)
        self._link = named_function(recipe.link, recipe.link_folder or draw.folder)

    @abstractmethod
    def signal(self, x: np.ndarray) -> np.ndarray:
        """The labels before noise."""

    @abstractmethod
    def signal_cost(self, rows: int) -> ReadCost: ...

    def link(self, scores: np.ndarray) -> np.ndarray:
        return (_LINKS[self._link] if isinstance(self._link, str) else self._link)(scores)

    def normal(self, seed: int, numbers: np.ndarray) -> np.ndarray:
        x = np.empty((len(numbers), self.recipe.dimension), np.float32)
        for low, high in even_ranges(len(x), max(1, 2**16 // x.shape[1])):  # in cache
            x[low:high] = normal_rows(seed, numbers[low:high], x.shape[1])
        return x

    def compute(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        seed = self.draw.row_seed
        if "y" not in self.fields:
            return {"x": self.normal(seed, numbers)}
        # For labels alone, x is made a slab at a time, since reads of them are long.
        most = len(numbers) if "x" in self.fields else 4 * SLAB_ROWS
        y = np.empty(len(numbers), np.float32)
        for low, high in even_ranges(len(numbers), most):
            y[low:high] = self.signal(x := self.normal(seed, numbers[low:high]))
        if self.recipe.noise:
            y += self.recipe.noise * normal_rows(split_seed(seed, "noise"), numbers, 1)[:, 0]
        return {"x": x, "y": y}

    def read_cost(self, rows: int) -> ReadCost:
        held = rows if "x" in self.fields else min(rows, 4 * SLAB_ROWS)
        signal = self.signal_cost(held) if "y" in self.fields else ReadCost(0, 0)
        memory = 4 * self.recipe.dimension * held + 64 * rows + 2**22
        return ReadCost(3e-9 * self.recipe.dimension + signal.seconds, memory + signal.memory)

    def origin(self) -> dict[str, Any]:
        origin = super().origin()
        if isinstance(self._link, UserFunction):
            origin["link_source"] = self._link.source
        return origin
