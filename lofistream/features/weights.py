"""Label transforms: the weights w that a filter puts on each row."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, beside, namespace, to_host
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.user_code import UserFunction

TRANSFORMS = ("raw", "tanh", "learned")


@dataclass(frozen=True)
class Table:
    """A step function of the label: one of `values` for each slice between the `edges`."""

    edges: Array
    values: Array


Transform = str | UserFunction | Table


@dataclass(frozen=True)
class Weigh(FeatureMap):
    """Adds w = (T(y) − offset) @ mixing, as float64 [row, label].

    T is y itself ("raw"), tanh((y − mean)/deviation) ("tanh"), a table, or the user's function.
    Vector labels have a mean, deviation and offset for each column.
    """

    transform: Transform = "raw"
    mean: Array | float = 0.0
    deviation: Array | float = 1.0
    offset: Array | float = 0.0
    mixing: Array | None = None

    def __call__(self, tile: Tile) -> Tile:
        w = tile["y"].astype(np.float64)
        if self.transform == "tanh":
            w = namespace(w).tanh((w - self.mean) / self.deviation)
        elif isinstance(table := self.transform, Table):
            w = table.values[namespace(w).searchsorted(table.edges, w, side="right")]
        elif isinstance(self.transform, UserFunction):
            # One value a row, so the user's code may as well have NumPy arrays.
            w = beside(w, self.transform(to_host(w)))
        w = w.reshape(len(w), -1) - self.offset
        return tile.updated(w=w if self.mixing is None else w @ self.mixing)

    def fields(self, before: Fields) -> Fields:
        width = before["y"].width if self.mixing is None else self.mixing.shape[1]
        return {**before, "w": Field((width,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=32 * before["y"].width, scratch=32 * before["y"].width)


@dataclass(frozen=True)
class ClassWeights(FeatureMap):
    """w becomes (1(y = j) − offsets_j)·gains_j, with a column for each class j."""

    offsets: Array
    gains: Array

    def __call__(self, tile: Tile) -> Tile:
        w = (tile["y"][:, None] == namespace(self.gains).arange(len(self.gains))) - self.offsets
        w *= self.gains
        return tile.updated(w=w)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field(self.gains.shape, np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=32 * len(self.gains), scratch=17 * len(self.gains))
