"""The kernel lift: a random lift of infinite width, seen through m landmark rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace, on_gpu, scipy_module, to_host
from lofistream.arrays.factorizations import cholesky_in_place
from lofistream.arrays.kernels import matmul, square_norms
from lofistream.arrays.tile import Field, Fields, Tile, aligned_ranges, even_ranges, placeholder
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.limits import CLOSED_FORMS, SERIES_TERMS, hermite_series, series_kernel
from lofistream.features.views import Joinable
from lofistream.user_code import UserFunction

BAND = 384  # landmarks; narrower bands waste less of the triangle, and wider ones multiply faster
_SLAB_VALUES = 2**16


@dataclass(frozen=True)
class Landmarks:
    """Rows as the kernel sees them: g/c, with the bias as one more entry."""

    directions: Array  # [landmark, input], of length 1 or 0
    lengths: Array
    activation: str | UserFunction
    scale: float  # c
    bias: float

    @classmethod
    def of(
        cls, rows: Array, activation: str | UserFunction, scale: float, bias: float
    ) -> "Landmarks":
        xp = namespace(rows)
        if bias:
            rows = xp.concatenate([rows, xp.full((len(rows), 1), bias * scale, rows.dtype)], axis=1)
        lengths = xp.sqrt(square_norms(rows))
        directions = rows / xp.where(lengths > 0, lengths, 1)[:, None]
        return cls(directions, lengths / scale, activation, scale, bias)

    def __len__(self) -> int:
        return len(self.lengths)

    def part(self, start: int, stop: int) -> "Landmarks":
        rows = slice(start, stop)
        return replace(self, directions=self.directions[rows], lengths=self.lengths[rows])

    def like(self, rows: Array) -> "Landmarks":
        return self.of(rows, self.activation, self.scale, self.bias)

    @cached_property
    def _series(self) -> Array:
        return hermite_series(self.activation, self.lengths)[0]

    def kernel(self, rows: "Landmarks") -> Array:
        """K as [row, landmark]."""
        k, form = matmul(rows.directions, self.directions.T), CLOSED_FORMS.get(self.activation)
        # On the host, a slab stays in cache through all of its elementwise steps.
        for start, stop in even_ranges(len(k), len(k) if on_gpu(k) else _slab_rows(len(self))):
            cosines = namespace(k).clip(k[start:stop], -1, 1, out=k[start:stop])
            if form:
                k[start:stop] = form(cosines, rows.lengths[start:stop, None], self.lengths)
            else:
                k[start:stop] = series_kernel(cosines, rows._series[:, start:stop], self._series)
        return k

    def cost(self, x: Field) -> Cost:
        """Of `kernel` for new rows. A GPU forms its steps' temporaries for a whole tile."""
        size, closed = len(self) * x.dtype.itemsize, self.activation in CLOSED_FORMS
        steps = 12 if closed else 2 * SERIES_TERMS
        moved = Cost(
            traffic=steps * size + 4 * x.nbytes,
            scratch=4 * size + 2 * x.nbytes + 2000 * x.dtype.itemsize * (not closed),
            accumulator=1500 * size * (not closed),
        )
        return product_cost(2 * self.directions.size, x.dtype) + moved


