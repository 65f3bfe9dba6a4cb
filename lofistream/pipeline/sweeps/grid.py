"""The [sweep] table: its axes, and the points that they span."""

import copy
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from pydantic import Field

from lofistream.errors import InputError, suggest
from lofistream.settings import Natural, Settings

MOST_POINTS = 10_000
_RESERVED = ("direction", "iteration", "folder", "converged", "warnings", "seconds")
_Name = Annotated[str, Field(pattern=r"^\w[\w .,='()+-]{0,59}$")]


class PlotSettings(Settings):
    x: str | None = None
    """The axis of the sweep to draw horizontally. By default, the longest numeric one."""
    x_label: str | None = None
    """Its label. By default, its name."""
    columns: str | None = None
    """An axis with a panel for each of its values; the other axes become lines. By default an axis
    of text, if two or more are left."""
    y: list[str] | None = Field(default=None, min_length=1, max_length=12)
    """The results to draw, such as `"test.mse"`. By default the overlaps, the error and the
    eigenvalues."""


class SweepSettings(Settings):
    seeds: (
        Annotated[Natural, Field(ge=1, le=MOST_POINTS)]
        | list[Annotated[Natural, Field(lt=2**63)]]
        | None
    ) = None
    """Repeat every point with this many seeds, or with each of a list. They give the error bars."""
    grid: dict[str, Any] = Field(default={})
    """A list of values for each dotted key. Each is an axis."""
    zip: dict[_Name, dict[str, Any]] = Field(default={})
    """A table of equally long lists under each name. Each is one axis, whose settings move
    together."""
    cases: dict[_Name, dict[_Name, dict[str, Any]]] = Field(default={})
    """Under each name, a table of settings for each named case. Each name is one axis."""
    plot: PlotSettings = PlotSettings()
    """The table on how to draw `plot.png`."""


@dataclass(frozen=True)
class Axis:
    name: str
    labels: list[Any]  # all numbers, or all text
    overrides: list[dict[str, Any]]  # for each label
    zipped: dict[str, list[Any]]  # the labels of each key that moves with it

    @property
    def repeats(self) -> bool:
        """Whether it changes only seeds, and so gives error bars."""
        keys = {key.partition(".")[0] for override in self.overrides for key in override}
        return bool(keys) and keys <= {"seed", "seeds"}

    @property
    def numeric(self) -> bool:
        return not isinstance(self.labels[0], str)


