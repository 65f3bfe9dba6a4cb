"""Opening Zarr stores for reading."""

import json
import math
import os
import zipfile
from base64 import b64decode
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.errors import ContainsArrayError, GroupNotFoundError

from lofistream.data.named_arrays import Container, Stored
from lofistream.data.places import cannot_open, is_url, place
from lofistream.data.schema import Schema
from lofistream.data.source import Source
from lofistream.data.zarr_array import RESTORE, ZarrArray
from lofistream.errors import Damaged, InputError, suggest
from lofistream.naming import digest
from lofistream.version import FORMAT

# The attribute that marks a store as ours: {"format", "kind", "complete", ...}.
MARK = "lofistream"
# The subgroup that lists the arrays. xarray would copy an attribute to the user's own subsets.
COMMIT = "commit"
# What Zarr raises on metadata that is not well formed.
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, AssertionError)


def require_path(path: Path) -> None:
    """Refuse a mistyped path, offering the nearest name at the first part that is wrong."""
    if path.exists():
        return
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    wrong = path.absolute().relative_to(folder).parts[0]
    hint = suggest(wrong, os.listdir(folder)) if folder.is_dir() else ""
    raise InputError(
        f"{path} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}"
    )


def zarr_group(location: str | Path, mode: Any = "r", **options: Any) -> zarr.Group:
    """The one way to Zarr's groups, so that no listing of a remote store is remembered."""
    if is_url(location):
        options["storage_options"] = {"use_listings_cache": False}
        if str(location).startswith("file:"):
            options["storage_options"]["auto_mkdir"] = True
    store: Any = str(location)
    if mode == "r" and (root := zarr_root(store)) is not None:
        store, options["path"] = zarr.storage.ZipStore(store, mode="r"), root
    return zarr.open_group(store, mode=mode, use_consolidated=False, **options)


def zarr_root(location: str) -> str | None:
    """Where a local zip file holds a store: at its top, or in the folder that was zipped."""
    if not (location.lower().endswith(".zip") and zipfile.is_zipfile(location)):
        return None
    with zipfile.ZipFile(location) as archive:
        parts = [name.rpartition("/") for name in archive.namelist()]
    roots = [folder for folder, _, name in parts if name in ("zarr.json", ".zgroup")]
    return min(roots, key=len, default=None)


