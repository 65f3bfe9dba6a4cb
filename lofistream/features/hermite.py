"""The exact Hermite lift."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.hermite import Factors, Hermite, Packed
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.features.views import View


@dataclass(frozen=True)
class HermiteLift(View, FeatureMap):
    """All orthonormal Hermite products of one degree. A filter sees them without forming them."""

    inputs: int
    degree: int

    @property
    def width(self) -> int:
        return self._hermite.width

    @property
    def _hermite(self) -> Hermite:
        return Hermite(self.inputs, self.degree)

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(x=self._hermite.features(tile.flat()))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((self.width,), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        return Cost(operations=self.width, traffic=6 * size, scratch=3 * size)

    def feature_count(self, x: Field) -> int:
        return self.width

    def pack(self, block: Array) -> Packed:
        return self._hermite.pack(block)

    def prepare(self, x: Array) -> Factors:
        return self._hermite.factors(x)

    def times(self, rows: Factors, packed: Packed) -> Array:
        return self._hermite.times(rows, packed).T

    def transposed(self, rows: Factors, scores: Array) -> Array:
        return self._hermite.transposed(rows, namespace(scores).ascontiguousarray(scores.T))

    def weighted(self, rows: Factors, weights: Array, packed: Packed) -> Array:
        return self.transposed(rows, weights * self.times(rows, packed))

    def unpack(self, total: Array, columns: int) -> Array:
        return self._hermite.unpack(total, columns)

    def square_norms(self, x: Array) -> Array:
        return self._hermite.square_norms(x)

    def product_cost(self, x: Field, columns: int) -> Cost:
        packed, size = self._hermite.packed_size(columns), x.dtype.itemsize
        scratch = size * self._hermite.scratch_size(columns)
        # Beside the packed block or term, a lane holds the copy that packing or unpacking makes.
        moved = Cost(
            traffic=scratch + columns * x.nbytes / 2, scratch=scratch, accumulator=12 * packed
        )
        return product_cost(2 * packed, x.dtype) + moved
