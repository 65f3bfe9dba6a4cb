"""The one data loop: what a task does with its lane."""

from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import Any

import numpy as np

from lofistream.arrays.blas_threads import blas_threads, shared_blas_threads
from lofistream.arrays.cuda.blas import tensor_cores
from lofistream.arrays.cuda.card import trim_pool
from lofistream.arrays.device import to_device
from lofistream.arrays.kernels import bad_rows
from lofistream.arrays.tile import Tile, aligned_ranges, even_ranges
from lofistream.data.places import reaching_stores
from lofistream.data.sink import RowWriter
from lofistream.data.source import Source
from lofistream.engine.cache import Cache
from lofistream.engine.feed import feed
from lofistream.engine.parcel import Parcel
from lofistream.engine.passes import Pass
from lofistream.engine.plan import Plan
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap, apply_maps

# To broadcast over rows shorter than its buffer, NumPy copies them into it. With the default of
# 8,192 values, that makes steps on a few thousand features a third slower.
_BUFFERED_VALUES = 1024


class Lane:
    """A contiguous range of rows, and what a worker remembers of it between passes."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self._decoded, self._mapped = Cache(plan.decoded_cache), Cache(plan.mapped_cache)
        self._checked: set[int] = set()
        self._maps: tuple[FeatureMap, ...] = ()  # as they lie on a GPU

    def __reduce__(self) -> tuple[Any, ...]:
        return Lane, (self._source, self._plan)  # a lane that moves leaves its caches behind

    def sum(
        self,
        maps: tuple[FeatureMap, ...],
        work: Pass,
        rows: tuple[int, int],
        on_rows: Callable[[int], None] | None,
        on_read: Callable[[tuple[int, int] | None], None] | None = None,
    ) -> Parcel:
        """The partial sums of `work` over `rows`, on the lane's device."""
        plan = self._plan
        if plan.device == "cuda":
            trim_pool(plan.slack)
            maps = self._maps = self._maps or to_device(maps, "cuda")
            work = to_device(work, "cuda")
        sums = [None] * len(work.statistics)
        # In the client's own process, the thread that starts a round has set the limit already.
        limit = blas_threads if on_rows else shared_blas_threads
        with (
            limit(plan.blas_threads),
            reaching_stores(),
            np.errstate(over="ignore", invalid="ignore"),  # reported once, from the finished sum
            RowWriter(work.sink, plan.bus_threads) if work.sink else nullcontext() as writer,
            closing(self._tiles(maps, rows, work.check_values, on_read)) as tiles,
        ):
            np.setbufsize(_BUFFERED_VALUES)  # until `errstate` ends
            for tile in tiles:
                tile = apply_maps(work.maps, tile)
                with tensor_cores(work.tensor_cores):
                    sums = [s.add(a, tile) for s, a in zip(work.statistics, sums, strict=True)]
                if writer:
                    writer.add(tile)
                if on_rows:
                    on_rows(len(tile))
                del tile
            return Parcel([s.seal(a) for s, a in zip(work.statistics, sums, strict=True)])

    def _tiles(
        self,
        maps: tuple[FeatureMap, ...],
        rows: tuple[int, int],
        check: bool,
        on_read: Callable[[tuple[int, int] | None], None] | None,
    ) -> Generator[Tile, None, None]:
        most, ranges = self._plan.tile_rows, aligned_ranges(*rows, self._plan.read_rows)

        def mapped(start: int, stop: int) -> list[Tile]:
            """The range's tiles, if all of them are cached."""
            firsts = [start + first for first, _ in even_ranges(stop - start, most)]
            tiles = self._mapped.tiles
            return [tiles[f] for f in firsts] if all(f in tiles for f in firsts) else []

        unread = [r for r in ranges if r[0] not in self._decoded.tiles and not mapped(*r)]
        with closing(feed(self._source, unread, self._plan)) as reads:
            for start, stop in ranges:
                if on_read:
                    on_read((start, stop))
                if cached := mapped(start, stop):
                    yield from cached
                    continue
                decoded = self._decoded.tiles.get(start) or Tile(start, next(reads))
                if check and start not in self._checked:
                    self._check(decoded)
                for piece in decoded.split(most):
                    if (tile := self._mapped.tiles.get(piece.start)) is None:
                        tile = apply_maps(maps, piece)
                        self._mapped.offer(tile)
                    yield tile
                    del tile, piece  # so that two of them are never alive at once
                if start not in self._decoded.tiles and not mapped(start, stop):
                    self._decoded.offer(decoded)
                del decoded
        if on_read:
            on_read(None)

    def _check(self, tile: Tile) -> None:
        for name, array in tile.arrays.items():
            if len(bad := bad_rows(array)):
                raise InputError(
                    f"NaN or infinity in {self._source.locate(name, tile.start + int(bad[0]))}. "
                    'Correct it, or set data.bad_rows = "drop" in a pipeline, or --missing drop '
                    "in ingest."
                )
        self._checked.add(tile.start)
