"""Reading pipeline and recipe files, and applying `--set` to them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lofistream.data.planted import PlantedRecipe
from lofistream.data.stores import absolute, is_url, require_path
from lofistream.errors import InputError, suggest
from lofistream.pipeline.settings import Pipeline

MOST_BYTES = 10**6
_LOCATIONS = ("train", "test")
_TEXT_KEYS = ("data.train", "data.test", "data.x", "data.y")


def read_toml(path: Path) -> dict[str, Any]:
    require_path(path)
    if path.is_dir() or path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is not a TOML file of at most 1 MB. Give the pipeline file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, true and false are "
            "lower case, and paths use / rather than \\."
        ) from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else plain text. An empty one means "unset"."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set needs key=value, such as layers.0.rank=10, not {text!r}.")
    if key in _TEXT_KEYS and value[:1] not in "{\"'":
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        if value[:1] + value[-1:] == "[]":  # the shell has eaten the quotes
            return key, [item.strip() for item in value[1:-1].split(",")]
        return key, value or None


def load_pipeline(
    pipeline: str | Path | Pipeline, overrides: Mapping[str, Any]
) -> tuple[Pipeline, Path]:
    """The pipeline with absolute locations and its recipes read, and the folder of its own code."""
    if isinstance(pipeline, Pipeline):
        values, folder, origin = pipeline.model_dump(exclude_unset=True), Path(), "Pipeline"
    else:
        values, folder, origin = read_toml(Path(pipeline)), Path(pipeline).parent, str(pipeline)
    if isinstance(data := values.get("data"), dict):
        data.update({k: _locate(data[k], folder) for k in _LOCATIONS if k in data})
    for key, value in overrides.items():
        if key in _TEXT_KEYS[:2] and isinstance(value, str | Path):
            # A path typed in a shell starts from the current folder, if it is there.
            beside = not is_url(value) and not Path(value).exists() and (folder / value).exists()
            value = _locate(value, folder if beside else Path())
        _assign(values, key, value)
    return Pipeline.parse(values, origin + " with --set" * bool(overrides)), folder


def _locate(location: Any, folder: Path) -> Any:
    if not isinstance(location, str | Path):
        return location
    path = absolute(location, folder)
    if path.lower().endswith(".toml") and not is_url(path):
        return PlantedRecipe.parse(read_toml(Path(path)), path).model_dump()
    return path


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    parts = key.split(".")
    layers = values.get("layers")
    if (
        parts[0] not in Pipeline.model_fields
        and isinstance(layers, list)
        and parts[0] in _names(layers)
    ):
        parts.insert(0, "layers")
    node: Any = values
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
        if depth < len(parts) - 1:
            empty: Any = [] if (depth, part) == (0, "layers") else {}
            node = node.setdefault(place, empty) if isinstance(node, dict) else node[place]
        elif value is not None:
            node[place] = value
        elif isinstance(node, list) or place in node:
            del node[place]
        else:
            node[place] = None  # so that a misspelt key is still refused


def _names(layers: list[Any]) -> dict[str, int]:
    named = ((layer.get("name"), i) for i, layer in enumerate(layers) if isinstance(layer, dict))
    return {name: index for name, index in named if isinstance(name, str)}
