"""Zarr chunks, read so that a lost or damaged one is an error, never a run of zeros."""

import uuid
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore, WrapperStore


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


def strict(array: zarr.Array, *, fill: bool) -> zarr.Array:
    path = zarr.storage.StorePath(StrictStore(array.store, fill), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def codec_names(array: zarr.Array) -> list[str]:
    """The array's codecs, in the order that encodes."""
    metadata: dict[str, Any] = array.metadata.to_dict()
    if array.metadata.zarr_format == 3:
        return [codec["name"] for codec in metadata["codecs"]]
    filters = ["filters"] if metadata["filters"] or metadata["order"] != "C" else []
    return [*filters, "bytes", *(codec.codec_id for codec in array.compressors)]  # type: ignore[union-attr]


class PlainChunks:
    """Local chunks of plain numbers, with or without zstd and a checksum.

    These are coded in the calling thread, straight to their destination: twice the speed of Zarr's
    own way, which makes two more copies and passes every thread's chunks through one loop.
    """

    def __init__(self, array: zarr.Array, codecs: list[str]) -> None:
        self._array, self._codecs = array, codecs
        self._folder = Path(array.store.root, array.path)  # type: ignore[attr-defined]

    @classmethod
    def of(cls, array: zarr.Array) -> "PlainChunks | None":
        if not isinstance(array.store, LocalStore) or array.dtype.kind not in "biuf":
            return None
        first, *rest = codec_names(array)
        endian = getattr(getattr(array.serializer, "endian", None), "value", "little")
        little = np.little_endian and array.dtype.isnative and endian == "little"
        plain = first == "bytes" and rest in ([], ["zstd"], ["crc32c"], ["zstd", "crc32c"])
        return cls(array, rest) if little and plain else None

    def encode(self, index: tuple[int, ...], chunk: np.ndarray) -> None:
        """Store a whole, C-ordered chunk. A repeated task may write it twice, so it is renamed."""
        path = self._folder / self._array.metadata.encode_chunk_key(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded: Any = chunk.reshape(-1).view(np.uint8)
        if "zstd" in self._codecs:
            encoded = numcodecs.Zstd().encode(encoded)
        with (draft := path.with_suffix(f".{uuid.uuid4().hex}.partial")).open("wb") as file:
            file.write(encoded)
            if "crc32c" in self._codecs:
                file.write(numcodecs.CRC32C.checksum(encoded).to_bytes(4, "little"))
        draft.replace(path)

    def decode(self, index: tuple[int, ...], out: np.ndarray) -> None:
        """Fill `out`, which is C-ordered and has the chunk's shape."""
        key = self._array.metadata.encode_chunk_key(index)
        try:
            encoded: Any = (self._folder / key).read_bytes()
        except FileNotFoundError:
            raise AbsentChunk(key) from None
        if not encoded:
            raise ValueError("it is empty")
        if "crc32c" in self._codecs:
            encoded = numcodecs.CRC32C().decode(encoded)
        destination = out.reshape(-1).view(np.uint8)
        if "zstd" in self._codecs:
            if _zstd_size(encoded) == out.nbytes:
                numcodecs.Zstd().decode(encoded, out=destination)
                return
            encoded = numcodecs.Zstd().decode(encoded)
        if len(encoded) != out.nbytes:
            raise ValueError(f"it holds {len(encoded):,} bytes in place of {out.nbytes:,}")
        destination[:] = np.frombuffer(encoded, np.uint8)


def _zstd_size(frame: Any) -> int | None:
    """The decoded size in a frame's header (RFC 8878). Decoding into a larger array is silent."""
    header = bytes(frame[:18]).ljust(18, b"\0")
    flag, single_segment = header[4] >> 6, header[4] >> 5 & 1
    length = (single_segment, 2, 4, 8)[flag]
    start = 6 - single_segment + (0, 1, 2, 4)[header[4] & 3]
    size = int.from_bytes(header[start : start + length], "little")
    return size + (256 if length == 2 else 0) if length else None
