"""Zarr chunks, read so that a lost or damaged one is an error, never a run of zeros."""

import math
import operator
import os
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.codec import BytesBytesCodec
from zarr.abc.store import ByteRequest
from zarr.codecs import ShardingCodec
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore, WrapperStore

from lofistream.data.places import new_file

Index = tuple[int, ...]  # of a chunk or a shard, along each axis
Decoder = Callable[[Index, np.ndarray], bool]
_CODECS = {"zstd": numcodecs.Zstd(level=1), "blosc": numcodecs.Blosc()}
_USUAL_INDEX = ["bytes", "crc32c", "end"]  # a shard's: its codecs, and where it lies
_LEFT_OUT = 2**64 - 1  # in a shard's index
_REMEMBERED_SHARDS = 64


class AbsentChunk(LookupError):
    """Carries the key of a chunk or shard that is missing."""


class StrictStore(WrapperStore[Any]):
    """Zarr reads a missing chunk, and on some versions an empty shard, as fill values."""

    def __init__(self, store: Any, fill: bool) -> None:
        super().__init__(store)
        self._fill = fill

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        value = await self._store.get(key, prototype, byte_range)
        if value is None and not self._fill:
            raise AbsentChunk(key)
        if value is not None and not len(value):
            raise ValueError("it is empty")
        return value


@dataclass(frozen=True)
class _BloscCheck(BytesBytesCodec):
    """Sees each chunk before blosc does, in Zarr's format 3."""

    is_fixed_size = False

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: Any) -> Buffer:
        _blosc_size(chunk_data.as_numpy_array())
        return chunk_data

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


class _CheckedBlosc(numcodecs.Blosc):
    """The same for format 2, which has room for only one compressor."""

    def decode(self, buf: Any, out: Any = None) -> Any:
        _blosc_size(np.frombuffer(buf, np.uint8))
        return super().decode(buf, out)


def strict(array: zarr.Array, *, fill: bool) -> zarr.Array:
    """The same array, for Zarr to read. Absent, empty and cut chunks raise."""
    metadata: Any = array.metadata
    if metadata.zarr_format == 3:
        metadata = _checking_blosc(metadata)
    elif isinstance(metadata.compressor, numcodecs.Blosc):
        metadata = replace(metadata, compressor=_CheckedBlosc())
    path = zarr.storage.StorePath(StrictStore(array.store, fill), array.path)
    return zarr.Array(zarr.AsyncArray(metadata, path))


def _checking_blosc(owner: Any) -> Any:
    """`owner` is an array's metadata, or the codec of its shards."""
    codecs = []
    for codec in owner.codecs:
        codecs.append(_checking_blosc(codec) if isinstance(codec, ShardingCodec) else codec)
        if type(codec).__name__.startswith("Blosc"):  # Zarr's own, or its wrapper of numcodecs'
            codecs.append(_BloscCheck())
    return replace(owner, codecs=codecs)


def codec_names(array: zarr.Array) -> list[str]:
    """The array's codecs, in the order that encodes. With shards, those of the chunks inside."""
    metadata: dict[str, Any] = array.metadata.to_dict()
    if array.metadata.zarr_format == 3:
        return _names((_sharding(array) if array.shards else metadata)["codecs"])
    filters = ["filters"] if metadata["filters"] or metadata["order"] != "C" else []
    return [*filters, "bytes", *(codec.codec_id for codec in array.compressors)]  # type: ignore[union-attr]


def _sharding(array: zarr.Array) -> dict[str, Any]:
    metadata: dict[str, Any] = array.metadata.to_dict()
    return metadata["codecs"][0]["configuration"]


def _names(codecs: Iterable[dict[str, Any]]) -> list[str]:
    """With "bytes" only where they are in this machine's order."""
    return [
        "swapped" if codec.get("configuration", {}).get("endian") == "big" else codec["name"]
        for codec in codecs
    ]


