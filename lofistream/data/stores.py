"""Opening Zarr stores for reading."""

import os
from pathlib import Path
from typing import Any

import zarr
from zarr.errors import ContainsArrayError, GroupNotFoundError

from lofistream.data.source import Source
from lofistream.data.zarr_array import ZarrArray
from lofistream.errors import InputError, suggest
from lofistream.version import FORMAT

# The attribute that marks a store as ours: {"format", "kind", "complete", ...}.
MARK = "lofistream"


def is_url(location: str | os.PathLike[str]) -> bool:
    return "://" in str(location)


def absolute(location: str | os.PathLike[str], folder: Path = Path()) -> str:
    """A location that means the same on every worker."""
    return (
        str(location) if is_url(location) else os.path.abspath(folder / Path(location).expanduser())
    )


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


def open_group(location: str) -> zarr.Group:
    """A finished store, read-only."""
    if not is_url(location):
        require_path(Path(location))
    try:
        group = zarr.open_group(location, mode="r", use_consolidated=False)
    except (GroupNotFoundError, ContainsArrayError, FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"{location} is not a Zarr group. A data set is a group with arrays x and y; "
            "`lofistream ingest` makes one from a folder of images."
        ) from error
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from error
    mark = mark_of(group)
    if mark.get("format", FORMAT) > FORMAT:
        raise InputError(f"{location} was written by a newer lofistream. Upgrade to read it.")
    if not mark.get("complete", True):
        raise InputError(f"{location} was never finished. Run the command that wrote it again.")
    return group


def mark_of(group: zarr.Group) -> dict[str, Any]:
    return dict(group.attrs.get(MARK) or {})  # type: ignore[arg-type]


def origin_of(location: str) -> dict[str, Any]:
    """What `Generated.origin` said of a store's rows; nothing if they were not generated."""
    return mark_of(open_group(location)).get("origin", {})


def open_arrays(location: str, names: dict[str, str], *, fill: bool = False) -> list[Source]:
    """One source for each of `names`, which maps our name for an array to its stored name."""
    group = open_group(location)
    sources: list[Source] = []
    row_axes = {}
    for name, stored in names.items():
        array = group.get(stored)
        if not isinstance(array, zarr.Array):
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
