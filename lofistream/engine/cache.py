"""A lane's cache of tiles."""

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import CACHE_LINE, aligned_empty
from lofistream.arrays.tile import Tile


class Cache:
    """Keeps the first tiles offered until it is full: eviction never hits on a cyclic scan.

    Tiles are copied into one block, which gets huge pages and goes back to the system whole.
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
        xp, start = namespace(array), self._used
        self._used += _padded(array)
        if self._block is None:
            allocate = aligned_empty if xp is np else xp.empty
            self._block = allocate((self._room,), np.dtype(np.uint8))
        kept = self._block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        kept[...] = array
        return kept


def _padded(array: Array) -> int:
    return array.nbytes + -array.nbytes % CACHE_LINE
