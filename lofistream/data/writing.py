"""The one way to write a store: as a draft that nothing accepts, with the commit last."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from lofistream.arrays.device import Array, to_host
from lofistream.data.chunks import PlainChunks
from lofistream.data.places import aside, entries, is_url, place, remove, root_of
from lofistream.data.stores import COMMIT, MARK, finished_mark, form_of, sealed, zarr_group
from lofistream.errors import InputError
from lofistream.version import FORMAT, VERSION

_CHUNK_BYTES = 2**23


@dataclass(frozen=True)
class Draft:
    """A store that is being written, at `path`."""

    group: zarr.Group
    path: Path
    taken_up: bool = False  # whether an earlier run began it
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)  # what the commit will list

    @property
    def checkpoints(self) -> Path:
        """While anything is here, the draft outlives a failure."""
        return self.path / "checkpoints"

    def create(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, *, compress: bool, **more: Any
    ) -> zarr.Array:
        """Checksummed, and with every chunk written, so that an absent one always means a loss."""
        if self.taken_up:  # its chunks stay
            remove(self.path / name / "zarr.json")
        array = self.group.create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind in "UT" else dtype,
            compressors=[ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()],
            config={"write_empty_chunks": True},
            **more,
        )
        self.arrays[name] = form_of(array)
        return array

    def add(self, name: str, values: Array, **more: Any) -> None:
        """An array from either device, a chunk at a time, so that no copy of it is whole."""
        count = math.ceil(values.nbytes / _CHUNK_BYTES)
        chunks = (math.ceil(len(values) / count), *values.shape[1:])
        array = self.create(name, values.shape, values.dtype, compress=False, chunks=chunks, **more)
        for start in range(0, len(values), chunks[0]):
            write_rows(array, start, to_host(values[start : start + chunks[0]]))

    def clear(self) -> None:
        """Start again. The checkpoints go first, so that none outlives the rows it counts."""
        if self.taken_up:
            for entry in [self.checkpoints, *entries(self.path)]:
                if entry.name != "zarr.json":
                    remove(entry)


def write_rows(array: zarr.Array, start: int, rows: np.ndarray) -> None:
    """One whole stored object, from its first row."""
    if rows.shape == (array.shards or array.chunks) and (plain := PlainChunks.of(array)):
        plain.encode((start // len(rows), *[0] * (rows.ndim - 1)), np.ascontiguousarray(rows))
    else:
        array[start : start + len(rows)] = rows


@contextmanager
def new_store(path: Path, kind: str, resumes: str = "", **facts: Any) -> Iterator[Draft]:
    """A store that appears at `path`, replacing what was there, only if the block succeeds.

    With `resumes`, a name for its content, an earlier draft of that name is taken up again.
    """
    mark = {"format": FORMAT, "version": VERSION, "kind": kind}
    # An object store cannot rename, so there the mark alone is the commit.
    where, stale, held = path, [path], _held(path)
    if not is_url(path):
        where = aside(path)
        stale = list(path.parent.glob(f"{escape(path.name)}.{'[0-9a-f]' * 8}.partial"))
    taken = next((old for old in stale if resumes and _resumes(old) == resumes), None)
    for old in stale:
        if old != taken:
            _retire(old)
        elif old != where:
            old.rename(where)
    attributes = {MARK: {**mark, "complete": False, "resumes": resumes}}
    draft = Draft(
        zarr_group(where, "r+" if taken else "w", attributes=attributes), where, bool(taken)
    )
    try:
        yield draft
        draft.group.create_group(COMMIT, attributes=draft.arrays, overwrite=True)
        remove(draft.checkpoints)
        draft.group.update_attributes({MARK: sealed({**mark, **facts, "complete": True})})
    except BaseException:
        with suppress(Exception):  # the first failure is the one to report
            if not entries(draft.checkpoints):
                remove(where)
        raise
    if where != path:
        for torn in where.rglob("*.partial"):  # left by a writer that was killed
            torn.unlink()
        if _held(path) != held:
            raise InputError(
                f"Something was put at {path} meanwhile, and will not be overwritten. "
                f"The new store is whole: rename {where} to use it."
            )
        replaced = path.rename(aside(path)) if path.exists() else None
        where.rename(path)
        if replaced:
            remove(replaced)


def _held(path: Path) -> list[Path]:
    return [] if is_url(path) else [path] if path.is_file() else entries(path)


def _resumes(draft: Path) -> str | None:
    try:
        return json.loads((draft / "zarr.json").read_bytes())["attributes"][MARK]["resumes"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def discard(store: Path) -> None:
    """Remove a store so that, if this is cut short, what is left cannot pass for a whole one."""
    if not is_url(store) and store.exists():
        store = store.rename(aside(store))
    _retire(store)


def _retire(store: Path) -> None:
    remove(store / "zarr.json")
    remove(store)


def output_path(location: str | Path) -> Path:
    path = place(location)
    if is_url(path):
        if set("*?[") & set(str(path)):  # deleting would take them for a pattern
            raise InputError(f"Cannot write to {path}: choose a URL without *, ? or [.")
        if not (root := root_of(path)).exists():
            raise InputError(f"Cannot write to {path}: {root} does not exist. Create it first.")
        return path
    blocker = next(parent for parent in path.parents if parent.exists())
    if not blocker.is_dir():
        raise InputError(f"Cannot write to {path}: {blocker} is a file. Choose another path.")
    return path


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def claim_output(location: str | Path, kind: str = "", arrays: Collection[str] = ()) -> Path:
    """A path for a new store: vacant, or holding our earlier store of this `kind`, to which
    nothing but `arrays` has been added."""
    path = output_path(location)
    if is_url(path) and path == root_of(path):
        raise InputError(f"A store needs a name inside the bucket, such as {path / 'data.zarr'}.")
    if is_vacant(path):
        return path
    if is_url(path) and _resumes(path) is not None:  # our own draft
        return path
    untouched = {entry.name for entry in entries(path)} <= {"zarr.json", COMMIT, *arrays}
    if untouched and finished_mark(path).get("kind") == kind:
        return path
    raise InputError(f"{path} already holds something else. Choose another path, or remove it.")
