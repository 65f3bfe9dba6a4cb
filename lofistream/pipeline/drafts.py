"""Reading pipeline and recipe files, and applying `--set` to them."""

import copy
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lofistream.data.files.formats import kind_by_name
from lofistream.data.generators.base import ROW_KEYS, Recipe
from lofistream.data.generators.hierarchy import HierarchyRecipe
from lofistream.data.generators.recipes import parse_recipe
from lofistream.data.places import absolute, is_url
from lofistream.data.reading import Files, Reading
from lofistream.data.stores import origin_of
from lofistream.data.toml_file import read_toml
from lofistream.engine.inputs import open_path
from lofistream.errors import InputError, suggest
from lofistream.pipeline.formulas import derive, read_variables
from lofistream.pipeline.settings import DataSettings, Pipeline

_LOCATIONS = ("train", "test")
_TEXT_KEYS = ("data.train", "data.test", "data.x", "data.y", "source")


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else plain text. An empty one means "unset"."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set needs key=value, such as layers.0.rank=10, not {text!r}.")
    if key in _TEXT_KEYS and value[:1] not in "{[\"'":
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        if value[:1] + value[-1:] == "[]":  # the shell has eaten the quotes
            return key, [item.strip() for item in value[1:-1].split(",")]
        return key, value or None


def read_pipeline(pipeline: str | Path | Pipeline) -> "Draft":
    if isinstance(pipeline, Pipeline):
        return Draft(pipeline.model_dump(exclude_unset=True), Path(), "Pipeline")
    if kind_by_name(str(pipeline)) not in (None, "zarr") and not str(pipeline).endswith(".txt"):
        raise InputError(
            f"{pipeline} is data, not a pipeline. Give a TOML file whose data.train names it; "
            "see docs/pipelines.md."
        )
    return Draft(read_toml(Path(pipeline)), Path(pipeline).parent, str(pipeline))


def load_recipe(
    recipe: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Recipe, Path]:
    """A recipe from its file or its keys, and the folder of its own code."""
    if isinstance(recipe, Mapping):
        values, folder, origin = dict(recipe), Path(), "recipe"
    else:
        values, folder, origin = read_toml(Path(recipe)), Path(recipe).parent, str(recipe)
    if "source" in values:
        raise InputError(f"{origin} is a recipe for files. Use `lofistream ingest` for it.")
    for key, value in overrides.items():
        _assign(values, key, value)
    return _derived_recipe(values, origin), folder


def load_files(source: str | Path, overrides: Mapping[str, Any]) -> Files:
    """How to read a path, or the files that the recipe there is about."""
    located = _locate(source, Path())
    values = located if isinstance(located, dict) else {"source": located}
    if "generator" in values:
        raise InputError(f"{source} is a generator's recipe. Use `lofistream generate` for it.")
    for key, value in overrides.items():
        _assign(values, key, value)
    return Files.parse(values, "")


@dataclass(frozen=True)
class Draft:
    """A pipeline as it was written."""

    values: dict[str, Any]
    folder: Path  # where its paths start, and its own code is
    origin: str

    def settings(self, typed: Mapping[str, Any], swept: Mapping[str, Any] = {}) -> Pipeline:
        """With the overrides `typed` in a shell and `swept` in the file, absolute locations, and
        its recipes and formulas worked out."""
        values = copy.deepcopy({key: value for key, value in self.values.items() if key != "sweep"})
        if isinstance(data := values.get("data"), dict):
            data.update({k: _locate(data[k], self.folder) for k in _LOCATIONS if k in data})
        assigned: dict[tuple[Any, ...], str] = {}
        for overrides in (typed, swept):
            for key, value in overrides.items():
                if key in _TEXT_KEYS[:2] and isinstance(value, str | Path):
                    # A path typed in a shell starts from the current folder, if it is there.
                    elsewhere = not Path(value).exists() and (self.folder / value).exists()
                    value = _locate(
                        value, self.folder if overrides is swept or elsewhere else Path()
                    )
                path = _assign(values, key, copy.deepcopy(value))
                undone = [k for p, k in assigned.items() if p[: len(path)] == path]
                if undone and overrides is swept:
                    raise InputError(
                        f"The sweep's {key} would undo {undone[0]}. Remove one of them."
                    )
                assigned[path] = key
        values.pop("report", None)  # it has no part in the fit
        origin = self.origin + " with --set" * bool(typed)
        given = read_variables(values.pop("variables", {}), self.values.get("variables", {}))
        if isinstance(data := values.get("data"), dict):
            for role in (role for role in _LOCATIONS if isinstance(data.get(role), dict)):
                data[role] = _recipe(data[role], f"{origin}: data.{role}", given)
        return Pipeline.parse(derive(values, lambda: given | _sizes(values, origin)), origin)


