"""Whatever the user calls data -> a checked source."""

import os
import sys
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from lofistream.arrays.device import library
from lofistream.data.memory import MemoryArray
from lofistream.data.places import absolute
from lofistream.data.source import Source, Zip
from lofistream.data.stores import open_arrays
from lofistream.errors import InputError, suggest

MOST_WIDTH = 2**24


def open_data(data: Any, x: str = "x", y: str | None = "y", *, absent: str = "error") -> Source:
    """`data` is a store's location, an xarray Dataset or a pair (x, y); a lone x if `y` is None."""
    names = {"x": x} if y is None else {"x": x, "y": y}
    if isinstance(data, str | os.PathLike):
        sources = open_arrays(absolute(data), names, fill=absent == "fill")
    else:
        sources = [_array_source(name, array) for name, array in _arrays_in(data, names).items()]
    where = f" in {data}" if isinstance(data, str | os.PathLike) else ""
    if len({source.rows for source in sources}) > 1:
        raise InputError(
            f"{x} has {sources[0].rows:,} rows but {y} has {sources[1].rows:,}{where}. "
            "Each row needs one label."
        )
    source = Zip(*sources)
    for name, field in source.fields.items():
        if not source.rows or not field.width:
            shape = (source.rows, *field.shape)
            raise InputError(f"{names[name]}{where} is empty: its shape is {shape}.")
        if field.dtype.kind not in ("biuf" if name == "x" else "biufUTS"):
            raise InputError(
                f"{names[name]}{where} holds {field.dtype}. Convert it to real numbers."
            )
        if field.width > MOST_WIDTH:
            raise InputError(
                f"{names[name]}{where} has {field.width:,} values a row; "
                f"the limit is {MOST_WIDTH:,}."
            )
    if y and len(source.fields["y"].shape) > 1:
        raise InputError(f"{y}{where} must be [sample] or [sample, label], but has more axes.")
    return source


def _arrays_in(data: Any, names: dict[str, str]) -> dict[str, Any]:
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(data, xarray.Dataset):
        for stored in names.values():
            if stored not in data.variables:
                raise InputError(
                    f"The Dataset has no {stored!r}. {suggest(stored, data.variables)}"
                )
        variables = {name: data.variables[stored] for name, stored in names.items()}
        fallback = variables.get("y", variables["x"]).dims[:1]
        first = ("sample",) if "sample" in variables["x"].dims else fallback
        return {n: v.transpose(*first, ..., missing_dims="ignore") for n, v in variables.items()}
    if len(names) == 1:
        return {"x": data}
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            "Data must be the path of a store, an xarray Dataset or a pair (x, y), "
            f"not {type(data).__name__}."
        )
    return dict(zip(names, data, strict=True))


def _array_source(name: str, array: Any) -> Source:
    if type(array).__module__.startswith("xarray"):
        array = getattr(array, "variable", array)
        if array.chunks is None and not array._in_memory and array.dtype.kind != "O":
            return MemoryArray(name, array)  # still on disk: read it slice by slice
        array = array.data
    if is_dask_array(array) and array.dtype.kind != "O" and array.ndim:
        from lofistream.engine.dask_array import DaskArray

        return DaskArray(name, array)
    if type(array).__module__.startswith("zarr") and array.ndim:
        from lofistream.data.zarr_array import ZarrArray

        return ZarrArray(name, array, str(array.store_path))
    if np.ma.is_masked(array):
        array = array.astype(np.float64).filled(np.nan)
    if not is_cupy_array(array):
        array = np.asarray(array)
    elif array.device.id != library("cuda").cuda.runtime.getDevice():
        raise InputError(
            f"{name} is on GPU {array.device.id}, which is not the current one. "
            f"Make the call inside `with {name}.device:`."
        )
    if array.dtype.kind == "O":  # as pandas holds text and mixed columns
        if len({isinstance(value, str) for value in array.flat}) > 1:
            raise InputError(
                f"{name} mixes text with other values, or has missing ones. Use one kind."
            )
        array = np.array(array.tolist())
    if not array.ndim:
        raise InputError(f"{name} must be a dense array with one entry for each row.")
    return MemoryArray(name, array)
