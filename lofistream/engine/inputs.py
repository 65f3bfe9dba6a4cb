"""Whatever the user calls data -> a checked source."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array

from lofistream.arrays.device import library
from lofistream.data.files.formats import open_files
from lofistream.data.generators.base import Generated
from lofistream.data.memory import MemoryArray
from lofistream.data.reading import Files, Request
from lofistream.data.schema import Column, Schema, name_key
from lofistream.data.source import Source, Zip
from lofistream.data.tables.frame import Frame
from lofistream.data.tables.rows import TableRows
from lofistream.engine.execution import Execution
from lofistream.engine.progress import Progress
from lofistream.engine.runner import Runner
from lofistream.engine.table_scan import scan_table
from lofistream.errors import InputError, suggest

MOST_WIDTH = 2**24
_QUIET_CALLS = 8


def open_data(data: Any, x: str = "x", y: str | None = "y", *, absent: str = "error") -> Source:
    """`data` is a store or a file, an xarray Dataset or a pair (x, y); a lone x if `y` is None."""
    names = {"x": x} if y is None else {"x": x, "y": y}
    if isinstance(data, Generated):
        return data if y else data.only("x")
    if files := _as_files(data, {**names, "absent": absent}):
        return open_path(files, labelled=y is not None)
    arrays = _arrays_in(data, names)
    source = Zip(*(_array_source(name, array) for name, array in arrays.items()))
    source.schema = named_columns(arrays["x"], data)
    return _checked(source, names, "")


def open_path(files: Files, runner: Runner | Execution | None = None, **request: Any) -> Source:
    """`request` has further fields of a `Request`. A table may need a pass to be opened. Unless
    a `runner` is up, that runs on this process's threads, so that no cluster waits for a typo."""
    source = open_files(_request(files, runner, **request))
    return _checked(source, {"x": files.x, "y": str(files.y)}, f" in {files.source}")


def open_like(
    data: Any, schema: Schema, shape: tuple[int, ...], x: str, absent: str, identifier: str | None
) -> Source:
    """Rows without labels, read as the training rows of `schema` and `shape` were."""
    request: dict[str, Any] = {"labelled": False, "like": schema, "identifier": identifier}
    pandas = sys.modules.get("pandas")
    if files := _as_files(data, {"x": x, "absent": absent}):
        source = open_path(files, shape=shape, role="test", **request)
    elif schema.columns and pandas and isinstance(data, pandas.DataFrame):
        source = TableRows(Frame(data), _request(Files(source=Frame.where), None, **request))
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


def _request(files: Files, runner: Runner | Execution | None, **fields: Any) -> Request:
    if isinstance(runner, Runner):
        return Request(
            files, partial(scan_table, runner=runner), _waiting(runner.progress), **fields
        )

    def scan(blocks: Any, step: str) -> Any:
        with Execution(memory=runner.memory if runner else None, progress=False).runner() as own:
            return scan_table(blocks, step, own)

    return Request(files, scan, _waiting(Progress()), **fields)


def _waiting(progress: Progress) -> Callable[[str], None]:
    """Says what is being done once it has gone on for a while, and then now and again."""
    calls: Counter[str] = Counter()

    def waiting(step: str) -> None:
        calls[step] += 1
        if calls[step] == _QUIET_CALLS:
            progress.step(step)
        elif calls[step] > _QUIET_CALLS:
            progress.advance(0)

    return waiting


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
            f"not {type(data).__name__}."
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
