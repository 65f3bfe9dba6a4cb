"""Affine maps of the features: change of type, standardising and projection."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.cuda.fused import fused
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap


def working_dtype(stored: np.dtype, precision: str = "auto") -> np.dtype:
    """float32, unless `precision` or values that float32 cannot hold call for float64."""
    if precision != "auto":
        return np.dtype("float32" if precision == "tf32" else precision)
    return np.dtype(np.float32 if np.can_cast(stored, np.float32) else np.float64)


@dataclass(frozen=True)
class Cast(FeatureMap):
    """x in the working precision."""

    precision: str

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(x=tile["x"].astype(self.precision, copy=False))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field(before["x"].shape, np.dtype(self.precision))}

    def cost(self, before: Fields) -> Cost:
        if before["x"].dtype == self.precision:
            return Cost()
        size = self.fields(before)["x"].nbytes
        return Cost(traffic=2 * size, scratch=size)


@dataclass(frozen=True)
class Standardize(FeatureMap):
    """(x − mean)·gain, with one float64 value of each for every entry of a row."""

    mean: Array
    gain: Array
    precision: str

    def __call__(self, tile: Tile) -> Tile:
        x = tile.flat()
        if on_gpu(x):
            z = namespace(x).empty(x.shape, self.precision)
            fused("(x - mean) * gain", z, x=x, mean=self.mean, gain=self.gain)
            return tile.updated(x=z.reshape(tile["x"].shape))
        # Subtract in the wider type, and the mean in two parts, so a large offset costs no digits.
        dtype = np.promote_types(working_dtype(x.dtype), self.precision)
        coarse = self.mean.astype(dtype)
        z = np.subtract(x, coarse, dtype=dtype)
        if dtype != np.float64 and x.dtype.itemsize > 1:
            z -= (self.mean - coarse).astype(dtype)
        z *= self.gain.astype(dtype)
        return tile.updated(x=z.astype(self.precision, copy=False).reshape(tile["x"].shape))

    def fields(self, before: Fields) -> Fields:
        return Cast(self.precision).fields(before)

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        narrowed = not np.can_cast(before["x"].dtype, self.precision)
        return Cost(traffic=4 * size, scratch=(3 if narrowed else 1) * size)


@dataclass(frozen=True)
class Project(FeatureMap):
    """x @ matrix, for a matrix [feature, direction] in the working precision."""

    matrix: Array

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(x=matmul(tile.flat(), self.matrix))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field(self.matrix.shape[1:], self.matrix.dtype)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["x"].nbytes
        moved = Cost(traffic=before["x"].nbytes + size, scratch=size)
        return product_cost(2 * self.matrix.size, self.matrix.dtype) + moved
