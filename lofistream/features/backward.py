"""The maps that backward correction streams."""

import math
from dataclasses import dataclass

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.features.base import FeatureMap
from lofistream.features.positions import position_count
from lofistream.features.reversible import Reversible, Weights
from lofistream.features.reversible_positions import Convolving, position_means


@dataclass(frozen=True)
class Backward(FeatureMap):
    """Takes x through the layers, and `pull`'s weights w on the scores back down.

    For the layer i it adds "filtered{i}", g, and from `lowest` up "signal{i}", the signal at h,
    and the "input{j}", z, of the layer below, or of its own if none is.

    With `effects`, it adds "effect{i}", g times its signal, summed over any positions, and where
    there are some "size{i}", g's root mean square over them.
    """

    layers: tuple[Reversible, ...]
    weights: tuple[Weights, ...]
    pull: FeatureMap  # adds w [row, output], from the last layer's output in x
    coefficients: Array  # of the readout
    lowest: int = 1
    effects: bool = True

    def __call__(self, tile: Tile) -> Tile:
        z, inputs, traces, added = tile["x"], [], [], {}
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            inputs.append(z.reshape(len(z), *layer.sides, -1))
            added[f"filtered{index}"] = g = _times(inputs[-1], weights.basis)
            traces.append(layer.trace(weights, g))
            z = traces[-1][-1]
        w = self.pull(tile.updated(x=z))["w"].astype(self.coefficients.dtype)
        signal = matmul(w, self.coefficients.T)
        for index in reversed(range(len(self.layers))):
            layer, weights, trace = self.layers[index], self.weights[index], traces.pop()
            signal = layer.to_units(weights, trace, signal)
            if index >= self.lowest:
                below = max(index - 1, 0)
                added |= {f"input{below}": inputs[below], f"signal{index}": signal}
            if index == self.lowest and not self.effects:
                break
            g, signal = trace[0], layer.to_columns(weights, trace, signal)
            if self.effects and layer.sides:
                added[f"effect{index}"] = position_means(g * signal) * math.prod(layer.sides)
                added[f"size{index}"] = position_means(g * g) ** 0.5
            elif self.effects:
                added[f"effect{index}"] = g * signal
            if index:
                signal = _times(signal, weights.basis.T)
        return Tile(tile.start, added)

    def fields(self, before: Fields) -> Fields:
        shapes = {}
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            columns, below = weights.basis.shape[1:], max(index - 1, 0)
            shapes[f"filtered{index}"] = (*layer.sides, *columns)
            for name in ["effect", *["size"] * bool(layer.sides)] * self.effects:
                shapes[f"{name}{index}"] = columns
            if index >= self.lowest:
                channels = len(self.weights[below].basis)
                shapes[f"input{below}"] = (*self.layers[below].sides, channels)
                shapes[f"signal{index}"] = (*layer.places, weights.units)
        return {name: Field(shape, self.coefficients.dtype) for name, shape in shapes.items()}

    def cost(self, before: Fields) -> Cost:
        dtype, top = self.coefficients.dtype, self.coefficients.shape[:1]
        cost = self.pull.cost({**before, "x": Field(top, dtype)})
        cost += product_cost(2 * self.coefficients.size, dtype)
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            lifting, count = layer.cost(weights), math.prod(layer.sides)
            back = self.effects or index > self.lowest
            narrow = 3 * count * weights.basis.shape[1] * dtype.itemsize
            products = count * weights.basis.size * (1 + (back and index > 0))
            cost += lifting + (lifting if back else Cost(scratch=lifting.scratch))
            cost += product_cost(2 * products, dtype) + Cost(scratch=narrow + lifting.scratch // 4)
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
        g[..., self.columns] = _times(tile[f"input{self.index}"], fresh)
        return tile.updated(x=self.layer.trace(self.weights, g)[-1])

    def fields(self, before: Fields) -> Fields:
        shape = (*self.layer.output_sides, self.weights.units)
        return {**before, "x": Field(shape, self.weights.matrix.dtype)}

    def cost(self, before: Fields) -> Cost:
        z, g = before[f"input{self.index}"], before[f"filtered{self.index}"]
        size = z.shape[-1] * len(self.columns)
        held = Cost(scratch=2 * g.nbytes, accumulator=size * z.dtype.itemsize)
        filtering = product_cost(2 * size * position_count(z), z.dtype)
        return self.layer.cost(self.weights) + filtering + held


@dataclass(frozen=True)
class Align(FeatureMap):
    """Adds "aligned": the array `name` at each position of `upper`'s h.

    It is the input of `upper`, or of `lower` if that is given.
    """

    name: str
    upper: Reversible
    lower: Reversible | None = None

    def __call__(self, tile: Tile) -> Tile:
        z = tile[self.name]
        if isinstance(self.lower, Convolving) and self.upper.places:
            z = self.lower.carried(z)
        elif self.lower:
            z = position_means(z)
        return tile.updated(aligned=self.upper.aligned(z))

    def fields(self, before: Fields) -> Fields:
        z = before[self.name]
        width = z.shape[-1] if self.lower or self.upper.sides else z.width
        return {**before, "aligned": Field((*self.upper.places, width), z.dtype)}

    def cost(self, before: Fields) -> Cost:
        size = before[self.name].nbytes
        return Cost(traffic=4 * size, scratch=3 * size * bool(self.upper.places) + size)


def _times(z: Array, matrix: Array) -> Array:
    return matmul(z.reshape(-1, len(matrix)), matrix).reshape(*z.shape[:-1], -1)
