"""Generators whose rows are x ~ N(0, I), and whose label is a link of hidden features."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator
from pydantic import Field as Setting

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.device import Array, beside, namespace, on_gpu, to_host
from lofistream.arrays.hermite import Hermite, Packed
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, even_ranges
from lofistream.data.generators.base import Draw, Generated, Recipe
from lofistream.data.generators.catalogue import ACTIVATIONS
from lofistream.data.source import ReadCost
from lofistream.naming import split_seed
from lofistream.settings import Count, name_or_function
from lofistream.user_code import UserFunction, named_function

SLAB_ROWS = 1024
_GPU_SLAB_BYTES = 2**27
_GPU_GAIN = 200  # over a core, at drawing and at products alike


def slab_rows(hermite: Hermite, directions: int, gpu: bool) -> int:
    """How many rows a level takes at once."""
    return max(_GPU_SLAB_BYTES // (4 * hermite.scratch_size(directions)) * gpu, SLAB_ROWS)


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
            return matmul(x, self.directions)
        hermite = Hermite(self.inputs, self.degree)
        slabs = even_ranges(len(x), slab_rows(hermite, self.directions.shape[1], on_gpu(x)))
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


def random_level(seed: int, dimension: int, rank: int) -> Level:
    """`rank` orthonormal directions, drawn uniformly."""
    gaussian = np.random.default_rng(seed).standard_normal((dimension, rank))
    return Level(dimension, 1, np.linalg.qr(gaussian)[0].astype(np.float32))


class GaussianRecipe(Recipe):
    dimension: Count = Setting(le=2**20)
    """d, the length of a row x ~ N(0, I)."""

    @property
    def width(self) -> int:
        return self.dimension


class ScoreRecipe(GaussianRecipe):
    """The label is a link of one score."""

    link: Annotated[str, BeforeValidator(lambda name: name_or_function(name, ACTIVATIONS))] = "tanh"
    """The function from the score to the label: `tanh`, `identity`, `relu`, `abs`, `sign` (two
    classes, if there is no noise) or your own `"module:function"`."""
    link_folder: str | None = None
    """Where your own link is looked for first. By default, the recipe file's folder."""
    noise: float = Setting(0.0, ge=0)
    """The standard deviation of Gaussian noise, which is added last."""

    @property
    def classes(self) -> tuple[Any, ...]:
        return (-1.0, 1.0) if self.link == "sign" and not self.noise else ()


class GaussianRows(Generated):
    recipe: GaussianRecipe

    def __init__(self, recipe: GaussianRecipe, draw: Draw) -> None:
        single = np.dtype(np.float32)
        fields = {"x": Field((recipe.dimension,), single), "y": Field((), single)}
        super().__init__(recipe, draw, fields)

    @abstractmethod
    def labels(self, x: Array, numbers: Array) -> Array:
        """y for the rows `numbers`, whose features are x."""

    @abstractmethod
    def signal_cost(self, rows: int) -> ReadCost:
        """Its seconds are those of one core, on either device."""

    def unit_noise(self, numbers: Array) -> Array:
        return normal_rows(split_seed(self.draw.row_seed, "noise"), numbers, 1)[:, 0]

    def compute(self, numbers: Array) -> dict[str, Array]:
        seed, width = self.draw.row_seed, self.recipe.dimension
        if "y" not in self.fields:
            return {"x": normal_rows(seed, numbers, width)}
        y = namespace(numbers).empty(len(numbers), np.float32)
        for low, high in even_ranges(len(numbers), self._held_rows(len(numbers))):
            x = normal_rows(seed, numbers[low:high], width)
            y[low:high] = self.labels(x, numbers[low:high])
        return {"x": x, "y": y}

    def read_cost(self, rows: int) -> ReadCost:
        held, width = self._held_rows(rows), self.recipe.dimension
        signal = self.signal_cost(held) if "y" in self.fields else ReadCost(0, 0)
        seconds = (3e-9 * width + signal.seconds) / (_GPU_GAIN if self.device == "cuda" else 1)
        # The last slab of x is alive while the next is drawn.
        memory = 4 * width * min(2 * held, rows) + 64 * rows + 2**22
        return ReadCost(seconds, memory + signal.memory)

    def _held_rows(self, rows: int) -> int:
        """For labels alone, x is made a slab at a time, since reads of them are long."""
        if "x" in self.fields:
            return rows
        on_card = _GPU_SLAB_BYTES // (4 * self.recipe.dimension)
        return min(rows, max(on_card, 1) if self.device == "cuda" else 4 * SLAB_ROWS)


class ScoreRows(GaussianRows):
    recipe: ScoreRecipe

    def __init__(self, recipe: ScoreRecipe, draw: Draw) -> None:
        super().__init__(recipe, draw)
        self._link = named_function(recipe.link, recipe.link_folder or draw.folder)

    @abstractmethod
    def signal(self, x: Array) -> Array:
        """The labels before noise."""

    def link(self, scores: Array) -> Array:
        if isinstance(self._link, str):
            return ACTIVATIONS[self._link](scores)
        return beside(scores, self._link(to_host(scores)))  # the user's code may need NumPy

    def labels(self, x: Array, numbers: Array) -> Array:
        y = self.signal(x).astype(np.float32)
        return y + self.recipe.noise * self.unit_noise(numbers) if self.recipe.noise else y

    def origin(self) -> dict[str, Any]:
        origin = super().origin()
        if isinstance(self._link, UserFunction):
            origin["link_source"] = self._link.source
        return origin
