"""Bringing a lane's rows to its device."""

import threading
from collections import deque
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from lofistream.arrays.cuda.bus import Bus
from lofistream.arrays.device import Array, fits_gpu, library, to_device
from lofistream.arrays.tile import Ranges, aligned_ranges
from lofistream.data.source import Source, Zip, sides
from lofistream.engine.plan import Plan

READS_AHEAD = 2


def feed(source: Source, ranges: Ranges, plan: Plan) -> Generator[dict[str, Array], None, None]:
    """The arrays of each of `ranges`, on the plan's device and in their stored types.

    Close it: left to the garbage collector, it would wait for its threads from within whatever was
    running then, which can deadlock a worker.
    """
    fetched, direct = sides(source, plan.device)
    read = direct.reader() if direct else lambda *_: {}
    with closing(_uploads(fetched, ranges, plan) if fetched else ({} for _ in ranges)) as uploads:
        for rows in ranges:
            yield {**to_device(read(*rows), plan.device), **next(uploads)}


def _uploads(source: Zip, ranges: Ranges, plan: Plan) -> Generator[dict[str, Array], None, None]:
    """Host threads read, decode and copy the pieces of later ranges while this one is used."""
    cupy, own = library("cuda"), threading.local()

    def read(start: int, stop: int) -> dict[str, Array]:
        own.read = getattr(own, "read", None) or source.reader()
        return own.read(start, stop)

    def begin(bus: Bus, start: int, stop: int) -> tuple[dict[str, Array], list[Any]]:
        arrays = {
            name: (cupy if fits_gpu(f.dtype) else np).empty((stop - start, *f.shape), f.dtype)
            for name, f in source.fields.items()
        }
        return arrays, [
            bus.upload(
                partial(read, low, high),
                {name: array[low - start : high - start] for name, array in arrays.items()},
            )
            for low, high in aligned_ranges(start, stop, plan.piece_rows)
        ]

    with Bus(plan.bus_threads) as bus:
        begun = deque(begin(bus, *rows) for rows in ranges[:READS_AHEAD])
        for index in range(READS_AHEAD, len(ranges) + READS_AHEAD):
            begun.extend(begin(bus, *rows) for rows in ranges[index : index + 1])
            arrays, copies = begun.popleft()
            for copy in copies:
                copy.result()
            yield arrays
