"""Features with their strongest directions set apart."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap


@dataclass(frozen=True)
class SplitOff(FeatureMap):
    """With z = x − origin and s = z V, x becomes z − s Vᵀ and then s.

    For orthonormal V that keeps every inner product, so ridge finds the same function. But the
    rounding error of a Gram matrix follows each column's own size, and most columns are now small.
    """

    origin: Array
    strong: Array  # V [feature, direction]

    def __call__(self, tile: Tile) -> Tile:
        z = tile.flat() - self.origin
        along = matmul(z, self.strong)
        z -= matmul(along, self.strong.T)
        return tile.updated(x=namespace(z).concatenate([z, along], axis=1))

    def joined(self, coefficients: Array) -> Array:
        """The coefficients of z that give the same scores as these do of the output."""
        rest, along = coefficients[: len(self.strong)], coefficients[len(self.strong) :]
        return rest + self.strong @ (along - self.strong.T @ rest)

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((sum(self.strong.shape),), self.strong.dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        moved = Cost(traffic=6 * size, scratch=2 * size)
        return product_cost(4 * self.strong.size, self.strong.dtype) + moved
