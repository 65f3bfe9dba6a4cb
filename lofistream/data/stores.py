"""Opening Zarr stores for reading."""

import os
from pathlib import Path
from typing import Any

import zarr
from zarr.errors import ContainsArrayError, GroupNotFoundError

from lofistream.data.places import cannot_open, is_url, place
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
    return zarr.open_group(str(location), mode=mode, use_consolidated=False, **options)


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
            "`lofistream ingest` makes one from a folder of images.",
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


def finished_mark(path: Path) -> dict[str, Any]:
    """The mark of a store that we committed at `path`; empty if there is none."""
    try:
        return mark_of(open_group(str(path))) if is_url(path) or path.exists() else {}
    except Damaged:
        return {}


def sealed(mark: dict[str, Any]) -> dict[str, Any]:
    """With a checksum of its own content."""
    content = {key: value for key, value in mark.items() if key != "seal"}
    return {**content, "seal": digest(content)}


def layout_of(array: zarr.Array) -> dict[str, Any]:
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
    found, editable = layout_of(array), mark_of(group).get("kind") == "data"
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
    return mark_of(open_group(location)).get("origin", {})


def open_arrays(location: str, names: dict[str, str], *, fill: bool = False) -> list[Source]:
    """One source for each of `names`, which maps our name for an array to its stored name."""
    group = open_group(location)
    sources: list[Source] = []
    row_axes, listed = {}, committed_arrays(group, location)
    for name, stored in names.items():
        if (array := open_array(group, location, stored, listed.get(stored))) is None:
            held = sorted(group.array_keys())
            hint = suggest(stored, held) if held else "It holds no arrays."
            raise InputError(f"{location} has no array {stored!r} (set by data.{name}). {hint}")
        where = f"{location}/{stored}"
        if not array.ndim:
            raise InputError(f"{where} is a single value, but needs one entry for each row.")
        if coded := {"scale_factor", "add_offset", "missing_value"} & set(array.attrs):
            raise InputError(
                f"{where} is encoded by {' and '.join(sorted(coded))}. Pass "
                "xarray.open_zarr(...) from Python, which decodes it, in place of the path."
            )
        axes: Any = getattr(array.metadata, "dimension_names", None)
        row_axes[where] = list(axes or array.attrs.get("_ARRAY_DIMENSIONS") or [None])  # type: ignore[arg-type]
        sources.append(ZarrArray(name, array, where, fill=fill, ours=bool(mark_of(group))))
    rows = next((axes[0] for axes in row_axes.values() if len(axes) == 1 and axes[0]), "sample")
    for where, axes in row_axes.items():
        if rows in axes[1:]:
            raise InputError(
                f"{where} has dimensions {axes}, but {rows!r} must come first. Pass "
                "xarray.open_zarr(...) from Python, which can transpose it, in place of the path."
            )
    return sources
