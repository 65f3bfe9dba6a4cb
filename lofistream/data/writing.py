"""The one way to write a store: as a draft that nothing accepts, with the commit last."""

import dataclasses
import json
import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from lofistream.arrays.tile import Field, Fields
from lofistream.data.chunks import PlainChunks
from lofistream.data.places import entries, is_url, place, remove, root_of
from lofistream.data.source import Source, Zip
from lofistream.data.stores import COMMIT, MARK, finished_mark, layout_of, sealed, zarr_group
from lofistream.data.zarr_array import ZarrArray
from lofistream.errors import InputError
from lofistream.version import FORMAT, VERSION

_ROW_AXES = {1: ["feature"], 2: ["position", "channel"], 3: ["height", "width", "channel"]}


@dataclass(frozen=True)
class Layout:
    """How rows are stored. One object (a shard, if it holds several chunks) has one writer."""

    chunk_rows: int
    object_rows: int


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

    def clear(self) -> None:
        """Start again. The checkpoints go first, so that none outlives the rows it counts."""
        if self.taken_up:
            for entry in [self.checkpoints, *entries(self.path)]:
                if entry.name != "zarr.json":
                    remove(entry)


@contextmanager
def new_store(path: Path, kind: str, resumes: str = "", **facts: Any) -> Iterator[Draft]:
    """A store that appears at `path`, replacing what was there, only if the block succeeds.

    With `resumes`, a name for its content, an earlier draft of that name is taken up again.
    """
    mark = {"format": FORMAT, "version": VERSION, "kind": kind, **facts}
    # An object store cannot rename, so there the mark alone is the commit.
    where, stale, held = path, [path], _held(path)
    if not is_url(path):
        where = _aside(path)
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
        draft.group.update_attributes({MARK: sealed({**mark, "complete": True})})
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
        replaced = path.rename(_aside(path)) if path.exists() else None
        where.rename(path)
        if replaced:
            remove(replaced)


def _held(path: Path) -> list[Path]:
    return [] if is_url(path) else [path] if path.is_file() else entries(path)


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _resumes(draft: Path) -> str | None:
    try:
        return json.loads((draft / "zarr.json").read_bytes())["attributes"][MARK]["resumes"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def discard(store: Path) -> None:
    """Remove a store so that, if this is cut short, what is left cannot pass for a whole one."""
    if not is_url(store) and store.exists():
        store = store.rename(_aside(store))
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


def claim_output(location: str | Path, replaces: str | None = None) -> Path:
    """A path for a new store: vacant, or holding just our earlier store of the kind `replaces`."""
    path = output_path(location)
    if is_url(path) and path == root_of(path):
        raise InputError(f"A store needs a name inside the bucket, such as {path / 'data.zarr'}.")
    if is_vacant(path):
        return path
    if is_url(path) and _resumes(path) is not None:  # our own draft
        return path
    untouched = {entry.name for entry in entries(path)} - {COMMIT} == {"zarr.json", replaces}
    if untouched and finished_mark(path).get("kind") == replaces:
        return path
    raise InputError(f"{path} already holds something else. Choose another path, or remove it.")


def create_array(
    draft: Draft,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    *,
    compress: bool,
    **more: Any,
) -> zarr.Array:
    """Checksummed, and with every chunk written, so that an absent one always means a loss."""
    if draft.taken_up:  # its chunks stay
        remove(draft.path / name / "zarr.json")
    array = draft.group.create_array(
        name,
        shape=shape,
        dtype=str if dtype.kind in "UT" else dtype,
        compressors=[ZstdCodec(), Crc32cCodec()] if compress else [Crc32cCodec()],
        config={"write_empty_chunks": True},
        **more,
    )
    draft.arrays[name] = layout_of(array)
    return array


class Sink:
    """Arrays of a new store that a pass fills, row range by row range."""

    def __init__(
        self,
        draft: Draft,
        fields: Fields,
        rows: int,
        layout: Layout,
        *,
        compress: bool = False,
    ) -> None:
        self.fields, self.rows, self.layout = dict(fields), rows, layout
        self.location = str(draft.path)
        sharded = layout.object_rows > layout.chunk_rows
        self.arrays = {
            name: create_array(
                draft,
                name,
                (rows, *field.shape),
                field.dtype,
                compress=compress,
                chunks=(layout.chunk_rows, *field.shape),
                shards=(layout.object_rows, *field.shape) if sharded else None,
                dimension_names=dimension_names(name, field),
            )
            for name, field in fields.items()
        }

    def write(self, start: int, arrays: Mapping[str, np.ndarray]) -> None:
        """One whole object of each array, from its first row."""
        for name, rows in arrays.items():
            array = self.arrays[name]
            if len(rows) == self.layout.chunk_rows and (plain := PlainChunks.of(array)):
                plain.encode((start // len(rows), *[0] * (rows.ndim - 1)), rows)
            else:
                array[start : start + len(rows)] = rows

    def source(self) -> Source:
        return Zip(*self._sources())

    def absent_keys(self) -> list[str]:
        """Before the commit, every object that the workers wrote must be visible from here."""
        return [key for source in self._sources() for key in source.absent_keys()]

    def _sources(self) -> list[ZarrArray]:
        return [ZarrArray(n, a, f"{self.location}/{n}", ours=True) for n, a in self.arrays.items()]


def planned_store(fields: Fields, rows: int, layout: Layout) -> Source:
    """A store that a later pass will write: it has costs, but no rows to read."""
    return Sink(
        Draft(zarr.create_group(zarr.storage.MemoryStore()), Path()), fields, rows, layout
    ).source()


def file_count(fields: Fields, rows: int, layout: Layout) -> int:
    return 1 + len(fields) * (1 + math.ceil(rows / layout.object_rows))


def dimension_names(name: str, field: Field) -> list[str]:
    if name != "x":
        return ["sample", *["label"] * len(field.shape)]
    numbered = [f"axis{index + 1}" for index in range(len(field.shape))]
    return ["sample", *_ROW_AXES.get(len(field.shape), numbered)]
