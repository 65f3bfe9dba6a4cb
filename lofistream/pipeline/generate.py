"""Writing a recipe's rows to a store, and reading the truth behind generated rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lofistream.data.generators.base import TRUTH, Draw, Generated, Recipe
from lofistream.data.generators.gaussian import GaussianRows
from lofistream.data.places import absolute
from lofistream.data.stores import origin_of
from lofistream.data.writing import claim_output
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import write_once
from lofistream.errors import InputError
from lofistream.pipeline.drafts import load_recipe
from lofistream.pipeline.folders.records import load_record, save_record
from lofistream.pipeline.settings import Pipeline


def generate(
    recipe: str | Path | Mapping[str, Any],
    store: str | Path,
    *,
    seed: int = 0,
    test_rows: int | None = None,
    set: Mapping[str, Any] | None = None,
    **where: Any,
) -> Generated:
    """Write the rows that a pipeline with this `seed` would compute, and their truth.

    `recipe` is a file or its keys, and `set` overrides them. With `test_rows`, the store gets that
    many test rows of the same teacher instead of the training rows.
    """
    execution = Execution(**where)
    source = _recipe_rows(recipe, set or {}, seed, test_rows)
    path = claim_output(store)
    with execution.runner() as runner:
        write_once(
            Features(source),
            Pass(writes=("x", "y")),
            runner,
            path,
            "data",
            "generating",
            compress=not isinstance(source, GaussianRows),  # Gaussian values do not shrink
            finish=lambda draft: save_record(draft.path / TRUTH, source.truth()),
            origin=source.origin(),
        )
    return source


def truth(data: str | Path | Mapping[str, Any], *, seed: int = 0) -> Any:
    """What the labels of a generated store, or of a recipe with this `seed`, were made from."""
    if isinstance(data, Mapping) or str(data).lower().endswith(".toml"):
        return _recipe_rows(data, {}, seed, None).truth()
    if not origin_of(location := absolute(data)):
        raise InputError(f"{data} was not written by `lofistream generate`, so it has no truth.")
    return load_record(f"{location}/{TRUTH}", allow_code=False)


def recipe_source(
    pipeline: Pipeline, recipe: Recipe, folder: Path, test_rows: int | None
) -> Generated:
    """The training rows, or else `test_rows` test rows."""
    seeds = pipeline.stream_seed("teacher"), pipeline.stream_seed("rows")
    if test_rows and test_rows > recipe.capacity:
        raise InputError(
            f"The recipe has too few distinct rows for {test_rows:,} test rows. Ask for fewer."
        )
    rows = test_rows or recipe.count
    return recipe.source(Draw(*seeds, rows, "test" if test_rows else "train", str(folder)))


def check_apart(train: Mapping[str, Any], test: Mapping[str, Any]) -> None:
    """Refuse generated training and test rows that overlap, or that follow different teachers."""
    fix = "Make the test rows with the training rows' recipe and seed, and --test-rows N."
    if train["teacher_seed"] != test["teacher_seed"]:
        raise InputError(f"The training and test rows come from different teachers. {fix}")
    same_seed = train["row_seed"] == test["row_seed"]
    if train["role"] == test["role"] if same_seed else train["discrete"]:
        raise InputError(f"The training and test sets share rows. {fix}")
    if train["rows"] + test["rows"] > train["capacity"]:
        raise InputError(
            f"{train['rows']:,} training and {test['rows']:,} test rows would overlap: the recipe "
            f"has only {train['capacity']:,} distinct ones. Ask for fewer."
        )


def _recipe_rows(
    recipe: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any],
    seed: int,
    test_rows: int | None,
) -> Generated:
    parsed, folder = load_recipe(recipe, overrides)
    values = {"seed": seed, "data": {"train": parsed, "test_rows": test_rows}}
    return recipe_source(Pipeline.parse(values, ""), parsed, folder, test_rows)
