"""How fast this machine is beside the nominal rates. It scales predicted times, never a plan."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lofistream.arrays.blas_threads import blas_threads
from lofistream.engine import rates
from lofistream.engine.plan import Estimate

_PROBE_SECONDS = 0.05
_SIDE, _VALUES = 512, 2**20  # of a product's matrices, and of a tile
_MOST_THREADS = 8
_PRODUCT_SHARE = 0.85  # of a square product's rate, that a pass's products reach
_WAITING = 1.2  # lanes wait for each other, for Python's lock and for the kernel's pages
_TILE_SECONDS = 0.38e-3  # what `_sweeping` takes where the nominal rates hold


@dataclass(frozen=True)
class Pace:
    """The seconds that one nominal second takes."""

    products: float = 1
    rest: float = 1  # memory-bound loops, reading, writing and Python itself

    def scaled(self, estimate: Estimate) -> Estimate:
        # A caller may have shortened an estimate for what it knows of its own passes.
        nominal = min(estimate.product_seconds, estimate.seconds)
        products = nominal * self.products / _PRODUCT_SHARE
        rest = (estimate.seconds - nominal) * self.rest
        return replace(estimate, seconds=products + rest, product_seconds=products)


NOMINAL = Pace()


@cache
def measured_pace(cores: int) -> Pace:
    """With that many cores busy, as they slow each other. It takes a tenth of a second."""
    threads = min(cores, _MOST_THREADS)
    with blas_threads(1), ThreadPoolExecutor(threads) as pool:
        product, sweep = (
            statistics.mean(pool.map(_typical_seconds, [probe() for _ in range(threads)]))
            for probe in (_multiplying, _sweeping)
        )
    waiting = _WAITING if cores > 1 else 1
    return Pace(product * rates.CORE_FLOPS / (2 * _SIDE**3), waiting * sweep / _TILE_SECONDS)


def _multiplying() -> Callable[[], object]:
    left, right, out = np.ones((3, _SIDE, _SIDE), np.float32)
    return lambda: np.matmul(left, right, out=out)


def _sweeping() -> Callable[[], object]:
    tile, out = np.ones((2, _VALUES), np.float32)
    return lambda: np.multiply(np.subtract(tile, 0.5, out=out), tile, out=out).sum()


def _typical_seconds(probe: Callable[[], object]) -> float:
    """By the thread's own clock, since whatever else runs now may have ended by the run."""
    probe()
    started, count = time.thread_time(), 0
    while (spent := time.thread_time() - started) < _PROBE_SECONDS:
        probe()
        count += 1
    return spent / count
