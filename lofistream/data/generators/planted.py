"""Gaussian rows whose label depends on a few hidden directions."""

from typing import Literal, Self

import numpy as np
from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.device import Array, beside
from lofistream.data.generators.base import Draw
from lofistream.data.generators.gaussian import ScoreRecipe, ScoreRows, Truth, random_level
from lofistream.data.source import ReadCost


class PlantedRecipe(ScoreRecipe):
    """y = link(Σ_j c_j (z_j² − 1)) + noise, with x ~ N(0, I) and z its hidden coordinates."""

    generator: Literal["planted"]
    strengths: list[float] = Setting(min_length=1)
    """The c_j in y = link(Σ c_j (z_j² − 1)): one for each hidden direction."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if len(self.strengths) > self.dimension:
            raise ValueError(f"{len(self.strengths)} strengths need a dimension at least as large.")
        return self

    def source(self, draw: Draw) -> "Planted":
        return Planted(self, draw)


class Planted(ScoreRows):
    def __init__(self, recipe: PlantedRecipe, draw: Draw) -> None:
        super().__init__(recipe, draw)
        self._strengths = np.array(recipe.strengths)
        self._level = random_level(draw.teacher_seed, recipe.dimension, len(recipe.strengths))

    def truth(self) -> Truth:
        return Truth((self._level,))

    def signal(self, x: Array) -> Array:
        level, strengths = beside(x, (self._level, self._strengths))
        return self.link((level(x) ** 2 - 1) @ strengths)

    def signal_cost(self, rows: int) -> ReadCost:
        return ReadCost(5e-11 * self._level.directions.size, 24 * rows * len(self._strengths))
