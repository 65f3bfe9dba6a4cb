"""Where an array lives. CuPy is imported only when something is sent to a GPU."""

import dataclasses
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from array_api_compat import is_cupy_array

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray
Device: TypeAlias = Literal["cpu", "cuda"]
T = TypeVar("T")


def device_of(array: Array) -> Device:
    return "cuda" if on_gpu(array) else "cpu"


def library(device: Device) -> Any:
    return import_module("cupy") if device == "cuda" else np


def namespace(array: Array) -> Any:
    return library(device_of(array))


def on_gpu(array: Array) -> bool:
    return is_cupy_array(array)


def fits_gpu(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf"


def beside(model: Array, value: T) -> T:
    """The arrays in `value`, on the device of `model`."""
    return to_device(value, device_of(model))


def scipy_module(name: str, array: Array) -> Any:
    """`scipy.<name>`, or its CuPy counterpart for an array on a GPU."""
    return import_module(f"cupyx.scipy.{name}" if on_gpu(array) else f"scipy.{name}")


def map_arrays(function: Callable[[Array], Array], value: Any) -> Any:
    """Rebuild nested dataclasses, tuples, lists and dicts with `function` applied to each array."""
    if isinstance(value, np.ndarray) or on_gpu(value):
        return function(value)
    if isinstance(value, tuple | list):
        return type(value)(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **map_arrays(function, parts))
    return value


def arrays_in(value: Any) -> Iterator[Array]:
    """Those that `map_arrays` would reach."""
    if isinstance(value, np.ndarray) or on_gpu(value):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from arrays_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def array_bytes(value: object) -> int:
    return sum(array.nbytes for array in arrays_in(value))


def to_host(value: T) -> T:
    return map_arrays(lambda array: array.get() if on_gpu(array) else array, value)


def to_device(value: T, device: Device) -> T:
    """Move the numeric arrays in `value`. Text stays on the host."""
    if device == "cpu":
        return to_host(value)
    cupy = import_module("cupy")
    return map_arrays(lambda a: cupy.asarray(a) if fits_gpu(a.dtype) else a, value)
