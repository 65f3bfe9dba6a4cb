"""Polynomial features, for a readout on a few inputs."""

import math
from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import namespace
from lofistream.arrays.hermite import raise_degree
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap


@dataclass(frozen=True)
class Polynomial(FeatureMap):
    """Every monomial of degree k = 1 to `degree`, over the root mean square of a Gaussian's xᵏ."""

    degree: int

    def __call__(self, tile: Tile) -> Tile:
        xp = namespace(tile["x"])
        powers = [xp.ascontiguousarray(tile.flat().T)]
        for degree in range(2, self.degree + 1):
            powers.append(raise_degree(powers[-1], powers[0] / math.sqrt(2 * degree - 1), degree))
        return tile.updated(x=xp.ascontiguousarray(xp.concatenate(powers).T))

    def fields(self, before: Fields) -> Fields:
        width = math.comb(before["x"].width + self.degree, self.degree) - 1
        return {**before, "x": Field((width,), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        return Cost(traffic=8 * size, scratch=3 * size)
