"""The random lift."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.cuda.fused import fused
from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile, even_ranges
from lofistream.features.activations import ACTIVATIONS, EXPRESSIONS, HOMOGENEOUS
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.user_code import UserFunction

_SLAB_BYTES = 2**19


@dataclass(frozen=True)
class RandomLift(FeatureMap):
    """z = gain·σ(x @ matrix + bias), which `draw` makes equal to σ(R x / c + b)/√p."""

    matrix: Array  # [input, p]
    bias: Array | None
    activation: str | UserFunction
    gain: float

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @classmethod
    def draw(
        cls,
        inputs: int,
        width: int,
        *,
        scale: float,
        activation: str | UserFunction,
        bias: float,
        sphere: bool,
        seed: int,
        dtype: np.dtype,
    ) -> "RandomLift":
        """R has N(0, 1) entries, or rows of norm √inputs on the `sphere`; b is N(0, bias²)."""
        rng = np.random.default_rng(seed)
        # Drawn in float32 for either precision, so that both give the same model.
        matrix = rng.standard_normal((inputs, width), np.float32).astype(dtype, copy=False)
        if sphere:
            matrix *= np.sqrt(inputs / np.einsum("ij,ij->j", matrix, matrix))
        inner, gain = 1.0, 1 / math.sqrt(width)
        if activation in HOMOGENEOUS:
            inner, gain = gain, 1.0
        matrix *= inner / scale
        offsets = (rng.standard_normal(width) * bias * inner).astype(dtype) if bias else None
        return cls(matrix, offsets, activation, gain)

    def __call__(self, tile: Tile) -> Tile:
        z = matmul(tile.flat(), self.matrix)
        return tile.updated(x=activated(z, self.bias, self.activation, self.gain))

    def fields(self, before: Fields) -> Fields:
        return Project(self.matrix).fields(before)

    def cost(self, before: Fields) -> Cost:
        activating = activation_cost(self.activation, self.fields(before)["x"])
        return Project(self.matrix).cost(before) + activating


def activated(z: Array, bias: Array | None, named: str | UserFunction, gain: float) -> Array:
    """gain·σ(z + bias), written over z."""
    if on_gpu(z) and isinstance(named, str):
        helpers = f"__device__ T activate(T t) {{ return {EXPRESSIONS[named]}; }}"
        operands = {"z": z, "gain": gain, "bias": 0 if bias is None else bias}
        return fused("gain * activate(z + bias)", z, helpers=helpers, **operands)
    activate = ACTIVATIONS[named] if isinstance(named, str) else named
    # On the host, a slab stays in cache through all of its elementwise steps.
    most = len(z) if on_gpu(z) else max(_SLAB_BYTES // z[0].nbytes, 1)
    for start, stop in even_ranges(len(z), most):
        slab = z[start:stop]
        if bias is not None:
            slab += bias
        values = activate(slab)
        if gain != 1 or values is not slab:
            namespace(z).multiply(values, gain, out=slab)
    return z


def activation_cost(named: str | UserFunction, z: Field) -> Cost:
    if named in HOMOGENEOUS:
        return Cost(traffic=z.nbytes)
    # Transcendental functions take about as long as this much traffic, and may copy.
    return Cost(traffic=4 * z.nbytes, scratch=z.nbytes)
