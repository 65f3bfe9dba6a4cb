"""A lane's cache of tiles."""

import numpy as np

from lofistream.arrays.device import Array, on_gpu
from lofistream.arrays.kernels import CACHE_LINE, aligned_empty
from lofistream.arrays.tile import Tile


class Cache:
    """Keeps the first tiles offered until it is full: eviction never hits on a cyclic scan.

    On the host, tiles are copied into one block, which gets huge pages and goes back to the system
    whole. On a GPU only views are copied, as they would keep the rest of their array alive.
    """

    def __init__(self, room: int) -> None:
        self._room, self._used = room, 0
        self._block: Array = None
        self.tiles: dict[int, Tile] = {}

    def offer(self, tile: Tile) -> None:
        arrays = tile.arrays.values()
        if self._used + sum(map(_padded, arrays)) <= self._room:
            kept = {name: self._copy(array) for name, array in tile.arrays.items()}
            self.tiles[tile.start] = Tile(tile.start, kept)

    def _copy(self, array: Array) -> Array:
        start = self._used
        self._used += _padded(array)
        if on_gpu(array):
            whole = array.base is None or array.base.nbytes == array.nbytes
            return array if whole else array.copy()
        if self._block is None:
            self._block = aligned_empty((self._room,), np.dtype(np.uint8))
        kept = self._block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        kept[...] = array
        return kept


def _padded(array: Array) -> int:
    return array.nbytes + -array.nbytes % CACHE_LINE
