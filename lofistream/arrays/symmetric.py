"""Sums of outer products, kept as one triangle."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.kernels import add_gram, gram_zeros

PANEL_ROWS = 128
# float32 products move into the float64 total after this many rows, which bounds their error.
FLUSH_ROWS = 32_768
_FLUSH_ROWS_ON_GPU = 2**17


@dataclass(frozen=True)
class Triangle:
    """The upper triangle of a symmetric M: panels M[top : top + PANEL_ROWS, top:], end to end."""

    width: int
    values: Array

    @staticmethod
    def size(width: int) -> int:
        return sum(min(PANEL_ROWS, left) * left for left in range(width, 0, -PANEL_ROWS))

    @property
    def panels(self) -> list[Array]:
        panels, used = [], 0
        for left in range(self.width, 0, -PANEL_ROWS):
            size = min(PANEL_ROWS, left) * left
            panels.append(self.values[used : used + size].reshape(-1, left))
            used += size
        return panels

    def __add__(self, other: "Triangle") -> "Triangle":
        xp = namespace(self.values)
        return Triangle(self.width, xp.add(self.values, other.values, dtype=np.float64))

    def add_product(self, left: Array, right: Array) -> None:
        """M += left rightᵀ in place, for thin factors whose product is symmetric."""
        for panel in self.panels:
            top = len(left) - panel.shape[1]
            panel += left[top : top + PANEL_ROWS] @ right[top:].T

    def dense(self, scale: float = 1.0) -> Array:
        """scale·M, with both triangles, in float64."""
        xp = namespace(self.values)
        matrix = xp.empty((self.width, self.width), np.float64)
        for index, panel in enumerate(self.panels):
            top, stop = index * PANEL_ROWS, index * PANEL_ROWS + len(panel)
            band = xp.multiply(panel, scale, out=matrix[top:stop, top:], dtype=np.float64)
            corner = band[:, : len(panel)]
            corner[...] = xp.triu(corner) + xp.triu(corner, 1).T
            # Mirror square by square: a transposed copy is fast only while it stays in cache.
            side = self.width if on_gpu(matrix) else PANEL_ROWS
            for left in range(stop, len(matrix), side):
                square = band[:, left - top : left - top + side].copy()
                matrix[left : left + side, top:stop] = square.T
        return matrix


class GramSum:
    """A running sum of weight·row rowᵀ at half the cost of a general product."""

    def __init__(self, like: Array) -> None:
        self._recent = gram_zeros(like)
        self._recent_rows = 0
        self._total: Triangle | None = None

    def add(self, rows: Array, weights: Array | None = None) -> None:
        most = _FLUSH_ROWS_ON_GPU if on_gpu(rows) else FLUSH_ROWS
        if self._recent_rows >= most and rows.dtype != np.float64:
            self._flush(np.dtype(np.float64))
        if len(rows):
            add_gram(self._recent, rows, weights)
            self._recent_rows += len(rows)

    def triangle(self) -> Triangle:
        """The sum, which ends here. A short float32 sum stays float32: half the bytes to send."""
        return self._flush(self._recent.dtype)

    def _flush(self, dtype: np.dtype) -> Triangle:
        width, xp = len(self._recent), namespace(self._recent)
        total = self._total or Triangle(width, xp.empty(Triangle.size(width), dtype))
        for top, panel in zip(range(0, width, PANEL_ROWS), total.panels, strict=True):
            recent = self._recent[top : top + PANEL_ROWS, top:]
            if self._total:
                panel += recent
            else:
                panel[...] = recent
            recent.fill(0)
        self._total = total
        self._recent_rows = 0
        return total


def gram_cost(width: int, dtype: np.dtype) -> Cost:
    triangle = 8 * Triangle.size(width)
    return product_cost(width * (width + 1), dtype) + Cost(
        traffic=3 * width * dtype.itemsize,
        scratch=width * dtype.itemsize,
        accumulator=width * (width + 32) * dtype.itemsize + triangle,
        partial=triangle,
        result=8 * width**2,
    )
