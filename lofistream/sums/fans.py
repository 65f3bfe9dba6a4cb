"""The moments of vector labels, one for each column of w or for each class, and their products.

A row belongs to one class only, so sums by class take no more arithmetic than those of one label.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, beside, namespace, to_host
from lofistream.arrays.symmetric import GramSum, Triangle, gram_cost
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.views import View
from lofistream.sums.moments import ArraySum

_GATHERED_ROWS = 512  # fewer leave a Gram product waiting for memory
_CALL_TRAFFIC = 2e5  # bytes that take as long to touch as a few array calls do
_TYPICAL_TILE_ROWS = 1024


@dataclass(frozen=True)
class FanOut(ArraySum):
    """C_a V = Ê[w_a z (zᵀV)] for each column a of w, as [label, feature, column]."""

    block: Array
    labels: int
    view: View = View()

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.block)

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        rows, w = self.view.prepare(x), tile["w"].astype(x.dtype)
        scores = w[:, :, None] * self.view.times(rows, self._packed)[:, None]
        return self.view.transposed(rows, scores.reshape(len(x), -1))

    def seal(self, accumulator: Array) -> Array:
        width, columns = self.block.shape
        total = self.view.unpack(accumulator, self.labels * columns)
        return total.reshape(width, self.labels, columns).transpose(1, 0, 2).copy()

    def cost(self, fields: Fields) -> Cost:
        size = self.labels * self.block.size
        return _fan_cost(self.view, fields["x"], self.labels, self.block.shape[1]) + sum_cost(size)


@dataclass(frozen=True)
class FanIn(ArraySum):
    """Σ_a C_a V_a, for blocks [label, feature, column]."""

    blocks: Array
    view: View = View()

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.blocks.transpose(1, 0, 2).reshape(self.blocks.shape[1], -1))

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        rows, w = self.view.prepare(x), tile["w"].astype(x.dtype)
        scores = self.view.times(rows, self._packed).reshape(*w.shape, -1)
        return self.view.transposed(rows, namespace(x).einsum("ra,rac->rc", w, scores))

    def seal(self, accumulator: Array) -> Array:
        return self.view.unpack(accumulator, self.blocks.shape[2])

    def cost(self, fields: Fields) -> Cost:
        labels, width, columns = self.blocks.shape
        held = sum_cost(width * columns) + Cost(accumulator=self.blocks.nbytes)
        return _fan_cost(self.view, fields["x"], labels, columns) + held


@dataclass(frozen=True)
class ClassFanOut(Statistic[Array]):
    """R_j V = Ê[1(y = j) z (zᵀV)] for each class j, as [class, feature, column]."""

    block: Array
    classes: int
    view: View = View()

    @cached_property
    def _packed(self) -> Any:
        return self.view.pack(self.block)

    def add(self, accumulator: Array | None, tile: Tile) -> Array:
        for label, x in _by_class(tile):
            term = _gram_product(self.view, x, self._packed)
            if accumulator is None:
                accumulator = namespace(x).zeros((self.classes, *term.shape))
            accumulator[label] += term
        return accumulator

    def seal(self, accumulator: Array) -> Array:
        columns = self.block.shape[1]
        return namespace(accumulator).stack([self.view.unpack(a, columns) for a in accumulator])

    def finish(self, total: Array, rows: int) -> Array:
        return total / rows

    def cost(self, fields: Fields) -> Cost:
        x, columns = fields["x"], self.block.shape[1]
        unpacking = Cost(accumulator=self.classes * self.view.product_cost(x, columns).accumulator)
        summing = sum_cost(self.classes * self.block.size) + unpacking
        return _class_cost(self.view, x, self.classes, columns) + summing


@dataclass(frozen=True)
class ClassFanIn(ArraySum):
    """Σ_j R_j V_j, for blocks [class, feature, column]."""

    blocks: Array
    view: View = View()

    @cached_property
    def _packed(self) -> list[Any]:
        return [self.view.pack(block) for block in self.blocks]

    def term(self, tile: Tile) -> Array:
        return sum(_gram_product(self.view, x, self._packed[j]) for j, x in _by_class(tile))

    def seal(self, accumulator: Array) -> Array:
        return self.view.unpack(accumulator, self.blocks.shape[2])

    def cost(self, fields: Fields) -> Cost:
        x, (classes, width, columns) = fields["x"], self.blocks.shape
        packed = Cost(accumulator=classes * self.view.product_cost(x, columns).accumulator)
        return _class_cost(self.view, x, classes, columns) + sum_cost(2 * width * columns) + packed


@dataclass(frozen=True)
class ClassSums:
    """Σ z zᵀ over the rows of each class, of `rows` rows in all."""

    width: int
    triangles: Array  # [class, entry]
    rows: int

    def moment(self, label: int) -> Array:
        """R_j = Ê[1(y = j) z zᵀ]."""
        return Triangle(self.width, self.triangles[label]).dense(1 / self.rows)

    def pooled(self) -> Array:
        """Σ_j R_j = Ê[z zᵀ]."""
        return Triangle(self.width, self.triangles.sum(0, dtype=np.float64)).dense(1 / self.rows)


@dataclass(frozen=True)
class ClassQuadratics(Statistic[ClassSums]):
    """R_j = Ê[1(y = j) z zᵀ] for each class j."""

    width: int
    classes: int

    def add(self, accumulator: dict[int, "_Gathering"] | None, tile: Tile) -> Any:
        accumulator = accumulator or {}
        for label, x in _by_class(tile):
            if label not in accumulator:
                accumulator[label] = _Gathering(x, self._depth)
            accumulator[label].add(x)
        return accumulator

    def seal(self, accumulator: dict[int, "_Gathering"]) -> Array:
        triangles = None
        while accumulator:  # each class's work space is freed as its sum is copied out
            label, gathering = accumulator.popitem()
            values = gathering.triangle().values
            if triangles is None:
                triangles = namespace(values).zeros((self.classes, len(values)))
            triangles[label] = values
        return triangles

    def finish(self, total: Array, rows: int) -> ClassSums:
        return ClassSums(self.width, total, rows)

    def cost(self, fields: Fields) -> Cost:
        x = fields["x"]
        one = gram_cost(self.width, x.dtype)
        # Until a long sum has been sealed, a class holds its float64 triangle twice.
        each = one.accumulator + one.partial + self._depth * x.nbytes
        return Cost(
            operations=one.operations,
            work=one.work,
            traffic=one.traffic + x.nbytes + _calls_a_row(self.classes) * _CALL_TRAFFIC / 4,
            scratch=one.scratch + 24,
            accumulator=self.classes * each,
            partial=self.classes * one.partial,
            result=one.partial,
        )

    @property
    def _depth(self) -> int:
        return min(_GATHERED_ROWS, self.width)


class _Gathering:
    """A Gram sum that waits for `depth` rows, since a tile has few of each class."""

    def __init__(self, like: Array, depth: int) -> None:
        self._gram, self._waiting = GramSum(like), 0
        self._rows = namespace(like).empty((depth, like.shape[1]), like.dtype)

    def add(self, rows: Array) -> None:
        if len(rows) >= len(self._rows):
            self._gram.add(rows)
            return
        if self._waiting + len(rows) > len(self._rows):
            self._flush()
        self._rows[self._waiting : self._waiting + len(rows)] = rows
        self._waiting += len(rows)

    def triangle(self) -> Triangle:
        self._flush()
        return self._gram.triangle()

    def _flush(self) -> None:
        self._gram.add(self._rows[: self._waiting])
        self._waiting = 0


def _by_class(tile: Tile) -> Iterator[tuple[int, Array]]:
    """The index of each class in the tile, and its rows of x."""
    x, labels = tile.flat(), to_host(tile["y"]).astype(np.uint16)  # which sorts in linear time
    if (labels[1:] < labels[:-1]).any():
        x = x[beside(x, np.argsort(labels, kind="stable"))]
    start = 0
    for label, count in enumerate(np.bincount(labels).tolist()):
        if count:
            yield label, x[start : start + count]
        start += count


def _gram_product(view: View, x: Array, packed: Any) -> Array:
    rows = view.prepare(x)
    return view.transposed(rows, view.times(rows, packed))


def _fan_cost(view: View, x: Field, labels: int, columns: int) -> Cost:
    scores = labels * columns * x.dtype.itemsize
    products = view.product_cost(x, columns) + view.product_cost(x, labels * columns)
    return products + Cost(traffic=2 * scores, scratch=scores)


def _class_cost(view: View, x: Field, classes: int, columns: int) -> Cost:
    product, block = view.product_cost(x, columns), view.feature_count(x) * columns
    each_call = _CALL_TRAFFIC + 24 * block
    sorting = Cost(traffic=2 * x.nbytes + _calls_a_row(classes) * each_call, scratch=x.nbytes + 24)
    return product + product + sorting


def _calls_a_row(classes: int) -> float:
    return min(classes / _TYPICAL_TILE_ROWS, 1)
