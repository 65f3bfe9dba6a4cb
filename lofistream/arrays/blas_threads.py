"""The BLAS that is loaded: limits on its own threads, and the kernels that it has."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be limited)
from threadpoolctl import ThreadpoolController


def blas_threads(count: int) -> AbstractContextManager[Any]:
    """Some libraries take a limit for each thread. OpenBLAS has one for the whole process, which
    only the first thread to set it can change, so set it before starting others, and in them."""
    return _controller().limit(limits=count)


def shared_blas_threads(count: int) -> AbstractContextManager[None]:
    """For tasks that overlap in one process: the limit lasts until the last of them ends."""
    return _SHARED.hold(count)


class _SharedLimit:
    """A thread of its own sets and restores the limit, since any task's thread may end first."""

    def __init__(self) -> None:
        self._keeper = ThreadPoolExecutor(1, "lofistream-blas")
        self._lock, self._limit, self._holders = threading.Lock(), ExitStack(), 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._keeper.submit(lambda: self._limit.enter_context(blas_threads(count))).result()
            self._holders += 1
        try:
            with blas_threads(count):
                yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._keeper.submit(self._limit.close).result()


_SHARED = _SharedLimit()


@cache
def has_small_kernels() -> bool:
    """Whether BLAS is OpenBLAS with AVX-512. With AVX2, small products are a quarter slower."""
    kernels = {library.get("architecture") for library in _controller().info()}
    return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