def _locate(location: Any, folder: Path) -> Any:
    if isinstance(location, dict) and isinstance(location.get("source"), str):
        # A file of labels that is not here may be in the source's own folder.
        here = [k for k in ("labels", "partition") if (folder / str(location.get(k))).exists()]
        return location | {key: absolute(location[key], folder) for key in ("source", *here)}
    if not isinstance(location, str | Path) or not str(location):
        return location or None
    path = absolute(location, folder)
    if path.lower().endswith(".toml") and not is_url(path):
        _recipe(values := read_toml(Path(path)), path)  # so that an error names this file
        if "source" in values:
            return _locate(values, Path(path).parent)
        own_link = any(":" in str(values.get(key)) for key in ("link", "sampler", "denoiser"))
        return {"link_folder": str(Path(path).parent), **values} if own_link else values
    return path


def _recipe(values: dict[str, Any], origin: str, given: Mapping[str, float] = {}) -> Recipe | Files:
    if "source" in values:
        return Files.parse(values, origin)
    return _derived_recipe(values, origin, given)


def _derived_recipe(values: dict[str, Any], origin: str, given: Mapping[str, float] = {}) -> Recipe:
    dimension = values.get("dimension")
    sizes = {"d": dimension} if isinstance(dimension, int) else {}
    return parse_recipe(derive(values, lambda: {**given, **sizes}), origin)


def _sizes(values: dict[str, Any], origin: str) -> dict[str, int]:
    """What formulas may use: d, n and, for a hierarchy, its hidden widths d1, d2, ..."""
    data = values.get("data")
    keys = ("train", "bad_rows", *Reading.model_fields)
    located = {key: data[key] for key in keys if key in data} if isinstance(data, dict) else {}
    settings = DataSettings.parse(located, f"{origin}: data")
    recipe = train = settings.train
    if isinstance(train, Recipe):
        sizes = {"d": train.width, "n": train.count}
    else:
        source = open_path(files := settings.files(train))
        sizes = {"d": source.fields["x"].width, "n": source.rows}
        if made := origin_of(files.source):
            recipe = parse_recipe({**made["recipe"], "rows": 1}, files.source)
    if isinstance(recipe, HierarchyRecipe):
        sizes |= {f"d{level}": width for level, (_, width) in enumerate(recipe.shapes(), 1)}
    return sizes


def _assign(values: dict[str, Any], key: str, value: Any) -> tuple[Any, ...]:
    """Returns where the value went, spelt the same way for every key that leads there."""
    parts = key.split(".")
    layers = values.get("layers")
    if (
        parts[0] not in Pipeline.model_fields
        and isinstance(layers, list)
        and parts[0] in _names(layers)
    ):
        parts.insert(0, "layers")
    node: Any = values
    path = []
    for depth, part in enumerate(parts):
        inside = ".".join(parts[:depth])
        place: Any = part
        if isinstance(node, list):
            places = {str(index): index for index in range(len(node))} | _names(node)
            if part not in places:
                raise InputError(
                    f"--set {key}: {inside} has {len(node)} entries, counted from 0, and no "
                    f"{part!r}. {suggest(part, places)}"
                )
            place = places[part]
        elif not isinstance(node, dict):
            raise InputError(f"--set {key}: {inside} is a single value, with nothing inside it.")
        sizes_recipe = place in ROW_KEYS and "generator" in node
        path.append("rows" if sizes_recipe else place)
        if depth < len(parts) - 1:
            empty: Any = [] if (depth, part) == (0, "layers") else {}
            node = node.setdefault(place, empty) if isinstance(node, dict) else node[place]
        elif value is not None:
            node[place] = value
            if sizes_recipe:  # one way to give n replaces the others
                for other in set(ROW_KEYS) - {place}:
                    node.pop(other, None)
        elif isinstance(node, list) or place in node:
            del node[place]
        else:
            node[place] = None  # so that a misspelt key is still refused
    return tuple(path)


def _names(layers: list[Any]) -> dict[str, int]:
    named = ((layer.get("name"), i) for i, layer in enumerate(layers) if isinstance(layer, dict))
    return {name: index for name, index in named if isinstance(name, str)}
