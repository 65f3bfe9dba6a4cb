"""The page's tables, from result.json and run.json."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from lofistream.display import Display
from lofistream.errors import format_bytes
from lofistream.lofi.settings import LayerSettings
from lofistream.pipeline.figures.usage import Step, seconds_text
from lofistream.pipeline.settings import DataSettings, Pipeline

NONE = "–"
_SCORES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "rows": ("rows", "{:,}".format),
    "error": ("error", "{:.2%}".format),
    "mse": ("MSE / Var y", "{:.4g}".format),
    "log_loss": ("log loss", "{:.4g}".format),
    "seconds": ("time", seconds_text),
}


def scores_table(scores: Mapping[str, Mapping[str, Any]], title: str = "Scores") -> Display:
    """`scores` are by the name of their row, each as result.json's "test"."""
    columns = {k: v for k, v in _SCORES.items() if any(k in each for each in scores.values())}
    table = [["", *(name for name, _ in columns.values())]]
    for name, each in scores.items():
        cells = (NONE if each.get(k) is None else f(each[k]) for k, (_, f) in columns.items())
        table.append([name, *cells])
    return Display(title, table)


def usage_table(steps: list[Step]) -> Display:
    def cells(text: Callable[[float], str], *values: float) -> list[str]:
        return [text(value) if np.isfinite(value) else NONE for value in values]

    table = [["step", "route", "planned time", "time", "planned memory", "memory"]]
    for step in steps:
        times = cells(seconds_text, step.planned_seconds, step.seconds)
        table.append(
            [step.name, step.route, *times, *cells(format_bytes, step.planned_memory, step.memory)]
        )
    return Display("Each step", table, left=2)


def estimator_table(result: dict[str, Any]) -> Display:
    """Its single numbers, and the scores that theory predicts."""
    theory = dict(flattened(result.get("theory", {})))
    measured = dict(flattened({key: result.get(key, {}) for key in ("estimator", "train", "test")}))
    table = [["", "measured", "theory"]]
    for key in [*(k for k in measured if k.startswith("estimator.") and k not in theory), *theory]:
        pair = measured.get(key), theory.get(key)
        if not any(isinstance(value, list) for value in pair) and pair != (None, None):
            table.append([key.removeprefix("estimator.").replace("_", " "), *map(_number, pair)])
    return Display("Results", [row[: 2 + bool(theory)] for row in table])


def settings_tables(settings: dict[str, Any]) -> tuple[Display, Display]:
    """Those that differ from their defaults, and all of them. No user's code is imported."""
    defaults = dict(flattened(_defaults(Pipeline) | {"data": _defaults(DataSettings)}))
    layers = [_defaults(LayerSettings)] * len(settings["layers"])
    defaults |= flattened({"layers": layers})
    defaults |= {f"seeds.{stream}": settings["seed"] for stream in settings["seeds"]}
    every = dict(flattened(settings))
    chosen = {k: v for k, v in every.items() if v != defaults.get(k) or k == "seed"}
    return key_table("Chosen, or worked out from the data", chosen), key_table(
        "Every setting", every
    )


def key_table(title: str, values: Mapping[str, Any]) -> Display:
    rows = [[key, setting_text(value)] for key, value in values.items()]
    return Display(title, [["setting", "value"], *rows], left=2)


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        shown = value if len(value) <= 12 else [*value[:10], "…", value[-1]]
        return "[" + ", ".join(map(setting_text, shown)) + "]"
    return value if isinstance(value, str) else NONE if value is None else json.dumps(value)


def flattened(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested tables, by dotted key."""
    if isinstance(node, list) and node and isinstance(node[0], dict):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for name, value in node.items():
            yield from flattened(value, f"{key}.{name}" if key else name)
    else:
        yield key, node


def _defaults(kind: type[BaseModel]) -> dict[str, Any]:
    return {
        name: _defaults(type(field.default))
        if isinstance(field.default, BaseModel)
        else field.default
        for name, field in kind.model_fields.items()
    }


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else setting_text(value)
