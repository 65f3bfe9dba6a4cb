"""HDF5 and NetCDF files, through h5py and xarray."""

import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.files.file_bytes import damaged, file_path, stamp
from lofistream.data.memory import native
from lofistream.data.named_arrays import PACKING, Container, Stored
from lofistream.data.places import is_url
from lofistream.data.reading import optional_library
from lofistream.data.source import LIBRARY_BYTES, ReadCost, Reader, Source
from lofistream.errors import InputError
from lofistream.naming import digest

_NETCDF_LOCK = threading.Lock()  # its library cannot even open two files at once


class _Sliced(Source):
    """The file is opened for each read: handles do not travel between processes, and one that
    stayed open would keep the user from writing to the file."""

    def __init__(
        self, location: str, stored: str, layout: tuple[Any, Any, Any], name: str, axis: int
    ) -> None:
        self._location, self._stored, self._name, self._axis = location, stored, name, axis
        shape, dtype, chunks = layout
        dtype = np.dtypes.StringDType() if dtype.kind == "O" else native(dtype)
        self.rows, self.chunk_rows = shape[axis], min(chunks[axis], shape[axis]) if chunks else 1
        self.fields = {name: Field(shape[:axis] + shape[axis + 1 :], dtype)}
        self._chunk_bytes = Field(chunks or (), dtype).nbytes

    @abstractmethod
    def _slice(self, index: tuple[slice, ...]) -> np.ndarray: ...

    def reader(self) -> Reader:
        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            with _naming_damage(f"{self._location}/{self._stored}"):
                stored = self._slice((*[slice(None)] * self._axis, slice(start, stop)))
            rows = np.moveaxis(stored, self._axis, 0)
            return {self._name: np.ascontiguousarray(rows, self.fields[self._name].dtype)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields[self._name].nbytes
        seconds = size / 4e8 * max(1, self.chunk_rows / rows)
        return ReadCost(seconds, LIBRARY_BYTES + 3 * rows * size + 3 * self._chunk_bytes)

    def fingerprint(self) -> str:
        return digest(stamp(self._location), self._stored, self._axis)

    def locations(self) -> list[str]:
        return [self._location]

    def locate(self, name: str, row: int) -> str:
        return f"{self._location}/{self._stored}, row {row}"


class _Hdf5Array(_Sliced):
    def _slice(self, index: tuple[slice, ...]) -> np.ndarray:
        with _hdf5(self._location) as file:
            array = file[self._stored]
            return (array.asstr() if array.dtype.kind == "O" else array)[index]


class _NetcdfArray(_Sliced):
    def __init__(self, others: list[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._others = others  # the file's other variables, whose indexes would be loaded

    def _slice(self, index: tuple[slice, ...]) -> np.ndarray:
        with _netcdf(self._location, self._others) as dataset:
            return dataset.variables[self._stored][index].to_numpy()


def hdf5_arrays(location: str) -> Container:
    """An array inside a group is named by its path, as train/images."""
    h5py, arrays = optional_library("h5py", "hdf5", location), {}

    def add(name: str, array: Any) -> None:
        if not isinstance(array, h5py.Dataset) or array.shape is None:
            return
        if array.dtype.kind == "O" and not h5py.check_string_dtype(array.dtype):
            return
        source = partial(_Hdf5Array, location, name, (array.shape, array.dtype, array.chunks))
        scales = (axis.label or (axis[0].name.lstrip("/") if axis else None) for axis in array.dims)
        packing = {key: np.squeeze(array.attrs[key])[()] for key in PACKING if key in array.attrs}
        arrays[name] = Stored(f"{location}/{name}", array.shape, source, tuple(scales), packing)

    with _naming_damage(location), _hdf5(location) as file:
        file.visititems(add)
    return Container(location, lambda: sorted(arrays), lambda name: arrays.get(name.lstrip("/")))


def netcdf_arrays(location: str) -> Container:
    optional_library("netCDF4", "netcdf", location)
    if is_url(location):
        raise InputError(f"NetCDF files are read from a file system only. Copy {location} to one.")
    with _naming_damage(location), _netcdf(location, []) as dataset:
        variables = {str(name): variable for name, variable in dataset.variables.items()}
    arrays = {}
    for name, v in variables.items():
        layout = v.shape, v.dtype, v.encoding.get("chunksizes")
        source = partial(_NetcdfArray, list(variables.keys() - {name}), location, name, layout)
        arrays[name] = Stored(
            f"{location}/{name}", v.shape, source, tuple(map(str, v.dims)), v.attrs
        )
    return Container.of(location, arrays)


@contextmanager
def _netcdf(location: str, dropped: list[str]) -> Iterator[Any]:
    import xarray

    raw: dict[str, Any] = dict.fromkeys(
        ("mask_and_scale", "decode_times", "decode_timedelta"), False
    )
    with (
        _NETCDF_LOCK,
        xarray.open_dataset(location, engine="netcdf4", drop_variables=dropped, **raw) as dataset,
    ):
        yield dataset


@contextmanager
def _hdf5(location: str) -> Iterator[Any]:
    import h5py

    if not is_url(location):
        with h5py.File(location, "r", locking="best-effort") as file:
            yield file
        return
    with file_path(location).open("rb") as remote, h5py.File(remote, "r") as file:
        yield file


@contextmanager
def _naming_damage(where: str) -> Iterator[None]:
    try:
        yield
    except (PermissionError, BlockingIOError):
        raise
    except (OSError, RuntimeError, UnicodeError) as error:
        raise damaged(where, error) from None
