"""Cutting the label's range into slices, and maps that act on a row by its slice."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.data.labels import Labels
from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.base import FeatureMap
from lofistream.features.fluctuations import row_choices
from lofistream.lofi.labelling import constant_label
from lofistream.sums.rows import Collect

MOST_SLICES = 1000
_SAMPLED_ROWS = 2**20
_DOUBLE = np.dtype(np.float64)


def sorted_labels(source: Source, seed: int, runner: Runner) -> np.ndarray:
    """All of them, or a random million."""
    labels = source.only("y")
    if labels.rows > _SAMPLED_ROWS:
        labels = Subset(labels, _SAMPLED_ROWS, seed)
    return np.sort(run_once(Features(labels), Pass((Collect("y"),)), runner)[0].ravel())


def slice_count(labels: Labels, wanted: int) -> int:
    """The most that there will be. Classes have one each."""
    return max(labels.outputs, 2) if labels.classes else wanted


def slice_edges(ordered: np.ndarray, labels: Labels, wanted: int) -> np.ndarray:
    """The lowest label of each slice but the first. Equal labels share a slice."""
    values = np.unique(ordered)
    if len(values) == 1:
        raise constant_label(labels.decode(labels.targets(values)).tolist()[0])
    if len(values) <= slice_count(labels, wanted):
        return values[1:]
    quantiles = ordered[np.arange(1, wanted) * len(ordered) // wanted]
    # A value that fills several slices ends the last of them, so that it has one to itself.
    repeated = quantiles[np.diff(quantiles, prepend=values[0]) == 0]
    following = values[np.searchsorted(values, repeated[repeated < values[-1]], "right")]
    return np.union1d(quantiles[quantiles > values[0]], following)


def slice_shares(ordered: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.r_[0, np.searchsorted(ordered, edges), len(ordered)]) / len(ordered)


def slice_of(y: Array, edges: Array) -> Array:
    return namespace(y).searchsorted(edges, y, side="right")


@dataclass(frozen=True)
class SliceWeights(FeatureMap):
    """Adds w: the row of `table` [slice, column] for each label's slice."""

    edges: Array
    table: Array

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(w=self.table[slice_of(tile["y"], self.edges)])

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field(self.table.shape[1:], _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=200 + 16 * self.table.shape[1], scratch=8 + 8 * self.table.shape[1])


@dataclass(frozen=True)
class SliceNumbers(FeatureMap):
    """y becomes the number of its slice; or, with a `pool` of labels, that of a random one."""

    edges: Array
    pool: Array | None = None
    seed: int = 0
    copies: int = 1  # consecutive rows that are one example

    def __call__(self, tile: Tile) -> Tile:
        if self.pool is not None:
            drawn = row_choices(tile, self.seed, self.copies, 1, len(self.pool))[:, 0]
            return tile.updated(y=slice_of(self.pool, self.edges).astype(_DOUBLE)[drawn])
        return tile.updated(y=slice_of(tile["y"], self.edges).astype(_DOUBLE))

    def fields(self, before: Fields) -> Fields:
        return before

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=300, scratch=64)
