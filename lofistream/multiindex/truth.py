"""What is known of how some rows were made: by a generator, now or into a store."""

import numpy as np

from lofistream.data.generators.base import TRUTH, Generated, Recipe
from lofistream.data.generators.gaussian import GaussianRecipe, Level, Truth
from lofistream.data.generators.link import Link
from lofistream.data.generators.multi_index import MultiIndexRecipe, MultiIndexRows
from lofistream.data.generators.recipes import parse_recipe
from lofistream.data.source import Source
from lofistream.data.stores import origin_of
from lofistream.data.trees import load_tree
from lofistream.multiindex.estimator import hidden_basis


def known_link(source: Source, location: str | None) -> Link | None:
    """A store names its link too, but no code is run on a store's word."""
    if isinstance(source, MultiIndexRows):
        return source.link
    if not isinstance(recipe := _stored_recipe(location), MultiIndexRecipe):
        return None
    code = (recipe.sampler, recipe.log_likelihood, recipe.denoiser, ":" in (recipe.link or ""))
    return None if any(code) else recipe.build()


def known_basis(source: Source, location: str | None) -> np.ndarray | None:
    if isinstance(source, Generated):
        return hidden_basis(source.truth())
    if not isinstance(_stored_recipe(location), GaussianRecipe):
        return None
    types = {"Truth": Truth, "Level": Level}
    return hidden_basis(load_tree(f"{location}/{TRUTH}", types, lambda node: node["number"]))


def _stored_recipe(location: str | None) -> Recipe | None:
    if not (location and (made := origin_of(location))):
        return None
    return parse_recipe({**made["recipe"], "rows": 1}, location)
