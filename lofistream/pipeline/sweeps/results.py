"""A sweep's results as one Dataset and one table."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from lofistream.data.csv_output import as_text
from lofistream.data.places import put
from lofistream.data.writing import new_store
from lofistream.pipeline.sweeps.grid import Grid

OUTPUTS = ("results.zarr", "results.csv", "plot.png")
_MEASURED = ("train", "test", "estimator", "theory", "layers", "correction", "readout", "seconds")
_TABLED_DIRECTIONS = 8


def gather_results(grid: Grid, points: list[tuple[str, dict[str, Any]]]) -> xarray.Dataset:
    """Every number of each point's result.json, by its dotted key; NaN where a point has none."""
    numbers = [
        dict(_numbers({key: result[key] for key in _MEASURED if key in result}))
        for _, result in points
    ]
    dims = tuple(axis.name for axis in grid.axes)
    longest: dict[str, int] = defaultdict(int)
    for key, value in (item for each in numbers for item in each.items()):
        if isinstance(value, list):
            longest[_list_axis(key)] = max(longest[_list_axis(key)], len(value))
    coordinates = {axis.name: (axis.name, _array(axis.labels)) for axis in grid.axes}
    for axis in grid.axes:
        coordinates |= {key: (axis.name, _array(labels)) for key, labels in axis.zipped.items()}
    variables: dict[str, Any] = {}
    for key in {key: None for each in numbers for key in each}:
        listed = any(isinstance(each.get(key), list) for each in numbers)
        along = _list_axis(key)
        values = np.full((len(points), longest[along] if listed else 1), np.nan)
        for row, each in zip(values, numbers, strict=True):
            row[: np.size(each.get(key, ()))] = each.get(key, ())
        shape = (*grid.shape, longest[along]) if listed else grid.shape
        # A swept number is its own result, but "gcv" or a formula leads to one.
        if key not in coordinates or coordinates[key][1].dtype == object:
            name = f"{key}.value" if key in coordinates else key
            variables[name] = ((*dims, along)[: len(shape)], values.reshape(shape))
    converged = [bool(result) and _converged(result) for _, result in points]
    variables["converged"] = dims, np.reshape(converged, grid.shape)
    variables["folder"] = dims, _array([f"points/{name}" for name, _ in points]).reshape(grid.shape)
    texts = ["\n".join(result.get("warnings", ())) for _, result in points]
    variables["warnings"] = dims, _array(texts).reshape(grid.shape)
    return xarray.Dataset(variables, coordinates)


def write_results(results: xarray.Dataset, folder: Path) -> None:
    with new_store(folder / "results.zarr", "sweep") as draft:
        zipped = {"coordinates": " ".join(str(c) for c in results.coords if c not in results.dims)}
        for name, each in results.variables.items():
            array = each.values.astype(
                np.dtypes.StringDType() if each.dtype == object else each.dtype
            )
            attributes = zipped if name == "converged" else {}
            draft.add(str(name), array, dimension_names=each.dims, attributes=attributes)
    table = results.drop_dims(["direction", "iteration"], errors="ignore")
    for name, values in results.items():
        if str(name).endswith(".eigenvalues"):
            for index in range(min(values.sizes["direction"], _TABLED_DIRECTIONS)):
                table[f"{name}.{index}"] = values.isel(direction=index)
    frame = table.to_dataframe(results["converged"].dims).reset_index().dropna(axis=1, how="all")
    frame["warnings"] = frame["warnings"].str.replace("\n", " ")
    put(folder / "results.csv", frame.map(as_text).to_csv(index=False, float_format="%.9g"))


def _numbers(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and node and isinstance(node[0], dict):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _numbers(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, int | float) or (node and np.ndim(node) == 1):
        yield key, node


def _list_axis(key: str) -> str:
    return "iteration" if ".history." in key else "direction"


def _converged(result: dict[str, Any]) -> bool:
    parts = (result.get("estimator", {}), *result["layers"], result.get("readout") or {})
    return all(part.get("converged", True) for part in parts)


def _array(labels: list[Any]) -> np.ndarray:
    return np.array(labels, object if isinstance(labels[0], str) else None)
