"""Label transforms: the weights w that a filter puts on each row."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import beside, namespace, to_host
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.user_code import UserFunction

TRANSFORMS = ("raw", "tanh")


@dataclass(frozen=True)
class Weigh(FeatureMap):
    """Adds w = T(y) − offset, as float64 [row, label].

    T is y itself ("raw"), tanh((y − mean)/deviation) ("tanh"), or the user's function of y.
    """

    transform: str | UserFunction = "raw"
    mean: float = 0.0
    deviation: float = 1.0
    offset: float = 0.0

    def __call__(self, tile: Tile) -> Tile:
        w = tile["y"].astype(np.float64)
        if self.transform == "tanh":
            w = namespace(w).tanh((w - self.mean) / self.deviation)
        elif isinstance(self.transform, UserFunction):
            # One value a row, so the user's code may as well have NumPy arrays.
            w = beside(w, self.transform(to_host(w)))
        return tile.updated(w=w.reshape(len(w), -1) - self.offset)

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((before["y"].width,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=32 * before["y"].width, scratch=32 * before["y"].width)
