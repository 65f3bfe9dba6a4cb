"""Arrays that lie in a file as plain bytes: .npy, .npz and IDX."""

import io
import math
import os
import zipfile
from functools import partial

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.files.file_bytes import Bytes, damaged, file_path
from lofistream.data.memory import native
from lofistream.data.named_arrays import Container, Stored
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import InputError
from lofistream.naming import digest

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SWEEP_BYTES = 2**26


class RawArray(Source):
    """An array of `shape` from the byte `offset` on, with its rows along `axis`."""

    def __init__(
        self,
        file: Bytes,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        fortran: bool,
        name: str,
        axis: int,
    ) -> None:
        self._file, self._offset, self._dtype, self._name = file, offset, dtype, name
        self.rows = shape[axis]
        self.fields = {name: Field(shape[:axis] + shape[axis + 1 :], native(dtype))}
        self._fortran, self._axis = fortran, axis
        # As the bytes lie: rows are a stretch of every run.
        stored, at = (shape[::-1], len(shape) - 1 - axis) if fortran else (shape, axis)
        self._outer, self._inner = stored[:at], stored[at + 1 :]
        if math.prod(self._outer) > 1 and not file.seekable:  # every read unpacks the whole file
            self.chunk_rows = max(min(_SWEEP_BYTES // self.fields[name].nbytes, self.rows), 1)

    def reader(self) -> Reader:
        step, runs = math.prod(self._inner) * self._dtype.itemsize, math.prod(self._outer)

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            offsets = (self._offset + (run * self.rows + start) * step for run in range(runs))
            data = b"".join(self._file.spans(offsets, (stop - start) * step))
            if len(data) < runs * (stop - start) * step:
                raise damaged(self._file.where, f"it lacks some of its {self.rows:,} rows")
            if stop == self.rows:
                self._file.finish(self._offset + runs * self.rows * step)
            stored = np.frombuffer(data, self._dtype).reshape(*self._outer, -1, *self._inner)
            rows = np.moveaxis(stored.T if self._fortran else stored, self._axis, 0)
            return {self._name: np.ascontiguousarray(rows, self.fields[self._name].dtype)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields[self._name].nbytes
        sweeps = self.rows / rows if self.chunk_rows > 1 else 1
        return ReadCost(size * sweeps / (2e9 if self._file.seekable else 2e8), 4 * rows * size)

    def fingerprint(self) -> str:
        return digest(self._file.fingerprint(), self._offset, self._axis)

    def locations(self) -> list[str]:
        return [self._file.location]

    def locate(self, name: str, row: int) -> str:
        return f"{self._file.where}, row {row}"


def npy_array(file: Bytes) -> Stored:
    header = io.BytesIO(file.read(0, 2**14))
    try:
        version = np.lib.format.read_magic(header)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
        shape, fortran, dtype = read(header)
    except (ValueError, SyntaxError) as error:
        raise damaged(file.where, error) from None

    def rows_along(name: str, axis: int) -> Source:
        if dtype.hasobject:
            raise InputError(
                f"{file.where} holds pickled Python objects, which can run code and are never "
                "loaded. Save it as numbers or text, with array.astype(float) or .astype(str)."
            )
        return RawArray(file, header.tell(), shape, dtype, fortran, name, axis)

    return Stored(file.where, shape, rows_along)


def npz_arrays(location: str) -> Container:
    try:
        with file_path(location).open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    except zipfile.BadZipFile as error:
        raise damaged(location, error) from None
    return _npy_files(location, {name[:-4]: Bytes(location, name) for name in members})


def npy_folder(folder: str, files: list[str]) -> Container:
    return _npy_files(folder, {name[:-4]: Bytes(os.path.join(folder, name)) for name in files})


def _npy_files(where: str, files: dict[str, Bytes]) -> Container:
    return Container(
        where, lambda: sorted(files), lambda name: npy_array(files[name]) if name in files else None
    )


def is_idx(head: bytes) -> bool:
    return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 0 < head[3] < 9


def idx_array(file: Bytes) -> Stored:
    """A stack of grey images gains its channel axis."""
    if not is_idx(head := file.read(0, 40)) or len(head) < (offset := 4 + 4 * head[3]):
        raise damaged(file.where, "it has no IDX header")
    shape = tuple(np.frombuffer(head[4:offset], ">u4").tolist())
    shape += (1,) * (len(shape) == 3)
    source = partial(RawArray, file, offset, shape, np.dtype(_IDX_TYPES[head[2]]), False)
    return Stored(file.where, shape, source)
