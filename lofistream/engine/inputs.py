"""Whatever the user calls data -> a checked source."""

import os
import sys
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from lofistream.arrays.device import library
from lofistream.data.files.formats import as_declared, open_files, open_frame
from lofistream.data.generators.base import Generated
from lofistream.data.memory import MemoryArray
from lofistream.data.named_arrays import is_whole
from lofistream.data.reading import Files, Request
from lofistream.data.schema import Column, Schema, name_key
from lofistream.data.source import Source, Zip
from lofistream.engine.execution import Execution
from lofistream.engine.runner import Runner
from lofistream.engine.table_scan import TableScanner
from lofistream.errors import InputError, some_of, suggest

MOST_WIDTH = 2**24
IN_MEMORY = "the data"  # as the `source` of its options


def open_data(data: Any, x: str = "x", y: str | None = "y", *, absent: str = "error") -> Source:
    """`data` is a store or a file, an xarray Dataset or a pair (x, y); a lone x if `y` is None."""
    names = {"x": x} if y is None else {"x": x, "y": y}
    if isinstance(data, Generated):
        return data if y else data.only("x")
    if files := _as_files(data, {**names, "absent": absent}):
        return open_path(files, labelled=y is not None)
    arrays = _arrays_in(data, names)
    if y and needs_encoding(arrays["x"]):
        source = Zip(table := _encoded_frame(arrays["x"]), _array_source("y", arrays["y"]))
        source.schema = table.schema
    else:
        source = Zip(*(_array_source(name, array) for name, array in arrays.items()))
        source.schema = named_columns(arrays["x"], data)
    if stored := getattr(arrays.get("y"), "encoding", {}):  # xarray has applied the fill value
        floats = source.fields["y"].dtype.kind == "f" and "_FillValue" in stored
        source.whole_labels = floats and is_whole(stored.get("dtype", float), stored)
    return _checked(source, names, "")


def _encoded_frame(frame: Any) -> Source:
    """Its text one-hot. A pair has no reading options, so a refusal says where they go."""
    fix = 'store the frame with lofistream.ingest(frame, "t.zarr", y=..., {}) and give that path'
    try:
        table = open_path(Files(source=IN_MEMORY, missing="impute"), data=frame, labelled=False)
    except InputError as error:
        cause = str(error).partition(" Leave ")[0]
        raise InputError(f"{cause} Remove them, or {fix.format('drop=[...]')}.") from None
    lacking = (frame.isna() | frame.isin([np.inf, -np.inf])).any()
    if gapped := [repr(name) for name, gaps in lacking.items() if gaps]:
        options = fix.format('missing="impute"')
        raise InputError(
            f"The frame lacks values in {some_of(gapped)}, or has infinite ones. Fill them in, or "
            f"{options}."
        )
    table.schema = replace(table.schema, imputes=False)  # nobody asked to fill later frames
    return table


def open_path(
    files: Files,
    runner: Runner | Execution | None = None,
    checkpoints: Path | None = None,
    data: Any = None,
    **request: Any,
) -> Source:
    """The files, or `data` in memory with their options. `request` has further fields of a
    `Request`. A table may need a pass to be opened; see `TableScanner`."""
    asked = Request(files, TableScanner(runner, checkpoints), **request)
    if data is None:
        source = open_files(asked)
    elif is_frame(data):
        source = open_frame(data, asked)
    else:
        asked.refuse_other_options("in memory", ())
        y = None if asked.labelled is False else str(files.y)
        source = as_declared(open_data(data, files.x, y), asked)
    return _checked(source, {"x": files.x, "y": str(files.y)}, f" in {files.source}")


def is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas) and isinstance(data, pandas.DataFrame)  # type: ignore[union-attr]


def needs_encoding(data: Any) -> bool:
    """Whether it is a pandas frame with more than numbers and booleans in it."""
    return is_frame(data) and any(dtype.kind not in "biuf" for dtype in data.dtypes)


def open_like(
    data: Any, schema: Schema, shape: tuple[int, ...], x: str, absent: str, identifier: str | None
) -> Source:
    """Rows without labels, read as the training rows of `schema` and `shape` were."""
    request: dict[str, Any] = {"labelled": False, "like": schema, "identifier": identifier}
    if files := _as_files(data, {"x": x, "absent": absent}):
        source = open_path(files, shape=shape, role="test", **request)
    elif schema.columns and is_frame(data):
        source = open_path(Files(source=IN_MEMORY), data=data, **request)
    else:
        source = open_data(data, x, None, absent=absent)
    if identifier and "id" not in source.fields:
        raise InputError("--id copies a column of a table, but the data is none. Remove it.")
    check_like(source, schema, shape, "The data")
    return source


