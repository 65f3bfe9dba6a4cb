"""The one way to write a store: build it under another name, then commit by renaming."""

import math
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from lofistream.arrays.tile import Field, Fields
from lofistream.data.chunks import PlainChunks
from lofistream.data.source import Source, Zip
from lofistream.data.stores import MARK, is_url, mark_of
from lofistream.data.zarr_array import ZarrArray
from lofistream.errors import ClusterError, InputError, some_of
from lofistream.version import FORMAT, VERSION

_ROW_AXES = {1: ["feature"], 2: ["position", "channel"], 3: ["height", "width", "channel"]}


@dataclass(frozen=True)
class Layout:
    """How rows are stored. One object (a shard, if it holds several chunks) has one writer."""

    chunk_rows: int
    object_rows: int


@contextmanager
def new_store(path: Path, kind: str, **facts: Any) -> Iterator[zarr.Group]:
    """A group that appears at `path`, replacing what was there, only if the block succeeds."""
    for stale in path.parent.glob(f"{escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(stale)
    draft, old = (path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial") for _ in range(2))
    mark = {"format": FORMAT, "version": VERSION, "kind": kind, **facts}
    try:
        group = zarr.create_group(draft, attributes={MARK: {**mark, "complete": False}})
        yield group
        group.update_attributes({MARK: {**mark, "complete": True}})
        if path.exists():
            path.rename(old)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def output_path(location: str | Path) -> Path:
    if is_url(location):
        raise InputError(f"Cannot write to {location}: output must be on a file system.")
    path = Path(location).expanduser().resolve()
    blocker = next(parent for parent in path.parents if parent.exists())
    if not blocker.is_dir():
        raise InputError(f"Cannot write to {path}: {blocker} is a file. Choose another path.")
    return path


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def claim_output(location: str | Path, replaces: str | None = None) -> Path:
    """A path for a new store: vacant, or holding just our earlier store of the kind `replaces`."""
    path = output_path(location)
    if is_vacant(path):
        return path
    if replaces and (path / "zarr.json").is_file():
        untouched = {entry.name for entry in path.iterdir()} == {"zarr.json", replaces}
        if untouched and mark_of(zarr.open_group(path, mode="r")).get("kind") == replaces:
            return path
    raise InputError(f"{path} already holds something else. Choose another path, or remove it.")


def create_array(
    group: zarr.Group,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    *,
    compress: bool,
    **more: Any,
) -> zarr.Array:
    """Checksummed, and with every chunk written, so that an absent one always means a loss."""
    return group.create_array(
        name,
        shape=shape,
        dtype=str if dtype.kind in "UT" else dtype,
        compressors=[ZstdCodec(), Crc32cCodec()] if compress else [Crc32cCodec()],
        config={"write_empty_chunks": True},
        **more,
    )


class Sink:
    """Arrays of a new store that a pass fills, row range by row range."""

    def __init__(
        self,
        group: zarr.Group,
        fields: Fields,
        rows: int,
        layout: Layout,
        *,
        compress: bool = False,
    ) -> None:
        self.fields, self.rows, self.layout = dict(fields), rows, layout
        sharded = layout.object_rows > layout.chunk_rows
        self.arrays = {
            name: create_array(
                group,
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

    def source(self, location: str = "") -> Source:
        return Zip(*self._sources(location))

    def verify(self, location: str) -> None:
        """Before the commit: every object that the workers wrote must be visible from here."""
        for source in self._sources(location):
            if absent := source.absent_keys():
                raise ClusterError(
                    f"The workers' output is missing from {location} ({some_of(absent)}). "
                    "The client and the workers must share that folder; set --out or --scratch."
                )

    def _sources(self, location: str) -> list[ZarrArray]:
        return [ZarrArray(n, a, f"{location}/{n}", ours=True) for n, a in self.arrays.items()]


def planned_store(fields: Fields, rows: int, layout: Layout) -> Source:
    """A store that a later pass will write: it has costs, but no rows to read."""
    return Sink(zarr.create_group(zarr.storage.MemoryStore()), fields, rows, layout).source()


def file_count(fields: Fields, rows: int, layout: Layout) -> int:
    return 1 + len(fields) * (1 + math.ceil(rows / layout.object_rows))


def dimension_names(name: str, field: Field) -> list[str]:
    if name != "x":
        return ["sample", *["label"] * len(field.shape)]
    return ["sample", *_ROW_AXES[len(field.shape)]]
