"""Layers that a signal can pass back through, and the maps that backward correction streams."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.features.lift import RandomLift, activated, activation_cost
from lofistream.user_code import UserFunction


@dataclass(frozen=True)
class Weights:
    """What correction changes in a layer. Column j of the filter feeds row j of the lift."""

    basis: Array  # V [input, column]
    matrix: Array  # [column, unit], with 1/c in it
    scale: float  # c
    forward: Array  # whether each column is still the forward fit's


class Reversible(ABC):
    """The rest of a layer: its lift as a function of `Weights`, and that function's
    vector-Jacobian products. The filter is a product with the last axis, in any layer.

    With g = Vᵀz, the pre-activations are h and the output is z′. A *signal* is the gradient of
    some number of each row, and has the shape of what it is taken against.
    """

    @abstractmethod
    def map(self, weights: Weights) -> FeatureMap:
        """From g to z′."""

    def lift(self, weights: Weights, g: Array) -> Array:
        return self.map(weights)(Tile(0, {"x": g}))["x"]

    @abstractmethod
    def to_units(self, weights: Weights, g: Array, output: Array, signal: Array) -> Array:
        """From the signal at z′, which may be overwritten, to the one at h."""

    @abstractmethod
    def to_columns(self, weights: Weights, signal: Array) -> Array:
        """From the signal at h to the one at g."""

    @abstractmethod
    def rows(self, weights: Weights, entries: Array) -> Array:
        """Rows for `Weights.matrix`, from entries of R [column, unit] whose mean square is 1."""

    @abstractmethod
    def cost(self, weights: Weights) -> Cost:
        """Of `lift`; each step back is taken to cost as much."""


@dataclass(frozen=True)
class DenseLift(Reversible):
    """z′ = gain·σ(g @ matrix + bias)."""

    bias: Array | None
    activation: str | UserFunction
    gain: float

    def map(self, weights: Weights) -> RandomLift:
        return RandomLift(weights.matrix, self.bias, self.activation, self.gain)

    def to_units(self, weights: Weights, g: Array, output: Array, signal: Array) -> Array:
        if (self.activation, self.gain) == ("relu", 1):
            signal *= output > 0
            return signal
        # A central difference serves the user's own activations too, and a direction needs no
        # more than its two thirds of the digits.
        h, step = matmul(g, weights.matrix), float(np.finfo(g.dtype).eps) ** (1 / 3)
        gain = self.gain / (2 * step)
        slopes = activated(h + step, self.bias, self.activation, gain)
        h -= step
        slopes -= activated(h, self.bias, self.activation, gain)
        signal *= slopes
        return signal

    def to_columns(self, weights: Weights, signal: Array) -> Array:
        return matmul(signal, weights.matrix.T)

    def rows(self, weights: Weights, entries: Array) -> Array:
        # Whatever of 1/√p is not in the gain is in the matrix.
        return entries / (math.sqrt(entries.shape[1]) * self.gain * weights.scale)

    def cost(self, weights: Weights) -> Cost:
        z = Field(weights.matrix.shape[1:], weights.matrix.dtype)
        moved = Cost(traffic=2 * z.nbytes, scratch=z.nbytes)
        activating = activation_cost(self.activation, z)
        return product_cost(2 * weights.matrix.size, z.dtype) + moved + activating


@dataclass(frozen=True)
class Backward(FeatureMap):
    """Takes x through the layers, and `pull`'s weights w on the scores back down.

    For the layer i it adds "filtered{i}", g, and "effect{i}", g times its signal. For the
    boundary above it, it adds "input{i}", z, and "signal{i}", the signal at the next layer's h.
    """

    layers: tuple[Reversible, ...]
    weights: tuple[Weights, ...]
    pull: FeatureMap  # adds w [row, output], from the last layer's output in x
    coefficients: Array  # of the readout

    def __call__(self, tile: Tile) -> Tile:
        outputs, added = [tile.flat()], {}
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            added[f"filtered{index}"] = g = matmul(outputs[-1], weights.basis)
            outputs.append(layer.lift(weights, g))
        w = self.pull(tile.updated(x=outputs[-1]))["w"].astype(self.coefficients.dtype)
        signal = matmul(w, self.coefficients.T)
        for index in reversed(range(len(self.layers))):
            layer, weights, g = self.layers[index], self.weights[index], added[f"filtered{index}"]
            at_units = layer.to_units(weights, g, outputs[index + 1], signal)
            at_columns = layer.to_columns(weights, at_units)
            added[f"effect{index}"] = g * at_columns
            if index:
                added |= {f"input{index - 1}": outputs[index - 1], f"signal{index - 1}": at_units}
                signal = matmul(at_columns, weights.basis.T)
        return Tile(tile.start, added)

    def fields(self, before: Fields) -> Fields:
        shapes = {}
        for index, weights in enumerate(self.weights):
            shapes[f"filtered{index}"] = shapes[f"effect{index}"] = weights.basis.shape[1:]
            if index:
                shapes[f"input{index - 1}"] = self.weights[index - 1].basis.shape[:1]
                shapes[f"signal{index - 1}"] = weights.matrix.shape[1:]
        return {name: Field(shape, self.coefficients.dtype) for name, shape in shapes.items()}

    def cost(self, before: Fields) -> Cost:
        dtype, top = self.coefficients.dtype, self.coefficients.shape[:1]
        cost = self.pull.cost({**before, "x": Field(top, dtype)})
        cost += product_cost(2 * self.coefficients.size, dtype)
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            lifting, narrow = layer.cost(weights), 3 * weights.basis.shape[1] * dtype.itemsize
            filtering = product_cost(2 * weights.basis.size * (1 + bool(index)), dtype)
            cost += lifting + lifting + filtering + Cost(scratch=narrow + lifting.scratch // 4)
        return cost


@dataclass(frozen=True)
class Reread(FeatureMap):
    """After `Backward`: adds x, the output of the layer `index` with some `columns` replaced."""

    index: int
    layer: Reversible
    weights: Weights
    columns: Array

    def __call__(self, tile: Tile) -> Tile:
        g, fresh = tile[f"filtered{self.index}"].copy(), self.weights.basis[:, self.columns]
        g[..., self.columns] = matmul(tile[f"input{self.index}"], fresh)
        return tile.updated(x=self.layer.lift(self.weights, g))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field(self.weights.matrix.shape[1:], self.weights.matrix.dtype)}

    def cost(self, before: Fields) -> Cost:
        z, g = before[f"input{self.index}"], before[f"filtered{self.index}"]
        size = z.width * len(self.columns)
        held = Cost(scratch=2 * g.nbytes, accumulator=size * z.dtype.itemsize)
        return self.layer.cost(self.weights) + product_cost(2 * size, z.dtype) + held