def check_like(source: Source, schema: Schema, expected: tuple[int, ...], subject: str) -> None:
    """Rows may be flattened, but not laid out or named in another way."""
    check_names(source.schema, schema, subject)
    shape = source.fields["x"].shape
    width, expected_width = prod(shape), prod(expected)
    if width != expected_width or (len(shape) > 1 and shape not in (expected, expected[:-1])):
        raise InputError(
            f"{subject} has {width} features a row (shape {shape}), but the training data has "
            f"{expected_width} (shape {expected}). Give rows of the same shape."
        )


def check_names(found: Schema, schema: Schema, subject: str) -> None:
    """Where both have names for their features."""
    if found.columns and schema.columns and found.columns is not schema.columns:
        pairs = zip([*found.features, "nothing"], [*schema.features, "nothing"], strict=False)
        if odd := next((pair for pair in pairs if name_key(pair[0]) != name_key(pair[1])), None):
            raise InputError(
                f"{subject} has {odd[0]!r} where the training data has the feature {odd[1]!r}. "
                "Put its features in that order, give the table's file or a pandas frame, or "
                "ingest it with --like and the training store."
            )


def _as_files(data: Any, defaults: dict[str, str]) -> Files | None:
    """From a path, or from a table of options that has one."""
    if isinstance(data, Files):
        data = data.model_dump(exclude_unset=True)
    elif isinstance(data, str | os.PathLike):
        data = {"source": data}
    if not (isinstance(data, dict) and "source" in data):
        return None
    return Files.parse(defaults | data, "")


def _checked(source: Source, names: dict[str, str], where: str) -> Source:
    rows = {name: source.only(name).rows for name in source.fields}
    if len(set(rows.values())) > 1:
        raise InputError(
            f"{names['x']} has {rows['x']:,} rows but {names['y']} has {rows['y']:,}{where}. "
            "Each row needs one label."
        )
    for name, field in source.fields.items():
        subject = names.get(name, name) + where
        if not source.rows or not field.width:
            raise InputError(f"{subject} is empty: its shape is {(source.rows, *field.shape)}.")
        if (
            field.dtype.kind not in ("biuf" if name == "x" else "biufUTS")
            or field.dtype.char == "g"
        ):
            raise InputError(
                f"{subject} holds {field.dtype}. Convert it to real numbers of up to 64 bits."
            )
        if field.width > MOST_WIDTH:
            raise InputError(
                f"{subject} has {field.width:,} values a row; the limit is {MOST_WIDTH:,}."
            )
    if "y" in source.fields and len(source.fields["y"].shape) > 1:
        raise InputError(
            f"{names['y']}{where} must be [sample] or [sample, label], but has more axes."
        )
    return source


def _arrays_in(data: Any, names: dict[str, str]) -> dict[str, Any]:
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(data, xarray.Dataset):
        held = [name for name in data.variables if name not in {"x", "y"} & set(data.dims)]
        for stored in names.values():
            if stored not in held:
                raise InputError(f"The Dataset has no {stored!r}. {suggest(stored, held)}")
        variables = {name: data.variables[stored] for name, stored in names.items()}
        fallback = variables.get("y", variables["x"]).dims[:1]
        first = ("sample",) if "sample" in variables["x"].dims else fallback
        return {n: v.transpose(*first, ..., missing_dims="ignore") for n, v in variables.items()}
    if len(names) == 1:
        return {"x": data}
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            "Data must be the path of a store, an xarray Dataset or a pair (x, y), "
            f"not {type(data).__name__}." + " Split it into such a pair." * is_frame(data)
        )
    return dict(zip(names, data, strict=True))


def named_columns(x: Any, holder: Any = None) -> Schema:
    """The names of a data frame's columns, or a coordinate of text in an xarray or its `holder`."""
    names: Any = getattr(x, "column_names" if hasattr(type(x), "column_names") else "columns", ())
    axes: Any = x.dims if hasattr(type(x), "dims") else ()
    if len(axes) == 2:
        names = getattr(x, "indexes", getattr(holder, "indexes", {})).get(axes[1], ())
    named = all(isinstance(name, str) for name in names)
    return Schema(tuple(map(Column, names)) if named else ())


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
