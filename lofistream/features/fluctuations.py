"""Maps whose sums show how a weighted moment varies from one set of rows to another."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.counter import random_choices
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.features.positions import position_count


def row_choices(tile: Tile, seed: int, copies: int, width: int, count: int) -> Array:
    """Random integers [row, width] below `count`. Each run of `copies` rows shares its own."""
    numbers = namespace(tile["y"]).arange(tile.start, tile.start + len(tile)) // copies
    return random_choices(seed, numbers, width, count)


@dataclass(frozen=True)
class UnitWeights(FeatureMap):
    """w = 1, which makes C into Σ."""

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(w=namespace(tile["x"]).ones((len(tile), 1)))

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((1,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=8, scratch=8)


@dataclass(frozen=True)
class RandomSigns(FeatureMap):
    """Adds "signs": 1, and `draws` random ones. Also "signed": w times each of them, and then 1.

    Each run of `copies` rows shares its signs.
    """

    seed: int
    draws: int
    copies: int = 1

    def __call__(self, tile: Tile) -> Tile:
        xp, dtype = namespace(tile["w"]), tile["x"].dtype
        signs = (2 * row_choices(tile, self.seed, self.copies, self.draws + 1, 2) - 1).astype(dtype)
        signs[:, 0] = 1
        signed = (signs[:, :, None] * tile["w"].astype(dtype)[:, None]).reshape(len(tile), -1)
        return tile.updated(signs=signs, signed=xp.concatenate([signed, signs[:, :1]], axis=1))

    def fields(self, before: Fields) -> Fields:
        count, dtype = self.draws + 1, before["x"].dtype
        signed = Field((count * before["w"].width + 1,), dtype)
        return {**before, "signs": Field((count,), dtype), "signed": signed}

    def cost(self, before: Fields) -> Cost:
        size = 2 * self.fields(before)["signed"].nbytes
        return Cost(traffic=150 * self.draws + 2 * size, scratch=32 * self.draws + size)


@dataclass(frozen=True)
class RowMoments(FeatureMap):
    """Adds "moments": the upper triangle of (x, 1)(x, 1)ᵀ, averaged over any positions."""

    def __call__(self, tile: Tile) -> Tile:
        xp, width = namespace(tile["x"]), tile["x"].shape[-1]
        x = tile["x"].reshape(len(tile), -1, width)
        x = xp.concatenate([x, xp.ones_like(x[..., :1])], axis=2)
        left, right = xp.triu_indices(width + 1)
        if x.shape[1] == 1:  # gathering whole rows of the transpose is several times faster
            columns = xp.ascontiguousarray(x[:, 0].T)
            return tile.updated(moments=(columns[left] * columns[right]).T)
        sums = x.transpose(0, 2, 1) @ x
        return tile.updated(moments=sums[:, left, right] * (1 / x.shape[1]))

    @staticmethod
    def matrices(triangles: np.ndarray) -> np.ndarray:
        side = math.isqrt(2 * triangles.shape[-1])
        matrices, (left, right) = np.empty((len(triangles), side, side)), np.triu_indices(side)
        matrices[:, left, right] = matrices[:, right, left] = triangles
        return matrices

    def fields(self, before: Fields) -> Fields:
        x = before["x"]
        return {**before, "moments": Field((math.comb(x.shape[-1] + 2, 2),), x.dtype)}

    def cost(self, before: Fields) -> Cost:
        x, size = before["x"], self.fields(before)["moments"]
        moved = Cost(traffic=8 * size.nbytes + 2 * x.nbytes, scratch=4 * size.nbytes + 2 * x.nbytes)
        return product_cost(4 * size.width * position_count(x), x.dtype) + moved


@dataclass(frozen=True)
class GroupWeights(FeatureMap):
    """w becomes a set of columns for each of `groups`, which is w in a row's own group and 0 in the
    others; and then a column of 1. Groups are random, and shared by each run of `copies` rows."""

    seed: int
    groups: int
    copies: int = 1

    def __call__(self, tile: Tile) -> Tile:
        xp, w = namespace(tile["w"]), tile["w"]
        member = row_choices(tile, self.seed, self.copies, 1, self.groups) == xp.arange(self.groups)
        grouped = (member[:, :, None] * w[:, None]).reshape(len(w), -1)
        return tile.updated(w=xp.concatenate([grouped, xp.ones_like(w[:, :1])], axis=1))

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((self.groups * before["w"].width + 1,), before["w"].dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["w"].nbytes
        return Cost(traffic=100 + 4 * size, scratch=32 + 3 * size)
