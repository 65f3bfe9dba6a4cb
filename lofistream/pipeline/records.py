"""Fitted parts of a model as Zarr and JSON. Nothing is pickled, and only listed types are built."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from lofistream.data.generators.gaussian import Level, Truth
from lofistream.data.generators.grammar import Grammar
from lofistream.data.labels import Labels
from lofistream.data.stores import mark_of, open_group
from lofistream.data.writing import create_array, new_store
from lofistream.data.zarr_array import ZarrArray
from lofistream.errors import InputError
from lofistream.features.affine import Cast, Project, Standardize
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.polynomial import Polynomial
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.lofi.filter import Filter
from lofistream.lofi.layer import Layer
from lofistream.lofi.model import Intake
from lofistream.lofi.outputs import Scores
from lofistream.lofi.readout import Readout
from lofistream.lofi.refinement import Refinement
from lofistream.naming import digest
from lofistream.user_code import UserFunction

# These names, and the names of each type's fields, are part of the stored format.
_TYPES = {
    kind.__name__: kind
    for kind in (
        Cast,
        Eigenpairs,
        Filter,
        Grammar,
        HermiteLift,
        Intake,
        Labels,
        Layer,
        Level,
        Polynomial,
        Project,
        RandomLift,
        Readout,
        Refinement,
        Scores,
        Standardize,
        Truth,
    )
}
_CHUNK_BYTES = 2**23


def save_record(path: Path, value: Any) -> None:
    arrays: dict[str, np.ndarray] = {}
    tree = _encode(value, "", arrays)
    with new_store(path, "record", record=tree, checksum=digest(tree)) as group:
        for name, array in arrays.items():
            chunks = (max(1, min(len(array), _CHUNK_BYTES // array[0].nbytes)), *array.shape[1:])
            create_array(group, name, array.shape, array.dtype, compress=False, chunks=chunks)[
                ...
            ] = array


def load_record(path: Path | str, *, allow_code: bool, code_folder: Path | None = None) -> Any:
    group = open_group(str(path))
    mark = mark_of(group)
    if mark.get("checksum") != digest(mark.get("record")):
        raise InputError(f"{path} is damaged. Delete it and run the pipeline again.")

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            if not isinstance(array := group.get(node["array"]), zarr.Array):
                raise InputError(
                    f"{path} lacks {node['array']}. Delete it and run the pipeline again."
                )
            source = ZarrArray("a", array, f"{path}/{node['array']}", ours=True)
            return source.reader()(0, source.rows)["a"]
        if "empty" in node:
            return np.zeros(node["empty"])
        if "function" in node:
            return _function(node, allow_code, code_folder)
        return _TYPES[node["type"]](**{key: decode(item) for key, item in node["fields"].items()})

    return decode(mark["record"])


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        if not value.size:
            return {"empty": list(value.shape)}
        arrays[name] = value
        return {"array": name}
    if isinstance(value, UserFunction):
        return {"function": value.reference, "folder": value.folder, "source": value.source}
    if isinstance(value, tuple):
        return [_encode(item, f"{name}-{index}", arrays) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        keys = [field.name for field in dataclasses.fields(value)]
        fields = {k: _encode(getattr(value, k), f"{name}-{k}".lstrip("-"), arrays) for k in keys}
        return {"type": type(value).__name__, "fields": fields}
    return value


def _function(node: dict[str, str], allow_code: bool, folder: Path | None) -> UserFunction:
    reference = node["function"]
    if not allow_code:
        raise InputError(
            f"This model runs the code {reference!r}. If you trust it, load it with "
            "allow_code=True (--allow-code on the command line)."
        )
    function = UserFunction(
        reference, str(folder or (node["folder"] if Path(node["folder"]).is_dir() else "."))
    )
    if function.source != node["source"]:
        raise InputError(
            f"{reference!r} has changed since the model was fitted, so its predictions would too. "
            "Restore that code, or run the pipeline again."
        )
    return function
