"""Sums of outer products, kept as one triangle."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import add_gram

PANEL_ROWS = 128
# float32 products move into the float64 total after this many rows, which bounds their error.
FLUSH_ROWS = 32_768


@dataclass(frozen=True)
class Triangle:
    """The lower triangle of a symmetric matrix, in panels: panel i is M[top:stop, :stop]."""

    panels: tuple[Array, ...]

    def __add__(self, other: "Triangle") -> "Triangle":
        add = namespace(self.panels[0]).add
        pairs = zip(self.panels, other.panels, strict=True)
        return Triangle(tuple(add(a, b, dtype=np.float64) for a, b in pairs))

    def add_product(self, left: Array, right: Array) -> None:
        """M += left rightᵀ in place, for thin factors whose product is symmetric."""
        for panel in self.panels:
            rows, stop = panel.shape
            panel += left[stop - rows : stop] @ right[:stop].T

    def dense(self, scale: float = 1.0) -> Array:
        """scale·M, with both triangles, in float64."""
        xp = namespace(self.panels[0])
        matrix = xp.empty((self.panels[-1].shape[1],) * 2, np.float64)
        for panel in self.panels:
            rows, stop = panel.shape
            top = stop - rows
            band = xp.multiply(panel, scale, out=matrix[top:stop, :stop], dtype=np.float64)
            matrix[:top, top:stop] = band[:, :top].T
            corner = band[:, top:]
            corner[...] = xp.tril(corner) + xp.tril(corner, -1).T
        return matrix


class GramSum:
    """A running sum of ±rowsᵀrows at half the cost of a general product."""

    def __init__(self, like: Array) -> None:
        self._recent = namespace(like).zeros((like.shape[1],) * 2, like.dtype)
        self._recent_rows = 0
        self._total: list[Array] = []

    def add(self, rows: Array, sign: float = 1.0) -> None:
        if self._recent_rows >= FLUSH_ROWS and rows.dtype != np.float64:
            self._flush()
            self._recent.fill(0)
        if len(rows):
            add_gram(self._recent, rows, sign)
            self._recent_rows += len(rows)

    def triangle(self) -> Triangle:
        """The sum, which ends here. A short float32 sum stays float32: half the bytes to send."""
        if not self._total:
            return Triangle(tuple(panel.copy() for panel in self._panels()))
        self._flush()
        return Triangle(tuple(self._total))

    def _panels(self) -> list[Array]:
        tops = range(0, len(self._recent), PANEL_ROWS)
        return [self._recent[top : top + PANEL_ROWS, : top + PANEL_ROWS] for top in tops]

    def _flush(self) -> None:
        if self._total:
            for total, panel in zip(self._total, self._panels(), strict=True):
                total += panel
        else:
            self._total = [panel.astype(np.float64) for panel in self._panels()]
        self._recent_rows = 0


def gram_cost(width: int, dtype: np.dtype) -> Cost:
    triangle = 4 * width * (width + min(width, PANEL_ROWS))
    return product_cost(width * (width + 1), dtype) + Cost(
        traffic=3 * width * dtype.itemsize,
        scratch=width * dtype.itemsize,
        accumulator=width**2 * dtype.itemsize + triangle,
        partial=triangle,
        result=8 * width**2,
    )