@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]
    plot: PlotSettings

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes)

    def as_json(self) -> dict[str, Any]:
        """A setting that JSON lacks, such as a date, becomes text."""
        whole = {"axes": list(map(asdict, self.axes)), "plot": self.plot.model_dump()}
        return json.loads(json.dumps(whole, default=str), parse_constant=str)

    def points(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each point's description and overrides, with the last axis moving fastest."""
        for index in itertools.product(*map(range, self.shape)):
            pairs = list(zip(self.axes, index, strict=True))
            name = ", ".join(f"{axis.name} = {axis.labels[i]}" for axis, i in pairs)
            yield name, {key: value for a, i in pairs for key, value in a.overrides[i].items()}


def asks_for_sweep(values: Mapping[str, Any], typed: Mapping[str, Any]) -> bool:
    """Whether a pipeline's `values` or its --set overrides have a [sweep]."""
    return "sweep" in values or len(without_sweep(typed)) < len(typed)


def without_sweep(typed: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in typed.items() if not key.startswith("sweep.")}


def read_grid(table: Any, typed: Mapping[str, Any], origin: str) -> Grid:
    """`typed` holds the --set overrides, of which those under "sweep." change the table."""
    if not isinstance(table, dict | None):
        raise InputError(f"{origin}: sweep needs a table, headed [sweep].")
    table = copy.deepcopy(table or {})
    for key in (key for key in typed if key.startswith("sweep.")):
        _override(table, key.removeprefix("sweep."), typed[key], origin)
    sweep = SweepSettings.parse(table, f"{origin}: sweep")
    axes = [
        Axis(name, list(cases), list(map(_dotted, cases.values())), {})
        for name, cases in sweep.cases.items()
    ]
    axes += [_zipped(name, _dotted(keys), origin) for name, keys in sweep.zip.items()]
    axes += [_zipped(key, {key: values}, origin) for key, values in _dotted(sweep.grid).items()]
    if sweep.seeds is not None:
        seeds = list(range(sweep.seeds)) if isinstance(sweep.seeds, int) else sweep.seeds
        axes.append(_zipped("seed", {"seed": seeds}, origin))
    grid = Grid(tuple(axes), sweep.plot)
    _check(grid, typed.keys(), origin)
    return grid


def _check(grid: Grid, typed: Any, origin: str) -> None:
    if not grid.axes:
        raise InputError(
            f"{origin} has nothing to sweep. Add a table [sweep.grid] with a list for each "
            "setting, such as layers.0.rank = [4, 8, 16]."
        )
    if empty := [axis.name for axis in grid.axes if not axis.labels]:
        raise InputError(f"{origin}: the axis {empty[0]!r} is empty. Fill it, or remove it.")
    if (count := math.prod(grid.shape)) > MOST_POINTS:
        raise InputError(f"{origin} sweeps {count:,} points; the limit is {MOST_POINTS:,}.")
    names = [axis.name for axis in grid.axes]
    if twice := [name for name in names if names.count(name) > 1 or name in _RESERVED]:
        raise InputError(f"{origin}: the name {twice[0]!r} is in use twice. Rename that axis.")
    owners = dict.fromkeys(typed, "--set")
    for axis in grid.axes:
        for key in {key for override in axis.overrides for key in override}:
            if key in owners:
                raise InputError(
                    f"{origin}: {key} is set by both {owners[key]} and the axis {axis.name!r}. "
                    "Remove one; to change an axis, use --set sweep.grid.KEY=[...] or the like."
                )
            owners[key] = f"the axis {axis.name!r}"
    choices = [axis.name for axis in grid.axes]
    for key, name in (("x", grid.plot.x), ("columns", grid.plot.columns)):
        if name is not None and name not in choices:
            raise InputError(f"{origin}: sweep.plot.{key} names no axis. {suggest(name, choices)}")
    if grid.plot.x and grid.plot.x == grid.plot.columns:
        raise InputError(f"{origin}: sweep.plot.x and columns name the same axis. Change one.")


def _zipped(name: str, keys: dict[str, Any], origin: str) -> Axis:
    for key, values in keys.items():
        if not (isinstance(values, list) and values):
            raise InputError(
                f"{origin}: the sweep needs a list of values for {key}, not {values!r}."
            )
    if len({len(values) for values in keys.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(values)}" for key, values in keys.items())
        raise InputError(
            f"{origin}: the lists of sweep.zip.{name} must be equally long: {lengths}."
        )
    overrides = [
        dict(zip(keys, values, strict=True)) for values in zip(*keys.values(), strict=True)
    ]
    if len({json.dumps(each, default=str) for each in overrides}) < len(overrides):
        raise InputError(f"{origin}: the axis {name!r} lists a value twice. Remove one.")
    zipped = {key: _labels(values) for key, values in keys.items()}
    first = next(iter(zipped.values()), [])
    labels = first if len(set(first)) == len(first) else list(range(len(first)))
    return Axis(name, labels, overrides, zipped if len(keys) > 1 else {})


def _labels(values: list[Any]) -> list[Any]:
    if all(type(value) in (int, float) and abs(value) < 2**63 for value in values):
        return values
    return [value if isinstance(value, str) else json.dumps(value, default=str) for value in values]


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """One spelling for a.b = 1, "a.b" = 1 and a = {b = 1}. A recipe is one value."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and not isinstance(value.get("generator"), str):
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return {key: value for key, value in flat.items() if value is not None}


def _override(table: dict[str, Any], key: str, value: Any, origin: str) -> None:
    """Past an axis's name, or a case's, the rest of `key` is a pipeline's own dotted key."""
    *path, last = key.split(".", {"zip": 2, "cases": 3}.get(key.partition(".")[0], 1))
    for part in path:
        if not isinstance(table := table.setdefault(part, {}), dict):
            raise InputError(f"{origin}: sweep.{key} lies inside {part}, which is not a table.")
    if table.pop(last, None) is None or value is not None:
        table[last] = value
