"""Nested dataclasses as a store: their arrays in Zarr, the rest in JSON, and nothing pickled."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, on_gpu, to_host
from lofistream.data.stores import committed_arrays, mark_of, open_array, open_group
from lofistream.data.writing import new_store
from lofistream.data.zarr_array import RESTORE, ZarrArray
from lofistream.errors import Damaged
from lofistream.naming import digest
from lofistream.user_code import UserFunction

# A node for a value that needs one of its own, or else None.
Describe = Callable[[Any], Any]


def save_tree(path: Path, value: Any, kind: str, describe: Describe, **facts: Any) -> None:
    arrays: dict[str, Array] = {}
    tree = _encode(value, "", arrays, describe)
    with new_store(path, kind, record=tree, checksum=digest(tree), **facts) as draft:
        for name, array in arrays.items():
            draft.add(name, array)


def load_tree(path: Path | str, types: Mapping[str, type], rebuild: Callable[[Any], Any]) -> Any:
    """`rebuild` undoes `describe`, for a node whose own parts have been decoded."""
    group = open_group(location := str(path))
    mark, listed = mark_of(group), committed_arrays(group, location)
    if mark.get("checksum") != digest(mark.get("record")):
        raise Damaged(location, f"is damaged. {RESTORE}")

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            name = node["array"]
            if (array := open_array(group, location, name, listed.get(name))) is None:
                raise Damaged(location, f"has lost its array {name!r}. {RESTORE}")
            source = ZarrArray("a", array, f"{location}/{name}", ours=True)
            return source.reader()(0, source.rows)["a"]
        if "empty" in node:
            return np.zeros(node["empty"], node.get("dtype"))
        if "type" in node:
            return types[node["type"]](**{k: decode(v) for k, v in node["fields"].items()})
        return rebuild({key: decode(part) for key, part in node.items()})

    return decode(mark["record"])


def content_digest(value: Any) -> str:
    """A name that changes with any bit of `value`. The user's functions count by their source."""
    arrays: dict[str, Array] = {}
    tree = _encode(value, "", arrays, _as_code)
    hashes = [
        hashlib.sha256(np.ascontiguousarray(to_host(a)).data).hexdigest() for a in arrays.values()
    ]
    return digest(tree, hashes, [array.shape for array in arrays.values()])


def _as_code(value: Any) -> Any:
    if isinstance(value, UserFunction):
        return {"code": value.source}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"text": repr(value.tolist())}
    if isinstance(value, dict):
        return {"items": tuple(value.items())}
    return {"text": repr(value)} if isinstance(value, np.generic | np.dtype) else None


def _encode(value: Any, name: str, arrays: dict[str, Array], describe: Describe) -> Any:
    if (node := describe(value)) is not None:
        return {key: _plain(part, name, arrays, describe) for key, part in node.items()}
    return _plain(value, name, arrays, describe)


def _plain(value: Any, name: str, arrays: dict[str, Array], describe: Describe) -> Any:
    if isinstance(value, np.ndarray) or on_gpu(value):
        if not value.size:
            return {"empty": list(value.shape), "dtype": value.dtype.name}
        arrays[name] = value
        return {"array": name}
    if isinstance(value, tuple | list):
        return [
            _encode(v, f"{name}-{i}".lstrip("-"), arrays, describe) for i, v in enumerate(value)
        ]
    if dataclasses.is_dataclass(value):
        keys = [field.name for field in dataclasses.fields(value)]
        fields = {
            k: _encode(getattr(value, k), f"{name}-{k}".lstrip("-"), arrays, describe) for k in keys
        }
        return {"type": type(value).__name__, "fields": fields}
    return value
