"""The Random Hierarchy Model: strings that a random grammar derives from their class."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.counter import permuted, random_choices
from lofistream.arrays.device import Array, beside, namespace
from lofistream.arrays.tile import Field
from lofistream.data.generators.base import Draw, Generated, Recipe
from lofistream.data.source import ReadCost
from lofistream.naming import split_seed
from lofistream.settings import Count

MOST_VALUES = 2**24
_MOST_CODES = 2**62


@dataclass(frozen=True)
class Grammar:
    """rules[level][parent, synonym] is a tuple of symbols. Level 0's parents are the classes."""

    rules: tuple[np.ndarray, ...]


class GrammarRecipe(Recipe):
    generator: Literal["random-hierarchy"]
    class_count: Annotated[Count, Setting(ge=2, le=1000)] = 2
    """How many classes there are."""
    vocabulary: Annotated[Count, Setting(ge=2, le=1024)]
    """Symbols at each level."""
    synonyms: Annotated[Count, Setting(le=1024)]
    """Tuples that stand for each symbol."""
    branching: Annotated[Count, Setting(ge=2, le=16)] = 2
    """Symbols in a tuple."""
    depth: Annotated[Count, Setting(le=24)]
    """How many times each symbol is replaced by a tuple."""
    standardize: bool = False
    """Give (x − 1/v)/√(1 − 1/v) for a vocabulary of v, in place of one-hot x."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        tuples = self.vocabulary**self.branching
        parents = max(self.class_count, self.vocabulary if self.depth > 1 else 0)
        if self.synonyms * parents > tuples:
            raise ValueError(
                f"{parents} symbols with {self.synonyms} synonyms each need more than the "
                f"{tuples:,} tuples that exist. Lower synonyms, or raise vocabulary."
            )
        if self.width > MOST_VALUES or tuples > _MOST_CODES:
            raise ValueError(
                f"a row may have {MOST_VALUES:,} values, and a level 2^62 possible tuples. "
                "Lower depth, branching or vocabulary."
            )
        if self.count > self.capacity:
            raise ValueError(f"there are only {self.capacity:,} distinct rows. Ask for fewer.")
        return self

    @property
    def leaves(self) -> int:
        return self.branching**self.depth

    @property
    def width(self) -> int:
        return self.leaves * self.vocabulary

    @property
    def classes(self) -> tuple[Any, ...]:
        return tuple(range(self.class_count))

    @property
    def discrete(self) -> bool:
        return True

    @property
    def nodes(self) -> int:
        """How many synonyms are chosen for a row."""
        return (self.leaves - 1) // (self.branching - 1)

    @property
    def coded_nodes(self) -> int:
        """How many of the choices, from the root down, fit in a row's code beside its class."""
        bits = math.log2(_MOST_CODES / self.class_count) - 1
        return min(self.nodes, int(bits / math.log2(max(self.synonyms, 2))))

    @property
    def capacity(self) -> int:
        return self.class_count * self.synonyms**self.coded_nodes

    def source(self, draw: Draw) -> "Derivations":
        return Derivations(self, draw)


class Derivations(Generated):
    """Row numbers are permuted into codes, and distinct codes give distinct strings."""

    recipe: GrammarRecipe

    def __init__(self, recipe: GrammarRecipe, draw: Draw) -> None:
        x = Field(
            (recipe.leaves, recipe.vocabulary), np.dtype("f4" if recipe.standardize else "u1")
        )
        super().__init__(recipe, draw, {"x": x, "y": Field((), np.dtype(np.int16))})
        rng, rules = np.random.default_rng(draw.teacher_seed), []
        places = recipe.vocabulary ** np.arange(recipe.branching, dtype=np.int64)
        for parents in (recipe.class_count, *[recipe.vocabulary] * (recipe.depth - 1)):
            tuples = recipe.vocabulary**recipe.branching
            codes = rng.choice(tuples, (parents, recipe.synonyms), replace=False)
            rules.append((codes[..., None] // places % recipe.vocabulary).astype(np.int16))
        self._grammar = Grammar(tuple(rules))

    def truth(self) -> Grammar:
        return self._grammar

    def compute(self, numbers: Array) -> dict[str, Array]:
        xp, recipe, seed = namespace(numbers), self.recipe, self.draw.row_seed
        codes, y = xp.divmod(
            permuted(seed, numbers, recipe.capacity).astype(np.int64), recipe.class_count
        )
        y = y.astype(np.int16)
        if "x" not in self.fields:
            return {"y": y}
        choices = random_choices(split_seed(seed, "nodes"), numbers, recipe.nodes, recipe.synonyms)
        for node in range(recipe.coded_nodes):
            codes, choices[:, node] = xp.divmod(codes, recipe.synonyms)
        symbols, used = y[:, None], 0
        for rules in beside(numbers, self._grammar.rules):
            chosen = choices[:, used : used + symbols.shape[1]]
            places = symbols.astype(np.int64) * recipe.synonyms + chosen
            symbols = rules.reshape(-1, recipe.branching).take(places, axis=0).reshape(len(y), -1)
            used += chosen.shape[1]
        one_hot, share = np.eye(recipe.vocabulary), 1 / recipe.vocabulary
        if recipe.standardize:
            one_hot = (one_hot - share) / math.sqrt(1 - share)
        return {
            "x": beside(y, one_hot.astype(self.fields["x"].dtype)).take(symbols, axis=0),
            "y": y,
        }

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields["x"].nbytes + 48 * self.recipe.leaves if "x" in self.fields else 0
        return ReadCost(
            (1e-7 + size / 3e9) / (50 if self.device == "cuda" else 1), rows * (size + 100)
        )