@dataclass(frozen=True)
class PlainChunks:
    """Local chunks of plain numbers, with or without shards, zstd or blosc, and a checksum.

    These are coded in the calling thread, straight to their destination. Zarr's own way makes two
    more copies, and passes every thread's chunks through one loop.
    """

    folder: str
    key: Callable[[Index], str]  # of a stored object
    compressor: str | None
    checksum: bool
    chunks_in_shard: Index | None  # along each axis

    @classmethod
    def of(cls, array: zarr.Array) -> "PlainChunks | None":
        numbers = array.dtype.kind in "biuf" and array.dtype.isnative and np.little_endian
        if not (isinstance(array.store, LocalStore) and numbers):
            return None
        names, counts = codec_names(array), None
        if array.shards:
            shard = _sharding(array)
            if [*_names(shard["index_codecs"]), shard["index_location"]] != _USUAL_INDEX:
                return None
            counts = tuple(map(operator.floordiv, array.shards, array.chunks))
        checksum = names[-1] == "crc32c"
        if names[: len(names) - checksum] not in (["bytes"], ["bytes", "zstd"], ["bytes", "blosc"]):
            return None
        compressor = names[1] if len(names) - checksum > 1 else None
        folder = str(Path(array.store.root, array.path))
        return cls(folder, array.metadata.encode_chunk_key, compressor, checksum, counts)

    def key_of(self, chunk: Index) -> str:
        """Of the object that holds a chunk."""
        counts = self.chunks_in_shard
        return self.key(tuple(map(operator.floordiv, chunk, counts)) if counts else chunk)

    def encode(self, index: Index, rows: np.ndarray) -> None:
        """Store a whole, C-ordered object of ours, which has checksums and splits only rows."""
        extents = []
        with new_file(Path(self.folder, self.key(index))) as file:
            for chunk in np.split(rows, self.chunks_in_shard[0] if self.chunks_in_shard else 1):
                content: Any = chunk.reshape(-1).view(np.uint8)
                if self.compressor:
                    content = _CODECS[self.compressor].encode(content)
                extents.append((file.tell(), len(content) + 4))
                file.writelines([content, _checksum(content)])
            if self.chunks_in_shard:
                content = np.array(extents, "<u8").tobytes()
                file.writelines([content, _checksum(content)])

    def decoder(self) -> Decoder:
        """A function that fills a C-ordered array with a chunk, for one thread. It returns false
        if the chunk's shard lists it as holding only the fill value."""
        extents = lru_cache(_REMEMBERED_SHARDS)(self._extents)

        def decode(chunk: Index, out: np.ndarray) -> bool:
            key = self.key_of(chunk)
            try:
                with open(f"{self.folder}/{key}", "rb", buffering=0) as file:
                    if counts := self.chunks_in_shard:
                        start, size = extents(key)[tuple(map(operator.mod, chunk, counts))].tolist()
                        if start == size == _LEFT_OUT:
                            return False
                        file.seek(start)
                    else:
                        size = os.fstat(file.fileno()).st_size
                    self._fill(out.reshape(-1).view(np.uint8), file, size)
            except FileNotFoundError:
                raise AbsentChunk(key) from None
            return True

        return decode

    def _fill(self, out: np.ndarray, file: FileIO, size: int) -> None:
        if not size:
            raise ValueError("it is empty")
        size -= 4 * self.checksum
        if not self.compressor and size != len(out):
            raise _wrong_size(size, out)
        content = np.empty(max(size, 0), np.uint8) if self.compressor else out
        _read_into(content, file)
        if self.checksum and file.read(4) != _checksum(content):
            raise ValueError("its checksum does not match")
        if not self.compressor:
            return
        # Decoding into an array that is too large is silent, so the header must give the size.
        codec = _CODECS[self.compressor]
        stated = _zstd_size(content) if self.compressor == "zstd" else _blosc_size(content)
        if stated == len(out):
            codec.decode(content, out=out)
        elif len(decoded := codec.decode(content)) == len(out):
            out[:] = np.frombuffer(decoded, np.uint8)
        else:
            raise _wrong_size(len(decoded), out)

    def _extents(self, key: str) -> np.ndarray:
        """A shard's index: where each of its chunks starts, and its size."""
        assert self.chunks_in_shard
        size = 16 * math.prod(self.chunks_in_shard)
        with open(f"{self.folder}/{key}", "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - size - 4, 0))
            content = file.read()
        if content[size:] != _checksum(content[:size]):
            raise ValueError("its index is cut short or spoilt" if content else "it is empty")
        return np.frombuffer(content[:size], "<u8").reshape(*self.chunks_in_shard, 2)


def _read_into(out: np.ndarray, file: FileIO) -> None:
    """One call may read less than it is asked for: on Linux, 2 GB at most."""
    while len(out):
        if not (count := file.readinto(out.data)):
            raise ValueError("it is cut short")
        out = out[count:]


def _checksum(content: Any) -> bytes:
    return numcodecs.CRC32C.checksum(content).to_bytes(4, "little")


def _wrong_size(size: int, out: np.ndarray) -> ValueError:
    return ValueError(f"it holds {size:,} bytes in place of {len(out):,}")


def _header(content: np.ndarray) -> bytes:
    return content[:18].tobytes().ljust(18, b"\0")


def _blosc_size(content: np.ndarray) -> int:
    """The decoded size. Blosc trusts its header, and would read past a chunk that is cut short."""
    decoded, _, encoded = struct.unpack_from("<III", _header(content), 4)
    if len(content) < max(encoded, 16):
        raise ValueError("it is cut short")
    return decoded


def _zstd_size(content: np.ndarray) -> int | None:
    """The decoded size, if the frame states it (RFC 8878)."""
    header = _header(content)
    flag, single_segment = header[4] >> 6, header[4] >> 5 & 1
    length = (single_segment, 2, 4, 8)[flag]
    start = 6 - single_segment + (0, 1, 2, 4)[header[4] & 3]
    size = int.from_bytes(header[start : start + length], "little")
    return size + (256 if length == 2 else 0) if length else None
