"""Every generator, by the name that a recipe gives it."""

from collections.abc import Mapping
from typing import Any

from lofistream.data.generators.base import Recipe
from lofistream.data.generators.grammar import GrammarRecipe
from lofistream.data.generators.hierarchy import HierarchyRecipe
from lofistream.data.generators.multi_index import MultiIndexRecipe
from lofistream.data.generators.planted import PlantedRecipe
from lofistream.errors import InputError
from lofistream.settings import choose

RECIPES: dict[str, type[Recipe]] = {
    "planted": PlantedRecipe,
    "multi-index": MultiIndexRecipe,
    "hierarchy": HierarchyRecipe,
    "random-hierarchy": GrammarRecipe,
}


def recipe_type(values: Mapping[str, Any]) -> type[Recipe]:
    if "generator" not in values:
        raise ValueError(f"a recipe needs a generator: {', '.join(map(repr, RECIPES))}.")
    return RECIPES[choose(values["generator"], RECIPES)]


def parse_recipe(values: Mapping[str, Any], origin: str) -> Recipe:
    try:
        kind = recipe_type(values)
    except ValueError as error:
        raise InputError(f"{origin}: generator: {error}") from None
    return kind.parse(values, origin)