@dataclass(frozen=True)
class KernelLift(Joinable, FeatureMap):
    """z = k(x) T, for the kernel k(x) against the landmarks and T Tᵀ = (K + floor·I)⁻¹.

    So z(x)ᵀz(x′) is the kernel itself wherever x or x′ is a landmark. T is block triangular, and
    is kept as the steps of Gram–Schmidt, which halves both its memory and its arithmetic: each
    band makes its own columns of z from those of k and from all of z's before them.
    """

    landmarks: Landmarks
    bands: tuple[Array, ...] = ()  # each [the landmarks up to its last, its own landmarks]
    floor: float = 0.0

    @classmethod
    def planned(
        cls, x: Field, width: int, activation: str | UserFunction, bias: float
    ) -> "KernelLift":
        directions = placeholder(width, x.width + bool(bias), dtype=x.dtype)
        landmarks = Landmarks(directions, directions[:, 0], activation, 1.0, bias)
        ranges = aligned_ranges(0, width, BAND)
        return cls(landmarks, tuple(placeholder(b, b - a, dtype=x.dtype) for a, b in ranges))

    @property
    def width(self) -> int:
        """How many landmarks have been made orthonormal; all of them, once it is fitted."""
        return len(self.bands[-1]) if self.bands else 0

    @property
    def activation(self) -> str | UserFunction:
        return self.landmarks.activation

    def extended(self) -> "KernelLift":
        """With one more band, or with none and a higher floor if rounding has passed this one."""
        start, stop = self.width, min(self.width + BAND, len(self.landmarks))
        k = self.landmarks.part(0, stop).kernel(self.landmarks.part(start, stop))
        xp, dtype = namespace(k), k.dtype
        floor = self.floor or _rounding(k, len(self.landmarks))
        known = self._orthonormal(k)[:, :start].astype(np.float64)
        rest = k[:, start:] + floor * xp.eye(len(k)) - known @ known.T
        if (root := _inverse_root(rest, floor)) is None:
            return KernelLift(self.landmarks, (), 10 * floor)
        band = xp.concatenate([-(known.T @ root), root]).astype(dtype)
        return KernelLift(self.landmarks, (*self.bands, band), floor)

    def dual(self, matrix: Array) -> Array:
        """T @ matrix: each column's coefficients α, for which zᵀv = Σ α_μ K(x, landmark μ)."""
        dual = matrix.copy()
        for band in reversed(self.bands):
            own = slice(len(band) - band.shape[1], len(band))
            spread = matmul(band, dual[own])
            dual[own] = 0
            dual[: len(band)] += spread
        return dual

    def __call__(self, tile: Tile) -> Tile:
        k = self.landmarks.kernel(self.landmarks.like(tile.flat()))
        return tile.updated(x=self._orthonormal(k))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((self.width,), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        operations = 2 * sum(band.size for band in self.bands)
        return self.landmarks.cost(before["x"]) + product_cost(operations, before["x"].dtype)

    def projection(self, matrix: Array) -> FeatureMap:
        return KernelProject(self, matrix)

    def _orthonormal(self, k: Array) -> Array:
        for band in self.bands:
            k[:, len(band) - band.shape[1] : len(band)] = matmul(k[:, : len(band)], band)
        return k


@dataclass(frozen=True)
class KernelProject(FeatureMap):
    """A kernel lift and then a projection, at m operations a direction in place of m²."""

    lift: KernelLift
    matrix: Array

    @cached_property
    def _dual(self) -> Array:
        return self.lift.dual(self.matrix)

    def __call__(self, tile: Tile) -> Tile:
        landmarks = self.lift.landmarks
        return tile.updated(x=matmul(landmarks.kernel(landmarks.like(tile.flat())), self._dual))

    def fields(self, before: Fields) -> Fields:
        return Project(self.matrix).fields(before)

    def cost(self, before: Fields) -> Cost:
        cost = self.lift.landmarks.cost(before["x"]) + Cost(accumulator=2 * self.matrix.nbytes)
        return cost + Project(self.matrix).cost(self.lift.fields(before))


def _inverse_root(matrix: Array, floor: float) -> Array | None:
    """L⁻ᵀ for L Lᵀ = matrix, unless a pivot is well under the `floor` that was added to it.

    A symmetric root would spread the large rounding errors of weak directions over all columns.
    """
    xp = namespace(matrix)
    try:
        factor = cholesky_in_place(matrix)
    except np.linalg.LinAlgError:
        return None
    if float(xp.diagonal(factor).min()) ** 2 < floor / 2:
        return None
    solve = scipy_module("linalg", factor).solve_triangular
    return solve(factor, xp.eye(len(factor)), trans="T", lower=True, check_finite=False)


def _slab_rows(width: int) -> int:
    return max(_SLAB_VALUES // width, 1)


def _rounding(k: Array, count: int) -> float:
    """About the norm of the rounding error in a kernel of `count` rows, from a corner of it."""
    size = float(to_host(namespace(k).diagonal(k)).mean()) or 1.0
    return 4 * float(np.finfo(k.dtype).eps) * math.sqrt(count) * size
