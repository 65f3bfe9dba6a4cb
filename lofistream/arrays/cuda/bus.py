"""Copies between the host and a GPU that run beside its kernels rather than between them."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any, Self

import numpy as np

from lofistream.arrays.device import Array, on_gpu, to_host

Arrays = Mapping[str, Array]


class Bus:
    """Host threads, each with a CUDA stream of its own, that copy through pinned memory.

    A copy waits for the kernels that were launched before it was asked for. Those may be writing
    its source, or reading a freed block that has become its destination.
    """

    def __init__(self, threads: int) -> None:
        self._cuda, self._pinned = import_module("cupy").cuda, import_module("cupyx").empty_pinned
        self._own = threading.local()
        self._pool = ThreadPoolExecutor(
            threads, "lofistream-bus", self._begin, (self._cuda.runtime.getDevice(),)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def upload(self, read: Callable[[], Arrays], places: Arrays) -> Future[None]:
        """Fill the contiguous `places`, some of which may be on the host, from `read`."""

        def copy(after: Any) -> None:
            arrays, stream = to_host(read()), self._own.stream
            for name, place in places.items():
                staged = self._pinned(place.shape, place.dtype) if on_gpu(place) else place
                staged[...] = arrays[name]
                if on_gpu(place):
                    stream.wait_event(after)
                    place.set(staged, stream)
                    stream.synchronize()

        return self._pool.submit(copy, self._now())

    def download(self, arrays: Arrays, write: Callable[[Arrays], None]) -> Future[None]:
        """Hand host copies of the contiguous `arrays` to `write`."""

        def fetch(array: Array) -> np.ndarray:
            return array.get(self._own.stream, out=self._pinned(array.shape, array.dtype))

        def copy(after: Any) -> None:
            self._own.stream.wait_event(after)
            write({name: fetch(a) if on_gpu(a) else a for name, a in arrays.items()})

        return self._pool.submit(copy, self._now())

    def _begin(self, device: int) -> None:
        self._cuda.Device(device).use()
        self._own.stream = self._cuda.Stream(non_blocking=True)

    def _now(self) -> Any:
        return self._cuda.get_current_stream().record()
