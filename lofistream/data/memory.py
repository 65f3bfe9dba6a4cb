"""An array in memory, or anything else that slices like one, as a source."""

import copy
import hashlib

import numpy as np
from array_api_compat import is_cupy_array

from lofistream.arrays.device import Array, device_of, namespace, to_host
from lofistream.arrays.tile import Field, aligned_ranges
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.naming import digest


class MemoryArray(Source):
    """NumPy and CuPy arrays, memory maps, and xarray's lazily indexed variables."""

    def __init__(self, name: str, array: Array) -> None:
        self._name, self._array, self._first = name, array, 0
        self.rows, self.device = len(array), device_of(array)
        self.fields = {name: Field(array.shape[1:], native(array.dtype))}

    def reader(self) -> Reader:
        xp, dtype = namespace(self._array), self.fields[self._name].dtype

        def read(start: int, stop: int) -> dict[str, Array]:
            rows = self._array[start - self._first : stop - self._first]
            return {self._name: xp.ascontiguousarray(rows, dtype)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        array, field = self._array, self.fields[self._name]
        resident = isinstance(array, np.ndarray) or is_cupy_array(array)
        if resident and array.flags.c_contiguous and array.dtype == field.dtype:
            return ReadCost(0, 0)
        return ReadCost(
            field.nbytes / (1e9 if self.device == "cpu" else 5e11), 2 * rows * field.nbytes
        )

    def fingerprint(self) -> str:
        field, read, hashed = self.fields[self._name], self.reader(), hashlib.sha256()
        for start, stop in aligned_ranges(0, self.rows, max(1, 2**24 // field.nbytes)):
            rows = to_host(read(start, stop)[self._name])
            hashed.update(repr(rows.tolist()).encode() if rows.dtype.kind in "OT" else rows)
        return digest(hashed.hexdigest(), field.shape, str(field.dtype))

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._array, part._first = self._array[start - self._first : stop - self._first], start
        return part


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
