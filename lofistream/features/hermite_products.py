"""Hermite features of any degree, formed. `HermiteLift` is faster at degrees 2 and 3."""

import math
from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import namespace
from lofistream.arrays.hermite import monomial_count
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap


@dataclass(frozen=True)
class HermiteProducts(FeatureMap):
    """Every product of orthonormal Hermite polynomials of x with this total `degree`."""

    degree: int

    def __call__(self, tile: Tile) -> Tile:
        xp, degrees = namespace(tile["x"]), range(1, self.degree + 1)
        x = xp.ascontiguousarray(tile.flat().T)
        single = [xp.ones_like(x), x]
        for q in degrees[:-1]:
            single.append((x * single[q] - math.sqrt(q) * single[q - 1]) / math.sqrt(q + 1))
        # Ordered by their last input, the products of the first few inputs are a prefix.
        products = [single[0][:1]]
        for q in degrees:
            made, used = xp.empty((monomial_count(len(x), q), len(tile)), x.dtype), 0
            for last in range(len(x)):
                for power in range(1, q + 1):
                    before = products[q - power][: monomial_count(last, q - power)]
                    xp.multiply(before, single[power][last], out=made[used : used + len(before)])
                    used += len(before)
            products.append(made)
        return tile.updated(x=products[-1].T)

    def fields(self, before: Fields) -> Fields:
        x = before["x"]
        return {**before, "x": Field((monomial_count(x.width, self.degree),), x.dtype)}

    def cost(self, before: Fields) -> Cost:
        x = before["x"]
        count = monomial_count(x.width + 1, self.degree) + 3 * self.degree * x.width
        size = count * x.dtype.itemsize
        return Cost(operations=count, traffic=3 * size, scratch=size)
