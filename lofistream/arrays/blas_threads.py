"""Limits on BLAS's own threads."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be limited)
from threadpoolctl import ThreadpoolController


def blas_threads(count: int) -> AbstractContextManager[Any]:
    """Some libraries take a limit for each thread. OpenBLAS has one for the whole process, which
    only the first thread to set it can change, so set it before starting others, and in them."""
    return _controller().limit(limits=count)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