def open_group(location: str) -> zarr.Group:
    """A finished store, read-only."""
    if not is_url(location):
        require_path(Path(location))
    try:
        group = zarr_group(location)
        mark = mark_of(group)
    except (GroupNotFoundError, ContainsArrayError, FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(
            location,
            "is not a Zarr group. A data set is a group with arrays x and y; "
            "`lofistream ingest` makes one from your files.",
        ) from error
    except PermissionError as error:
        raise InputError(f"Cannot read {location}: {error}. Check your credentials.") from None
    except (ImportError, *_MALFORMED) as error:
        if is_url(location):
            place(location)  # raises if the fault is the URL's
        if isinstance(error, ImportError):
            raise cannot_open(location, error) from None
        raise _malformed(location, error) from error
    if mark != sealed(mark) and "seal" in mark:
        raise Damaged(location, f"is damaged. {RESTORE}")
    if mark.get("format", FORMAT) > FORMAT:
        raise InputError(f"{location} was written by a newer lofistream. Upgrade to read it.")
    if not mark.get("complete", True):
        raise Damaged(location, "was never finished. Run the command that wrote it again.")
    return group


def finished_mark(path: Path | str) -> dict[str, Any]:
    """The mark of a store that we committed at `path`; empty if there is none."""
    try:
        return mark_of(open_group(str(path))) if is_url(path) or os.path.exists(path) else {}
    except Damaged:
        return {}


def sealed(mark: dict[str, Any]) -> dict[str, Any]:
    """With a checksum of its own content."""
    content = {key: value for key, value in mark.items() if key != "seal"}
    return {**content, "seal": digest(content)}


def form_of(array: zarr.Array) -> dict[str, Any]:
    """What a commit lists of an array: all that could change the meaning of sound chunks."""
    return {"shape": list(array.shape), "chunks": list(array.chunks), "dtype": str(array.dtype)}


def committed_arrays(group: zarr.Group, location: str) -> dict[str, Any]:
    """The layout of each array as we wrote it. Nothing for a store that is not ours."""
    try:
        commit = group.get(COMMIT) if mark_of(group) else None
        return dict(commit.attrs) if isinstance(commit, zarr.Group) else {}
    except _MALFORMED as error:
        raise _malformed(f"{location}/{COMMIT}", error) from error


def open_array(group: zarr.Group, location: str, name: str, listed: Any) -> zarr.Array | None:
    """Checked against its `listed` layout, if it has one. Users may append rows to a data set."""
    try:
        array = group.get(name)
    except _MALFORMED as error:
        raise _malformed(f"{location}/{name}", error) from error
    if not isinstance(array, zarr.Array):
        if listed:
            raise Damaged(location, f"has lost its array {name!r}. {RESTORE}")
        return None
    found, editable = form_of(array), mark_of(group).get("kind") == "data"
    if listed and editable and found["shape"][:1] > listed.get("shape", [])[:1] > []:
        found["shape"][0] = listed["shape"][0]
    if listed and found != listed:
        fix = RESTORE + f" If you changed it yourself, delete {location}/{COMMIT}." * editable
        raise Damaged(f"{location}/{name}", f"was written as {listed}, but is {found}. {fix}")
    return array


def _malformed(location: str, error: Exception) -> Damaged:
    return Damaged(location, f"has damaged metadata ({error!r}). {RESTORE}")


def mark_of(group: zarr.Group) -> dict[str, Any]:
    return dict(group.attrs.get(MARK) or {})  # type: ignore[arg-type]


def origin_of(location: str) -> dict[str, Any]:
    """What `Generated.origin` said of a store's rows; nothing if they were not generated."""
    return finished_mark(location).get("origin", {})


def open_arrays(location: str, names: dict[str, str]) -> list[Source]:
    """One source for each of `names`, which maps our name for an array to its stored name."""
    arrays = zarr_arrays(location)
    return [arrays.need(stored, name).source(name) for name, stored in names.items()]


def zarr_arrays(location: str, *, fill: bool = False) -> Container:
    """Those of a group; or, as Dask writes them, a lone array or a plain folder of arrays."""
    if loose := loose_arrays(location):
        return Container.of(location, {n: _stored(a, at, fill) for n, (at, a) in loose.items()})
    group = open_group(location)
    listed, mark = committed_arrays(group, location), mark_of(group)

    @cache
    def get(name: str) -> Stored | None:
        array = open_array(group, location, name, listed.get(name))
        return None if array is None else _stored(array, f"{location}/{name}", fill, bool(mark))

    schema = Schema.from_json(mark.get("schema", {}))
    return Container(location, lambda: sorted(group.array_keys()), get, schema)


def loose_arrays(location: str) -> dict[str, tuple[str, zarr.Array]]:
    if is_url(location) or not (path := Path(location)).is_dir():
        return {}
    if (node := _node_type(path)) not in (None, "array"):
        return {}
    folders = {"x": path} if node else {entry.name: entry for entry in path.iterdir()}
    try:
        return {
            name: (str(folder), zarr.open_array(folder, mode="r"))
            for name, folder in folders.items()
            if _node_type(folder) == "array" and not (path / COMMIT).exists()
        }
    except _MALFORMED as error:
        raise _malformed(location, error) from error


def _node_type(folder: Path) -> str | None:
    """Damaged metadata counts as a group's, as opening that names the damage."""
    if not (folder / "zarr.json").exists():
        files = {".zarray": "array", ".zgroup": "group"}
        return next((node for name, node in files.items() if (folder / name).exists()), None)
    with suppress(*_MALFORMED):
        return str(json.loads((folder / "zarr.json").read_bytes())["node_type"])
    return "group"


def _stored(array: zarr.Array, where: str, fill: bool, ours: bool = False) -> Stored:
    """With its dimensions and fill value where xarray keeps them."""
    attributes: dict[str, Any] = dict(array.attrs)
    axes = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS")
    if array.metadata.zarr_format == 2 and axes and array.fill_value is not None:
        # Zero is also Zarr's own default, which says nothing of the zeros in an unpacked array.
        if array.fill_value != 0 or "scale_factor" in attributes:
            attributes["_FillValue"] = array.fill_value
    elif array.dtype.kind == "f" and isinstance(coded := attributes.get("_FillValue"), str):
        plain = coded.lower().lstrip("+-") in ("nan", "inf", "infinity")
        attributes["_FillValue"] = math.nan if plain else np.frombuffer(b64decode(coded), "<f8")[0]

    def rows_along(name: str, axis: int) -> Source:
        return ZarrArray(name, array, where, fill=fill, ours=ours, axis=axis)

    return Stored(where, array.shape, rows_along, tuple(axes or ()), attributes)
