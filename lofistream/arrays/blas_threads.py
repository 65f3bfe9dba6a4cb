"""BLAS thread limits that several threads may hold at once, and that never outlive them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
_limits: list[int] = []
_original: dict[str, int] = {}


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """The limit is process-wide; the newest holder's applies, and the last one restores."""
    with _lock:
        _limits.append(count)
    apply_limit()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(count)
        apply_limit()


def apply_limit() -> None:
    """Also call this after loading a BLAS library, so that a limit in force covers it."""
    with _lock:
        for library in _libraries(len(sys.modules)):
            if _limits:
                _original.setdefault(library.filepath, library.num_threads)
                library.set_num_threads(_limits[-1])
            elif library.filepath in _original:
                library.set_num_threads(_original.pop(library.filepath))


@lru_cache(maxsize=1)
def _libraries(modules_loaded: int) -> list[LibController]:
    """Finding them takes milliseconds, and only an import can add one."""
    return ThreadpoolController().select(user_api="blas").lib_controllers
