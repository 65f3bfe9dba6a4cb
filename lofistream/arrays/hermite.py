"""Orthonormal Hermite features of one degree, and products with them that never form them.

A feature is a sorted tuple of inputs, i ≤ j (≤ k). Features are ordered by their last input, so
those that end in k are x_k times a prefix of the monomials one degree lower. A product is then one
matrix product for each strip of last inputs, which skips nearly all of the repeated half.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cuda.fused import fused, fused_sums
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.kernels import empty_matrix, matmul, square_norms, transposed_copy

_STRIP_PRODUCTS = 96  # columns × inputs of a strip: the least that keeps BLAS near its full rate


def monomial_count(inputs: int, degree: int) -> int:
    return math.comb(inputs + degree - 1, degree) if degree else 1


def raise_degree(lower: Array, x: Array, degree: int) -> Array:
    """The monomials of `degree` from those one degree lower. All arrays are [feature, row]."""
    xp = namespace(x)
    raised = empty_matrix(monomial_count(len(x), degree), x.shape[1], x)
    for last in range(len(x)):
        start, stop = monomial_count(last, degree), monomial_count(last + 1, degree)
        xp.multiply(lower[: stop - start], x[last], out=raised[start:stop])
    return raised


@dataclass(frozen=True)
class Factors:
    """Some rows, as [feature, row]."""

    x: Array
    lower: Array  # the monomials one degree lower
    lowest: Array  # and two degrees lower, which Hermite features subtract
    lower_rows: Array  # `lower` as [row, feature]: BLAS is a third faster if it is stored that way


@dataclass(frozen=True)
class Packed:
    """A block as coefficients of monomials."""

    strips: list[Array]  # each [column × last input, lower monomial]
    traces: Array  # [column, lowest monomial]


@dataclass(frozen=True)
class Hermite:
    """Z = H(x) for `degree` 2 or 3."""

    inputs: int
    degree: int

    @property
    def width(self) -> int:
        return monomial_count(self.inputs, self.degree)

    def factors(self, x: Array) -> Factors:
        xp, inputs = namespace(x), transposed_copy(x)
        if self.degree == 2:
            return Factors(inputs, inputs, xp.ones_like(inputs[:1]), x)
        pairs = raise_degree(inputs, inputs, 2)
        return Factors(inputs, pairs, inputs, pairs.T)

    def features(self, x: Array) -> Array:
        """Z itself, as [row, feature]."""
        xp, factors = namespace(x), self.factors(x)
        z = raise_degree(factors.lower, factors.x, self.degree)
        index, repeats, gain = self._squares(x)
        z[index] = (z[index] - repeats * factors.lowest) * gain
        return xp.ascontiguousarray(transposed_copy(z))

    def square_norms(self, x: Array) -> Array:
        """‖z‖² for each row."""
        r = square_norms(x).astype(np.float64)
        if self.degree == 2:
            return (r * (r - 2) + self.inputs) / 2
        return r * (r * (r - 6) + 3 * (self.inputs + 2)) / 6

    def pack(self, block: Array) -> Packed:
        xp, columns = namespace(block), block.shape[1]
        index, repeats, gain = self._squares(block)
        scaled = block.copy()
        scaled[index] *= gain
        strips = []
        for low, high, lower in self._strips(columns):
            strip = xp.zeros((high - low, lower, columns), block.dtype)
            strip[self._present(low, high, block)] = scaled[self._features(low, high)]
            strips.append(xp.ascontiguousarray(strip.transpose(2, 0, 1)).reshape(-1, lower))
        return Packed(strips, (repeats * scaled[index]).sum(axis=0).T)

    def times(self, factors: Factors, packed: Packed) -> Array:
        """Z V, as [column, row]."""
        x, columns = factors.x, len(packed.traces)
        # NumPy's matmul is slow where the sum has one term, as at degree 2.
        product = (matmul if on_gpu(x) else np.dot)(-packed.traces, factors.lowest)
        for (low, high, lower), strip in zip(self._strips(columns), packed.strips, strict=True):
            partial = matmul(strip, factors.lower[:lower], empty_matrix(len(strip), x.shape[1], x))
            partial = partial.reshape(columns, high - low, -1)
            if on_gpu(x):
                fused_sums("p * x", product[:, None], high - low, p=partial, x=x[low:high])
            else:
                product += np.einsum("cir,ir->cr", partial, x[low:high])
        return product

    def transposed(self, factors: Factors, scores: Array) -> Array:
        """Zᵀ S for scores [column, row], in a flat form that can be summed and then unpacked."""
        xp, (columns, rows) = namespace(scores), scores.shape
        flat, used = xp.empty(self.packed_size(columns), scores.dtype), 0
        for low, high, lower in self._strips(columns):
            scaled = empty_matrix(columns * (high - low), rows, scores)
            spread, inputs = scaled.reshape(columns, -1, rows), factors.x[low:high]
            if on_gpu(scores):
                fused("s * x", spread, s=scores[:, None], x=inputs)
            else:
                np.multiply(scores[:, None], inputs, out=spread)
            out = flat[used : used + len(scaled) * lower].reshape(-1, lower)
            matmul(scaled, factors.lower_rows[:, :lower], out)
            used += out.size
        flat[used:] = matmul(factors.lowest, scores.T).ravel()
        return flat

    def unpack(self, flat: Array, columns: int) -> Array:
        """A sum of `transposed` terms, as [feature, column]."""
        block, used = namespace(flat).empty((self.width, columns), flat.dtype), 0
        for low, high, lower in self._strips(columns):
            strip = flat[used : used + columns * (high - low) * lower].reshape(columns, -1, lower)
            present = self._present(low, high, flat)
            block[self._features(low, high)] = strip.transpose(1, 2, 0)[present]
            used += strip.size
        index, repeats, gain = self._squares(flat)
        block[index] = (block[index] - repeats * flat[used:].reshape(-1, columns)) * gain
        return block

    def packed_size(self, columns: int) -> int:
        """The values in a packed block; a product takes twice as many operations a row."""
        sizes = ((high - low) * lower for low, high, lower in self._strips(columns))
        return columns * (sum(sizes) + monomial_count(self.inputs, self.degree - 2))

    def scratch_size(self, columns: int) -> int:
        """The values that a product allocates for each row."""
        lower = monomial_count(self.inputs, 2) * (self.degree == 3)
        return self.inputs + lower + 2 * columns * (next(self._strips(columns))[1] + 1)

    def _strips(self, columns: int) -> Iterator[tuple[int, int, int]]:
        """Ranges of last inputs, and how many lower monomials each reaches."""
        step = max(self.inputs // 16, 8 * round(_STRIP_PRODUCTS / columns / 8), 4)
        for low in range(0, self.inputs, step):
            high = min(low + step, self.inputs)
            yield low, high, monomial_count(high, self.degree - 1)

    def _features(self, low: int, high: int) -> slice:
        return slice(monomial_count(low, self.degree), monomial_count(high, self.degree))

    def _present(self, low: int, high: int, like: Array) -> Array:
        """Which pairs [last input, lower monomial] of a strip are features."""
        reach = np.array([monomial_count(last + 1, self.degree - 1) for last in range(low, high)])
        return namespace(like).asarray(np.arange(reach[-1]) < reach[:, None])

    def _squares(self, like: Array) -> tuple[Array, Array, Array]:
        """The features gain·(x_j²·m − repeats·m), for each input j and lowest monomial m."""
        j, m = np.ogrid[: self.inputs, : monomial_count(self.inputs, self.degree - 2)]
        if self.degree == 2:
            index, repeats = j * (j + 3) // 2, np.ones_like(j)
        else:
            high = np.maximum(j, m)
            index = high * (high + 1) * (high + 2) // 6 + j * (j + 1) // 2 + np.minimum(j, m)
            repeats = np.where(j == m, 3, 1)
        xp, repeats = namespace(like), repeats[..., None].astype(like.dtype)
        return xp.asarray(index), xp.asarray(repeats), xp.asarray(1 / np.sqrt(2 * repeats))
