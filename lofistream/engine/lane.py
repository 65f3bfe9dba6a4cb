"""The one data loop: what a task does with its lane."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lofistream.arrays.blas_threads import blas_threads, shared_blas_threads
from lofistream.arrays.device import Array, namespace, to_device, to_host
from lofistream.arrays.tile import Tile, aligned_ranges, even_ranges
from lofistream.data.source import Reader, Source
from lofistream.data.writing import RowWriter
from lofistream.engine.cache import Cache
from lofistream.engine.passes import Pass
from lofistream.engine.plan import Plan
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap, apply_maps


class Lane:
    """A contiguous range of rows, and what a worker remembers of it between passes."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self._decoded, self._mapped = Cache(plan.decoded_cache), Cache(plan.mapped_cache)
        self._checked: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lane, (self._source, self._plan)  # a lane that moves leaves its caches behind

    def sum(
        self,
        maps: tuple[FeatureMap, ...],
        work: Pass,
        rows: tuple[int, int],
        on_rows: Callable[[int], None] | None,
    ) -> list[Any]:
        """The partial sums of `work` over `rows`, on the host."""
        maps, work = to_device((maps, work), self._plan.device)
        writer = RowWriter(work.sink) if work.sink else None
        sums = [None] * len(work.statistics)
        # In the client's own process, the thread that starts a round has set the limit already.
        limit = blas_threads if on_rows else shared_blas_threads
        # An overflow is reported once, from the finished sum.
        with limit(self._plan.blas_threads), np.errstate(over="ignore", invalid="ignore"):
            for tile in self._tiles(maps, rows, work.check_values):
                tile = apply_maps(work.maps, tile)
                sums = [s.add(total, tile) for s, total in zip(work.statistics, sums, strict=True)]
                if writer:
                    writer.add(tile)
                if on_rows:
                    on_rows(len(tile))
                del tile
            return [to_host(s.seal(total)) for s, total in zip(work.statistics, sums, strict=True)]

    def _tiles(
        self, maps: tuple[FeatureMap, ...], rows: tuple[int, int], check: bool
    ) -> Iterator[Tile]:
        read, most = self._source.reader(), self._plan.tile_rows
        for start, stop in aligned_ranges(*rows, self._plan.read_rows):
            firsts = [start + first for first, _ in even_ranges(stop - start, most)]
            if all(first in self._mapped.tiles for first in firsts):
                yield from (self._mapped.tiles[first] for first in firsts)
                continue
            decoded = self._decoded.tiles.get(start) or self._read(read, start, stop, check)
            for piece in decoded.split(most):
                if (tile := self._mapped.tiles.get(piece.start)) is None:
                    tile = apply_maps(maps, piece)
                    self._mapped.offer(tile)
                yield tile
                del tile, piece  # so that two of them are never alive at once
            if start not in self._decoded.tiles and any(
                f not in self._mapped.tiles for f in firsts
            ):
                self._decoded.offer(decoded)
            del decoded

    def _read(self, read: Reader, start: int, stop: int, check: bool) -> Tile:
        tile = Tile(start, to_device(read(start, stop), self._plan.device))
        if check and start not in self._checked:
            for name, array in tile.arrays.items():
                if len(bad := bad_rows(array)):
                    raise InputError(
                        f"NaN or infinity in {self._source.locate(name, start + int(bad[0]))}. "
                        'Correct it, or set data.bad_rows = "drop" in a pipeline.'
                    )
            self._checked.add(start)
        return tile


def bad_rows(array: Array) -> np.ndarray:
    """The rows that hold NaN or infinity."""
    xp = namespace(array)
    # Any such value spoils the sum of squares, which BLAS finds without a temporary array.
    if array.dtype.kind != "f" or (array.itemsize > 2 and xp.isfinite(xp.vdot(array, array))):
        return np.zeros(0, np.int64)
    return to_host(xp.flatnonzero(~xp.isfinite(array).reshape(len(array), -1).all(axis=1)))
