"""Maps that draw something for each row, as a pure function of a seed and the row's number.

Each run of `copies` rows, such as an image and its mirror image, shares one draw.
"""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.counter import random_bits, random_choices
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.naming import split_seed


def _row_numbers(tile: Tile, copies: int) -> Array:
    numbers = namespace(tile["y"]).arange(tile.start, tile.start + len(tile), dtype=np.uint64)
    return numbers // np.uint64(copies)


@dataclass(frozen=True)
class HoldOut(FeatureMap):
    """Adds "held", true for about a `share` of the rows, and sets any weights of theirs to zero."""

    seed: int
    share: float
    copies: int = 1

    def __call__(self, tile: Tile) -> Tile:
        keys = random_bits(self.seed, _row_numbers(tile, self.copies))
        held = keys < np.uint64(self.share * 2**64)
        weights = {"w": tile["w"] * ~held[:, None]} if "w" in tile.arrays else {}
        return tile.updated(held=held, **weights)

    def fields(self, before: Fields) -> Fields:
        return {**before, "held": Field((), np.dtype(bool))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=100, scratch=40)


@dataclass(frozen=True)
class Thin(FeatureMap):
    """Keeps a row with chance q = w·Σ_j gains_j x_j², from `least` to 1, and divides its w by q.

    So a weighted sum keeps its mean, while a Gram product skips the rows that matter least.
    """

    seed: int
    gains: Array
    least: float

    def __call__(self, tile: Tile) -> Tile:
        x, w = tile.flat(), tile["w"]
        chances = (w * matmul(x * x, self.gains[:, None])).clip(self.least, 1)
        draws = random_bits(self.seed, _row_numbers(tile, 1)).astype(np.float64) * 2.0**-64
        return tile.updated(w=w / chances * (draws[:, None] < chances))

    def fields(self, before: Fields) -> Fields:
        return before

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=3 * before["x"].nbytes + 200, scratch=before["x"].nbytes + 64)


@dataclass(frozen=True)
class NullWeights(FeatureMap):
    """w becomes many null labellings side by side, and `shifts` are added to their columns.

    The first half are rows of `pool` [row, label]. The rest are the row's own weights, at a random
    side of `centre`: rows of large norm often have large weights, which alone widens the bulk.
    """

    seed: int
    pool: Array
    centre: Array | float  # [label]
    shifts: Array
    copies: int = 1

    def __call__(self, tile: Tile) -> Tile:
        numbers, draws = (
            _row_numbers(tile, self.copies),
            len(self.shifts) // (2 * tile["w"].shape[1]),
        )
        pool = self.pool.reshape(len(self.pool), -1)
        drawn = pool[random_choices(self.seed, numbers, draws, len(pool))]
        signs = 2 * random_choices(split_seed(self.seed, "signs"), numbers, draws, 2) - 1
        flipped = signs[:, :, None] * (tile["w"] - self.centre)[:, None]
        nulls = namespace(drawn).concatenate([drawn, flipped], 1)
        return tile.updated(w=nulls.reshape(len(tile), -1) + self.shifts)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field(self.shifts.shape, np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=150 * len(self.shifts), scratch=32 * len(self.shifts))
