"""One value on disk, bit for bit, replaced so that there is always a whole one."""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, on_gpu, to_device, to_host
from lofistream.data.places import entries, remove
from lofistream.data.stores import finished_mark
from lofistream.data.trees import load_tree, save_tree
from lofistream.errors import Damaged
from lofistream.version import VERSION

_SMALL_BYTES = 4096


def save_snapshot(folder: Path, value: Any) -> None:
    """Whatever else `folder` holds is superseded."""
    older = entries(folder)
    count = max((number for number, _ in _numbered(older)), default=0) + 1
    save_tree(folder / f"{count}.zarr", value, "checkpoint", _describe)
    for entry in older:
        remove(entry)


def load_snapshot(folder: Path) -> Any:
    """None if there is no sound one from this version."""
    for _, path in sorted(_numbered(entries(folder)), reverse=True):
        if finished_mark(path).get("version") == VERSION:
            try:
                return load_tree(path, {}, _rebuild)
            except (Damaged, KeyError, AttributeError, TypeError):  # or its types have changed
                continue
    return None


def _numbered(paths: list[Path]) -> list[tuple[int, Path]]:
    return [(int(path.stem), path) for path in paths if path.stem.isdigit()]


def _describe(value: Any) -> dict[str, Any] | None:
    """What JSON and Zarr would lose, though it changes how later sums are rounded."""
    if isinstance(value, np.generic) or (isinstance(value, float) and not math.isfinite(value)):
        number = np.asarray(value)
        return {"scalar": number.tobytes().hex(), "dtype": number.dtype.str}
    if dataclasses.is_dataclass(value):
        name = f"{type(value).__module__}.{type(value).__name__}"
        return {
            "class": name,
            "of": tuple(getattr(value, f.name) for f in dataclasses.fields(value)),
        }
    if isinstance(value, list):
        return {"as": "list", "of": tuple(value)}
    if isinstance(value, dict):
        return {"as": "dict", "of": tuple(value.items())}
    if isinstance(value, np.ndarray) or on_gpu(value):
        if not value.ndim:
            return {"as": "point", "gpu": on_gpu(value), "of": _packed(value.reshape(1))}
        by_column = value.ndim == 2 and value.strides[0] < value.strides[1]
        how = {"as": "columns" if by_column else "rows", "gpu": on_gpu(value)}
        return {**how, "of": _packed(value.T if by_column else value)}
    return None


def _packed(array: Array) -> Any:
    """A small array goes in the JSON, since a Zarr array takes milliseconds to make or open."""
    if array.nbytes > _SMALL_BYTES or array.dtype.kind not in "biufU":
        return array
    return {"bytes": to_host(array).tobytes().hex(), "dtype": array.dtype.str, "shape": array.shape}


def _rebuild(node: dict[str, Any]) -> Any:
    if "scalar" in node:
        return np.frombuffer(bytes.fromhex(node["scalar"]), node["dtype"])[0]
    if "bytes" in node:
        return np.frombuffer(bytearray.fromhex(node["bytes"]), node["dtype"]).reshape(node["shape"])
    if "class" in node:
        return _our_dataclass(node["class"])(*node["of"])
    if container := {"list": list, "dict": dict}.get(node["as"]):
        return container(node["of"])
    array = to_device(node["of"], "cuda" if node["gpu"] else "cpu")
    if node["as"] == "point":
        return array.reshape(())
    return array.T if node["as"] == "columns" else array


def _our_dataclass(name: str) -> type:
    """Nothing is imported: the run that loads a state has the code that made it."""
    module, _, own = name.rpartition(".")
    kind = getattr(sys.modules[module], own)
    if not (module.startswith("lofistream.") and dataclasses.is_dataclass(kind)):
        raise KeyError(name)
    return kind  # type: ignore[return-value]
