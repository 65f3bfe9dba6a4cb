"""How sums that lie on a GPU pass from task to task."""

from typing import Any

from lofistream.arrays.device import Array, Device, map_arrays, on_gpu, to_device, to_host


class Parcel:
    """A value that stays on its GPU within a process, and goes to another as host arrays.

    Dask's own way of sending a CuPy array needs RMM or Numba, and a GPU at the other end.
    """

    def __init__(self, value: Any, moved: tuple[bool, ...] = ()) -> None:
        self._value, self._moved = value, moved  # for each array, whether it came off a GPU

    def __reduce__(self) -> tuple[Any, ...]:
        moved: list[bool] = []

        def fetch(array: Array) -> Array:
            moved.append(on_gpu(array))
            return to_host(array)

        return Parcel, (map_arrays(fetch, self._value), self._moved or tuple(moved))

    def open(self, device: Device) -> Any:
        """The value. What was on a GPU is on `device`, if it has had to travel."""
        if not any(self._moved):
            return self._value
        moved = iter(self._moved)
        return map_arrays(lambda a: to_device(a, device) if next(moved) else a, self._value)
