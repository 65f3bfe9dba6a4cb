"""One Zarr array as a source."""

import itertools
import math
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore, ZipStore

from lofistream.arrays.kernels import aligned_empty
from lofistream.arrays.tile import Field, aligned_ranges
from lofistream.data.chunks import AbsentChunk, Decoder, Index, PlainChunks, strict
from lofistream.data.memory import native
from lofistream.data.places import glimpse, is_url, listing
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import Damaged, some_of
from lofistream.naming import digest

# What the codecs raise on damaged bytes. Failures of the store itself are OSError.
_DAMAGE = (ValueError, RuntimeError, EOFError, IndexError, zipfile.BadZipFile, zlib.error)
RESTORE = "Restore the store from a copy, or make it again."


class ZarrArray(Source):
    """`location` names the array in messages. With `fill`, absent chunks are fill values."""

    def __init__(
        self,
        name: str,
        array: zarr.Array,
        location: str,
        *,
        fill: bool = False,
        ours: bool = False,
        axis: int = 0,
    ) -> None:
        self._name, self._array, self._location, self._axis = name, array, location, axis
        self._fill, self._ours = fill and not ours, ours
        shape, chunks = list(array.shape), list(array.chunks)
        self.rows, self.chunk_rows = shape.pop(axis), chunks.pop(axis)
        self.fields = {name: Field(tuple(shape), native(array.dtype))}
        self._across = math.prod(math.ceil(s / c) for s, c in zip(shape, chunks, strict=True))
        self._whole_rows = self._across <= 1
        self._plain = None if axis else PlainChunks.of(array)
        self._compressed = any(not isinstance(c, Crc32cCodec) for c in array.compressors)

    def reader(self) -> Reader:
        if self._plain:
            between = partial(self._decode, self._plain.decoder())
        else:
            between = partial(self._ask, strict(self._array, fill=self._fill))
        held: dict[int, np.ndarray] = {}

        def fetch(start: int, stop: int) -> np.ndarray:
            try:
                return between(start, stop)
            except AbsentChunk as error:
                raise self._absent(error.args[0]) from None

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            first = start - start % self.chunk_rows
            last = min(first + self.chunk_rows, self.rows)
            if not self._whole_rows or stop > last or (start, stop) == (first, last):
                held.clear()
                return {self._name: fetch(start, stop)}
            # Part of one chunk: keep it decoded, as the next read will want more of it.
            if first not in held:
                held.clear()
                held[first] = fetch(first, last)
            return {self._name: held[first][start - first : stop - first].copy()}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        array, field = self._array, self.fields[self._name]
        chunk = math.prod(array.chunks) * Field((), field.dtype).nbytes
        across = self._across
        repeats = 1 if self._whole_rows else max(1, self.chunk_rows / rows)
        # A store that is only planned lies in memory, and will be plain.
        plain = self._plain or (isinstance(array.store, MemoryStore) and not self._axis)
        rate = 1.2e9 if self._compressed else 3e9
        seconds = field.nbytes / rate + across * 5e-5 / self.chunk_rows
        if is_url(self._location) and not plain:
            seconds += field.nbytes / 3e8 + across * 1e-3 / self.chunk_rows
        if plain:
            # Encoded, decoded where it is not wanted whole, and kept for the next read.
            copies = 2 if self._whole_rows and rows % self.chunk_rows == 0 else 3
            return ReadCost(seconds * repeats, rows * field.nbytes + copies * chunk)
        # Zarr decodes ten chunks at a time, or all that it needs of a shard.
        touched = across * (math.ceil(rows / self.chunk_rows) + (rows % self.chunk_rows > 0))
        in_flight = touched if array.shards else min(touched, 10)
        return ReadCost(
            3 * seconds * repeats, 2 * rows * field.nbytes + (3 * in_flight + 1) * chunk
        )

    def fingerprint(self) -> str:
        """From the metadata, each object's size and time of writing, and the ends of a few."""
        stamps = ("size", "mtime", "ETag", "etag", "LastModified", "updated", "last_modified")
        objects = {key: [str(info.get(s)) for s in stamps] for key, info in self._listing().items()}
        if not objects:  # a store that cannot be listed is never taken to be unchanged
            return uuid.uuid4().hex
        keys, folder = sorted(objects), Path(self._location)
        some = keys[:: math.ceil(len(keys) / 4)] if folder.is_dir() else []
        seen = [glimpse(folder / key) for key in some]
        metadata = str(self._array.metadata.to_dict())
        return digest(folder.name, metadata, objects, seen, self._fill, self._axis)

    def locate(self, name: str, row: int) -> str:
        return f"{self._location}, row {row}"

    def locations(self) -> list[str]:
        store = self._array.store
        return [str(store.path) if isinstance(store, ZipStore) else self._location]

    def absent_keys(self) -> list[str]:
        """The chunks, or shards, that are missing or empty; the search stops at a thousand."""
        present = {key for key, info in self._listing().items() if info["size"]}
        missing = (key for key in self._keys(0, self.rows) if key not in present)
        return list(itertools.islice(missing, 1000))

    def _decode(self, decode: Decoder, start: int, stop: int) -> np.ndarray:
        field, shape = self.fields[self._name], self._array.chunks
        out, spare = aligned_empty((stop - start, *field.shape), field.dtype), None
        bounds = [(start, stop), *((0, size) for size in field.shape)]
        for pieces in itertools.product(*map(_pieces, bounds, shape)):
            index, inside, outside = zip(*pieces, strict=True)
            place = out[outside]
            if place.shape == shape and place.flags.c_contiguous:
                self._decode_chunk(decode, index, place)
                continue
            spare = np.empty(shape, field.dtype) if spare is None else spare
            self._decode_chunk(decode, index, spare)
            _copy(spare[inside], place)
        return out

    def _decode_chunk(self, decode: Decoder, index: Index, out: np.ndarray) -> None:
        try:
            if decode(index, out):
                return
        except AbsentChunk:
            if not self._fill:
                raise
        except _DAMAGE as error:
            assert self._plain
            raise self._damaged([self._plain.key_of(index)], error) from None
        out[...] = self._array.fill_value or 0

    def _ask(self, array: zarr.Array, start: int, stop: int) -> np.ndarray:
        try:
            rows: Any = array[*[slice(None)] * self._axis, start:stop]
            dtype = self.fields[self._name].dtype
            return np.ascontiguousarray(np.moveaxis(rows, self._axis, 0), dtype)
        except _DAMAGE as error:
            step = (array.shards or array.chunks)[self._axis]
            if len(pieces := aligned_ranges(start, stop, step)) > 1:
                for piece in pieces:  # the one at fault raises, with its own name
                    self._ask(array, *piece)
            raise self._damaged(list(self._keys(start, stop)), error) from None

    def _keys(self, start: int, stop: int) -> Iterator[str]:
        unit = self._array.shards or self._array.chunks
        grid = [range(math.ceil(s / u)) for s, u in zip(self._array.shape, unit, strict=True)]
        grid[self._axis] = range(start // unit[self._axis], math.ceil(stop / unit[self._axis]))
        return map(self._array.metadata.encode_chunk_key, itertools.product(*grid))

    def _listing(self) -> dict[str, dict[str, Any]]:
        if isinstance(store := self._array.store, ZipStore):
            prefix = f"{self._array.path}/".lstrip("/")
            with zipfile.ZipFile(store.path) as archive:
                return {
                    entry.filename.removeprefix(prefix): {
                        "size": entry.file_size,
                        "etag": entry.CRC,
                    }
                    for entry in archive.infolist()
                    if entry.filename.startswith(prefix)
                }
        return listing(self._location)

    def _absent(self, key: str) -> Damaged:
        names = some_of(self.absent_keys() or [key])
        fix = RESTORE
        if not self._ours:
            fix += (
                " If its writer left out chunks that hold only the fill value, set"
                ' data.absent = "fill" (absent="fill" in Python).'
            )
        return Damaged(self._location, f"has absent chunks: {names}. {fix}")

    def _damaged(self, keys: list[str], error: Exception) -> Damaged:
        return Damaged(self._location, f"has a damaged chunk, {some_of(keys)}: {error}. {RESTORE}")


def _pieces(bounds: tuple[int, int], size: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each chunk within `bounds`, the part of it that is, and where that goes."""
    start = bounds[0]
    return [
        (low // size, slice(low % size, low % size + high - low), slice(low - start, high - start))
        for low, high in aligned_ranges(*bounds, size)
    ]


def _copy(source: np.ndarray, place: np.ndarray) -> None:
    """NumPy is slow to loop over a short last axis, so that is copied as one item."""
    if source.ndim > 1 and (size := source.shape[-1] * source.itemsize) <= 256:
        source, place = source.view(f"V{size}"), place.view(f"V{size}")
    place[...] = source
