"""The span of a few wide rows. A penalised linear fit lies in it, so n coordinates replace p."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.factorizations import eigh
from lofistream.arrays.tile import Field, aligned_ranges
from lofistream.linalg.ridge import Eigenbasis, eigh_work

_STRIP = 1024  # features that are copied to float64 together


@dataclass(frozen=True)
class RowSpace:
    """The centred rows are Z = U √S Vᵀ, less any direction lost in rounding. V is not formed."""

    rows: Array  # not centred
    mean: Array
    values: Array  # S: the eigenvalues of Z Zᵀ, and of the Gram matrix
    vectors: Array  # U [row, direction]

    @classmethod
    def of(cls, rows: Array) -> "RowSpace":
        xp = namespace(rows)
        products, mean = xp.zeros((len(rows), len(rows))), rows.mean(axis=0, dtype=np.float64)
        for strip in _strips(rows, mean):
            products += strip @ strip.T
        values, vectors = eigh(products)
        known = to_host(values)
        lost = np.count_nonzero(known <= 4 * np.finfo(np.float64).eps * np.linalg.norm(known))
        return cls(rows, mean, values[lost:], vectors[:, lost:])

    @staticmethod
    def nbytes(rows: int, x: Field) -> int:
        """The rows twice while they are joined, strips, and an eigendecomposition."""
        return 2 * rows * x.nbytes + 8 * rows * (3 * _STRIP + 5 * rows)

    @staticmethod
    def work(rows: int, x: Field) -> float:
        """In float32 operations."""
        return 2 * rows**2 * x.width + eigh_work(rows, np.dtype(np.float64))

    @property
    def coordinates(self) -> Array:
        """Z V, as [row, direction]."""
        return self.vectors * self.values**0.5

    def ridge(self, targets: Array) -> Eigenbasis:
        centred = targets - targets.mean(axis=0)
        return Eigenbasis(self.values, self.coordinates.T @ centred, float((centred**2).sum()))

    def widened(self, coefficients: Array) -> Array:
        """V b: from coefficients b of the coordinates to those of the features."""
        duals = self.vectors @ (coefficients / self.values[:, None] ** 0.5)
        parts = [strip.T @ duals for strip in _strips(self.rows, self.mean)]
        return namespace(duals).concatenate(parts)


def _strips(rows: Array, mean: Array) -> Iterator[Array]:
    for start, stop in aligned_ranges(0, len(mean), _STRIP):
        yield rows[:, start:stop] - mean[start:stop]
