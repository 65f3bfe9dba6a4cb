"""Means, variances and covariances, summed about a nearby point so that nothing cancels."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.cuda.fused import column_sums, fused
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.kernels import empty_matrix
from lofistream.arrays.symmetric import GramSum, Triangle, gram_cost
from lofistream.arrays.tile import Fields, Tile, even_ranges
from lofistream.engine.passes import Statistic

_PIECE_VALUES = 2**17  # float64 values that stay in a core's cache


@dataclass(frozen=True)
class Columns:
    """The mean and variance (divisor n) of each column, over `rows` rows."""

    rows: int
    mean: Array
    variance: Array

    def __add__(self, other: "Columns") -> "Columns":
        rows, step = self.rows + other.rows, other.mean - self.mean
        share = other.rows / rows
        variance = (1 - share) * (self.variance + share * step**2) + share * other.variance
        return Columns(rows, self.mean + share * step, variance)


@dataclass(frozen=True)
class Spread(Statistic[Columns]):
    """Each column of the array `name`, in float64. A constant one has variance exactly 0."""

    name: str = "x"

    def add(self, accumulator: Columns | None, tile: Tile) -> Columns:
        values = tile.flat(self.name)
        origin = values[0].astype(np.float64)
        sums, squares = _power_sums(values, origin)
        mean = sums / len(values)
        columns = Columns(len(values), origin + mean, (squares / len(values) - mean**2).clip(0))
        return columns if accumulator is None else accumulator + columns

    def finish(self, total: Columns, rows: int) -> Columns:
        return total

    def cost(self, fields: Fields) -> Cost:
        size = 8 * fields[self.name].width
        held = 24 * size + 8 * _PIECE_VALUES
        return Cost(traffic=size, accumulator=held, partial=2 * size, result=2 * size)


def _power_sums(values: Array, origin: Array) -> tuple[Array, Array]:
    """Σ d and Σ d² in each column, for d = values − origin."""
    if on_gpu(values):
        sums = column_sums("x - origin", values, origin=origin)
        return sums, column_sums("(x - origin) * (x - origin)", values, origin=origin)
    sums, squares = np.zeros_like(origin), np.zeros_like(origin)
    for start, stop in even_ranges(len(values), max(_PIECE_VALUES // len(origin), 16)):
        shifted = values[start:stop].astype(np.float64)
        shifted -= origin
        ones = np.ones(stop - start)
        sums += ones @ shifted
        shifted *= shifted
        squares += ones @ shifted
    return sums, squares


@dataclass(frozen=True)
class Scatter:
    """Σ (v − mean)(v − mean)ᵀ over `rows` rows."""

    rows: int
    mean: Array
    matrix: Array
    offsets: Array  # for each column, what the products summed beyond matrix's diagonal


@dataclass(frozen=True)
class _Shifted:
    """The Gram sum of the rows (1, v − origin): its first row holds their count and their sums."""

    origin: Array
    gram: Triangle
    offsets: Array

    @property
    def sums(self) -> Array:
        return self.gram.panels[0][0].astype(np.float64)


@dataclass(frozen=True)
class Covariance(Statistic[Scatter]):
    """The arrays `names`, side by side as v, with products in `precision`.

    Each lane shifts v by the mean of its first tile, so no pilot pass is needed.
    """

    names: tuple[str, ...]
    precision: str

    def add(
        self, accumulator: tuple[list[Array], GramSum] | None, tile: Tile
    ) -> tuple[list[Array], GramSum]:
        parts = [tile.flat(name) for name in self.names]
        # Rounded to the data's type, so that the subtraction needs no wider one.
        origins = (
            accumulator[0]
            if accumulator
            else [Spread(n).add(None, tile).mean.astype(tile[n].dtype) for n in self.names]
        )
        rows = empty_matrix(len(tile), sum(map(len, origins)) + 1, parts[0], self.precision)
        rows[:, 0], left = 1, 1
        for part, origin in zip(parts, origins, strict=True):
            place, dtype = (
                rows[:, left : left + len(origin)],
                np.result_type(part.dtype, rows.dtype),
            )
            if on_gpu(part):
                fused("x - origin", place, x=part, origin=origin.astype(dtype))
            else:
                np.subtract(part, origin, out=place, dtype=dtype)
            left += len(origin)
        gram = accumulator[1] if accumulator else GramSum(rows)
        gram.add(rows)
        return origins, gram

    def seal(self, accumulator: tuple[list[Array], GramSum]) -> _Shifted:
        origins, gram = accumulator[0], accumulator[1].triangle()
        xp, sums = namespace(origins[0]), gram.panels[0][0].astype(np.float64)
        origin = xp.concatenate([part.astype(np.float64) for part in origins])
        return _Shifted(origin, gram, sums[1:] ** 2 / sums[0])

    def merge(self, first: _Shifted, second: _Shifted) -> _Shifted:
        # Moving the second origin onto the first adds d sᵀ + s dᵀ + n d dᵀ.
        xp = namespace(first.origin)
        step, sums = xp.concatenate([xp.zeros(1), second.origin - first.origin]), second.sums
        gram, half = first.gram + second.gram, sums + sums[0] * step / 2
        gram.add_product(xp.stack([step, half], axis=1), xp.stack([half, step], axis=1))
        return _Shifted(first.origin, gram, first.offsets + second.offsets)

    def finish(self, total: _Shifted, rows: int) -> Scatter:
        sums, matrix = total.sums[1:], total.gram.dense()[1:, 1:]
        for start, stop in even_ranges(len(sums), 1024 if on_gpu(sums) else 32):
            matrix[start:stop] -= sums[start:stop, None] / rows * sums
        return Scatter(rows, total.origin + sums / rows, matrix, total.offsets)

    def cost(self, fields: Fields) -> Cost:
        width = sum(fields[name].width for name in self.names) + 1
        return gram_cost(width, np.dtype(self.precision))
