"""The moments R_j = Ê[1(y = j) z zᵀ] of each class j, and their products.

A row belongs to one class only, so all of them take no more arithmetic than one label's does.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, beside, namespace, to_host
from lofistream.arrays.symmetric import GramSum, Triangle, gram_cost
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.engine.passes import Result, Statistic
from lofistream.features.views import PacksBlock, View
from lofistream.sums.moments import ArraySum

_GRAM_DEPTH = 512
_CALL_TRAFFIC = 5e4  # bytes that take as long to touch as a few array calls do
_TYPICAL_TILE_ROWS = 1024


@dataclass
class _Gathered:
    total: Any = None
    rows: dict[int, Array] = field(default_factory=dict)  # room for each class's, made when needed
    waiting: dict[int, int] = field(default_factory=dict)


class ClassSum(Statistic[Result]):
    """A tile has few rows of each class, and a product of few rows waits for memory. So they are
    gathered, up to `depth` of a class, before they are folded into the total."""

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def fold(self, total: Any, label: int, x: Array) -> Any:
        """The total, which is None at first and may be changed in place, plus rows of a class."""

    @abstractmethod
    def partial(self, total: Any) -> Array: ...

    def add(self, accumulator: _Gathered | None, tile: Tile) -> _Gathered:
        held, depth = accumulator or _Gathered(), self.depth
        for label, x in _by_class(tile):
            if 2 * len(x) > depth:
                held.total = self.fold(held.total, label, x)
                continue
            if label not in held.rows:
                held.rows[label] = namespace(x).empty((depth, x.shape[1]), x.dtype)
            rows, count = held.rows[label], held.waiting.get(label, 0)
            if count + len(x) > depth:
                held.total, count = self.fold(held.total, label, rows[:count]), 0
            rows[count : count + len(x)], held.waiting[label] = x, count + len(x)
        return held

    def seal(self, accumulator: _Gathered) -> Array:
        for label, count in accumulator.waiting.items():
            rows = accumulator.rows.pop(label)[:count]
            accumulator.total = self.fold(accumulator.total, label, rows)
        return self.partial(accumulator.total)

    def gathering_cost(self, x: Field, classes: int) -> Cost:
        calls = min(classes / _TYPICAL_TILE_ROWS, 1)
        return Cost(
            traffic=4 * x.nbytes + calls * _CALL_TRAFFIC,
            scratch=x.nbytes + 24,
            accumulator=classes * self.depth * x.nbytes,
        )


@dataclass(frozen=True)
class ClassFanOut(PacksBlock, ClassSum[Array]):
    """R_j V for each class j, as [class, feature, column]."""

    block: Array
    classes: int
    view: View = View()

    @property
    def depth(self) -> int:
        return _product_depth(self.block.shape[1])

    def fold(self, total: Array | None, label: int, x: Array) -> Array:
        term = _gram_product(self.view, x, self._packed)
        if total is None:  # laid out as the terms are
            total = namespace(x).zeros((self.classes, *term.T.shape))
        total[label] += term.T
        return total

    def partial(self, total: Array) -> Array:
        return namespace(total).stack([self.view.unpack(a.T, self.block.shape[1]) for a in total])

    def finish(self, total: Array, rows: int) -> Array:
        return total / rows

    def cost(self, fields: Fields) -> Cost:
        x, classes = fields["x"], self.classes
        products = _products_cost(self.view, x, classes, *self.block.shape)
        return products + self.gathering_cost(x, classes) + sum_cost(classes * self.block.size)


@dataclass(frozen=True)
class ClassFanIn(ClassSum[Array]):
    """Σ_j R_j V_j, for blocks [class, feature, column]."""

    blocks: Array
    view: View = View()

    @property
    def depth(self) -> int:
        return _product_depth(self.blocks.shape[2])

    @cached_property
    def _packed(self) -> list[Any]:
        return [self.view.pack(block) for block in self.blocks]

    def fold(self, total: Array | None, label: int, x: Array) -> Array:
        term = _gram_product(self.view, x, self._packed[label])
        if total is None:
            return term.astype(np.float64)
        total += term
        return total

    def partial(self, total: Array) -> Array:
        return self.view.unpack(total, self.blocks.shape[2])

    def finish(self, total: Array, rows: int) -> Array:
        return total / rows

    def cost(self, fields: Fields) -> Cost:
        x, (classes, width, columns) = fields["x"], self.blocks.shape
        products = _products_cost(self.view, x, classes, width, columns)
        return products + self.gathering_cost(x, classes) + sum_cost(width * columns)


@dataclass(frozen=True)
class ClassMoments:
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
class ClassQuadratics(ClassSum[ClassMoments]):
    """Each R_j itself."""

    width: int
    classes: int

    @property
    def depth(self) -> int:
        return min(_GRAM_DEPTH, self.width)

    def fold(self, total: dict[int, GramSum] | None, label: int, x: Array) -> dict[int, GramSum]:
        total = total or {}
        if label not in total:
            total[label] = GramSum(x)
        total[label].add(x)
        return total

    def partial(self, total: dict[int, GramSum]) -> Array:
        triangles = None
        while total:  # each class's work space is freed as its sum is copied out
            label, gram = total.popitem()
            values = gram.triangle().values
            if triangles is None:
                triangles = namespace(values).zeros((self.classes, len(values)))
            triangles[label] = values
        return triangles

    def finish(self, total: Array, rows: int) -> ClassMoments:
        return ClassMoments(self.width, total, rows)

    def cost(self, fields: Fields) -> Cost:
        one = gram_cost(self.width, fields["x"].dtype)
        # While a long sum is sealed, a class holds its float64 triangle twice.
        held, partial = self.classes * (one.accumulator + one.partial), self.classes * one.partial
        summing = replace(one, accumulator=held, partial=partial)
        return summing + self.gathering_cost(fields["x"], self.classes)


@dataclass(frozen=True)
class ClassShares(ArraySum):
    """π_j = Ê[1(y = j)]."""

    classes: int

    def term(self, tile: Tile) -> Array:
        return namespace(tile["y"]).bincount(tile["y"].astype(np.int64), minlength=self.classes)

    def cost(self, fields: Fields) -> Cost:
        return Cost(traffic=32, scratch=8) + sum_cost(self.classes)


@dataclass(frozen=True)
class ClassLinears(Statistic[Array]):
    """Ê[1(y = j) z] as [class, feature], summed in float64."""

    classes: int

    def add(self, accumulator: Array | None, tile: Tile) -> Array:
        xp, width = namespace(tile["x"]), tile.flat().shape[1]
        total = xp.zeros((self.classes, width)) if accumulator is None else accumulator
        for label, x in _by_class(tile):
            total[label] += x.sum(axis=0, dtype=np.float64)
        return total

    def finish(self, total: Array, rows: int) -> Array:
        return total / rows

    def cost(self, fields: Fields) -> Cost:
        x, calls = fields["x"], min(self.classes / _TYPICAL_TILE_ROWS, 1)
        moved = Cost(traffic=4 * x.nbytes + calls * _CALL_TRAFFIC, scratch=x.nbytes + 24)
        return moved + sum_cost(self.classes * x.width)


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


def _product_depth(columns: int) -> int:
    """In float32, these rows take as much room as a class's float64 product."""
    return max(2 * columns, 16)


def _products_cost(view: View, x: Field, classes: int, width: int, columns: int) -> Cost:
    product = view.product_cost(x, columns)
    folds = min(classes / _TYPICAL_TILE_ROWS, 1 / _product_depth(columns))  # for each row
    packed = classes * product.accumulator
    folding = Cost(traffic=folds * (4 * _CALL_TRAFFIC + 24 * width * columns), accumulator=packed)
    return product + product + folding
