"""Inverses of a shifted Gram matrix, V -> (G + shift)⁻¹ V: from G itself, or from a sketch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lofistream.arrays.device import Array, namespace, scipy_module, to_host
from lofistream.arrays.factorizations import cholesky_in_place, eigh
from lofistream.linalg.operator import BelowRounding

Inverse: TypeAlias = Callable[[Array], Array]


def cholesky_inverse(gram: Array, shift: float, dtype: np.dtype) -> Inverse:
    """To the precision of `dtype`."""
    xp, width = namespace(gram), len(gram)
    # A unit diagonal on average keeps float32 in range.
    size = float(gram.trace()) / width + shift
    shifted = xp.multiply(gram, 1 / size, out=xp.empty((width, width), dtype))
    diagonal = xp.arange(width)
    shifted[diagonal, diagonal] += shift / size
    try:
        factor = cholesky_in_place(shifted)
    except np.linalg.LinAlgError:
        raise BelowRounding from None
    solve = scipy_module("linalg", factor).solve_triangular

    def inverse(block: Array) -> Array:
        half = solve(factor, block.astype(dtype), lower=True, check_finite=False)
        whole = solve(factor, half, trans="T", lower=True, check_finite=False)
        return whole.astype(np.float64) / size

    return inverse


def rough_inverse(gram: Array, shift: float, dtype: np.dtype) -> Inverse:
    """For a G summed in `dtype`. A shift that its rounding would swamp is raised, and a large one
    needs only float32."""
    trace, single = float(gram.trace()), np.dtype(np.float32)
    floor, single_floor = (4 * float(np.finfo(t).eps) * trace or 1.0 for t in (dtype, single))
    shift = max(shift, floor)
    while True:
        try:
            return cholesky_inverse(gram, shift, single if shift > single_floor else dtype)
        except BelowRounding:
            shift = 10 * shift if shift > 0 else 1.0


@dataclass(frozen=True)
class LowRank:
    """G's leading eigenpairs, roughly. All its other eigenvalues are taken to equal the least."""

    values: Array  # ascending
    vectors: Array

    @classmethod
    def from_sketch(cls, block: Array, product: Array) -> "LowRank":
        """The Nyström approximation Y (VᵀY)⁺ Yᵀ, from Y = G V in the precision of the block V."""
        xp, floor = namespace(product), 8 * float(np.finfo(block.dtype).eps) ** 0.85
        core = block.T @ product
        values, vectors = _above((core + core.T) / 2, floor)
        root = product @ (vectors / xp.sqrt(values))
        values, vectors = _above(root.T @ root, floor) if len(values) else (values, vectors[:0])
        return cls(values, root @ (vectors / xp.sqrt(values)))

    def inverse(self, shift: float) -> Inverse:
        rest = 1 / ((float(self.values[0]) if len(self.values) else 0) + shift or 1.0)
        gains = (1 / (self.values + shift) - rest)[:, None]
        return lambda block: self.vectors @ (gains * (self.vectors.T @ block)) + rest * block


def _above(matrix: Array, floor: float) -> tuple[Array, Array]:
    """The eigenpairs above `floor` times the largest."""
    values, vectors = eigh(matrix)
    known = to_host(values)
    first = np.count_nonzero(known <= floor * max(known[-1], 0))
    return values[first:], vectors[:, first:]
