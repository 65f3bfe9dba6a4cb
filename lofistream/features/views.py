"""Views: how a statistic multiplies by the features Z, which need not have been formed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul, square_norms, weighted_product
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.positions import in_slabs


class Joinable(ABC):
    """A lift that costs less together with the projection after it."""

    @abstractmethod
    def projection(self, matrix: Array) -> FeatureMap: ...


@dataclass(frozen=True)
class View(Joinable):
    """Z is x itself. A lift that is also a view takes x to be its input instead.

    A block is `pack`ed once a pass, and a tile's rows are `prepare`d once for both products.
    """

    def feature_count(self, x: Field) -> int:
        return x.width

    def pack(self, block: Array) -> Any:
        return block

    def prepare(self, x: Array) -> Any:
        return x

    def times(self, rows: Any, packed: Any) -> Array:
        """Z V, as [row, column]."""
        return matmul(rows, packed)

    def transposed(self, rows: Any, scores: Array) -> Array:
        """Zᵀ S for scores [row, column], in a form that can be summed and then unpacked."""
        return matmul(scores.T, rows).T

    def weighted(self, rows: Any, weights: Array, packed: Any) -> Array:
        """Zᵀ (weights ⊙ Z V), in the same form, with one column of weights or one for each of V."""
        return weighted_product(rows, weights, packed)

    def unpack(self, total: Array, columns: int) -> Array:
        return total

    def square_norms(self, x: Array) -> Array:
        """‖z‖² for each row."""
        return square_norms(x)

    def product_cost(self, x: Field, columns: int) -> Cost:
        """Of one product, in either direction."""
        # BLAS copies Z into its own layout, which is most of the time for a thin block.
        copying = Cost(traffic=x.nbytes, scratch=columns * x.dtype.itemsize)
        return product_cost(2 * x.width * columns, x.dtype) + copying

    def projection(self, matrix: Array) -> FeatureMap:
        """The map from x to Z @ matrix."""
        return Project(matrix) if type(self) is View else _ViewProject(self, matrix)


class PacksBlock:
    """For a dataclass with these fields: the block as its view takes it, packed once a pass."""

    block: Array
    view: View

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.block)


@dataclass(frozen=True)
class _ViewProject(FeatureMap):
    view: View
    matrix: Array

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.matrix)

    def __call__(self, tile: Tile) -> Tile:
        projected = self.view.times(self.view.prepare(tile.flat()), self._packed)
        return tile.updated(x=namespace(projected).ascontiguousarray(projected))

    def fields(self, before: Fields) -> Fields:
        return Project(self.matrix).fields(before)

    def cost(self, before: Fields) -> Cost:
        return self.view.product_cost(before["x"], self.matrix.shape[1])


def fuse(maps: tuple[FeatureMap, ...]) -> tuple[FeatureMap, ...]:
    """The same maps, with each `Joinable` lift joined to the projection after it, and
    each convolution to the steps that narrow its output."""
    fused: list[FeatureMap] = []
    for feature_map in maps:
        if fused and isinstance(lift := fused[-1], Joinable) and isinstance(feature_map, Project):
            fused[-1] = lift.projection(feature_map.matrix)
        else:
            fused.append(feature_map)
    return in_slabs(tuple(fused))
