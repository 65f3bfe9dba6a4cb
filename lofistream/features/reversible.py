"""Layers that a signal can pass back through."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Tile
from lofistream.features.lift import RandomLift, activation_cost
from lofistream.features.slopes import slope
from lofistream.user_code import UserFunction

Trace: TypeAlias = list[Array]  # g, whatever else the way back needs, and z′
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """What correction changes in a layer. Column j of the filter feeds row j of the lift, at each
    tap or position that the lift takes."""

    basis: Array  # V [input, column]
    matrix: Array  # [tap × column, unit], with 1/c in it
    scale: float  # c
    forward: Array  # whether each column is still the forward fit's

    @property
    def taps(self) -> int:
        return len(self.matrix) // self.basis.shape[1]

    @property
    def units(self) -> int:
        return self.matrix.shape[1]


class Reversible(ABC):
    """The rest of a layer: its lift as a function of `Weights`, and that function's
    vector-Jacobian products. The filter is a product with the last axis, in any layer.

    With g = Vᵀz, the pre-activations are h and the output is z′. A *signal* is the gradient of
    some number of each row, and has the shape of what it is taken against.
    """

    @property
    def sides(self) -> Shape:
        """Of the positions of z and g."""
        return ()

    @property
    def places(self) -> Shape:
        """Of the positions of h."""
        return ()

    @property
    def output_sides(self) -> Shape:
        return ()

    @abstractmethod
    def trace(self, weights: Weights, g: Array) -> Trace: ...

    @abstractmethod
    def to_units(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        """From the signal at z′, which may be overwritten, to the one at h."""

    @abstractmethod
    def to_columns(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        """From the signal at h to the one at g."""

    @abstractmethod
    def rows(self, weights: Weights, entries: Array) -> Array:
        """Rows for `Weights.matrix`, from entries of R whose mean square is 1."""

    @abstractmethod
    def pairing(self, weights: Weights) -> np.ndarray:
        """How much each tap reads of a paired column, to move h as far as a random one does."""

    @abstractmethod
    def aligned(self, z: Array) -> Array:
        """What a paired column reads of z at each position of h, with means for any pooling."""

    @abstractmethod
    def scale(self, weights: Weights, before: np.ndarray, sizes: np.ndarray) -> float:
        """c, once the columns have these `sizes`."""

    @abstractmethod
    def cost(self, weights: Weights) -> Cost:
        """Of `trace`; the way back is taken to cost as much."""


@dataclass(frozen=True)
class DenseLift(Reversible):
    """z′ = gain·σ(g @ matrix + bias)."""

    bias: Array | None
    activation: str | UserFunction
    gain: float

    def map(self, weights: Weights) -> RandomLift:
        return RandomLift(weights.matrix, self.bias, self.activation, self.gain)

    def trace(self, weights: Weights, g: Array) -> Trace:
        return [g, self.map(weights)(Tile(0, {"x": g}))["x"]]

    def to_units(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        g, output = trace
        if (self.activation, self.gain) == ("relu", 1):
            signal *= output > 0
            return signal
        h = matmul(g, weights.matrix)
        signal *= slope(h if self.bias is None else h + self.bias, self.activation)
        signal *= self.gain
        return signal

    def to_columns(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        return matmul(signal, weights.matrix.T)

    def rows(self, weights: Weights, entries: Array) -> Array:
        # Whatever of 1/√p is not in the gain is in the matrix.
        return entries / (math.sqrt(weights.units) * self.gain * weights.scale)

    def pairing(self, weights: Weights) -> np.ndarray:
        return np.ones(1)

    def aligned(self, z: Array) -> Array:
        return z.reshape(len(z), -1)

    def scale(self, weights: Weights, before: np.ndarray, sizes: np.ndarray) -> float:
        return float(np.linalg.norm(sizes)) or 1.0

    def cost(self, weights: Weights) -> Cost:
        z = Field((weights.units,), weights.matrix.dtype)
        moved = Cost(traffic=2 * z.nbytes, scratch=z.nbytes)
        activating = activation_cost(self.activation, z)
        return product_cost(2 * weights.matrix.size, z.dtype) + moved + activating
