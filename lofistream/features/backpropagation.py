"""Rows through a network, and a loss's gradient back down.

A step of one row costs little more than its calls, so these classes settle what they can at the
start. They read the network's own arrays, and follow any change made to those in place.
"""

import math
from dataclasses import replace
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, array_bytes, beside, map_arrays, on_gpu
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Tile
from lofistream.features.activations import ACTIVATIONS, RISING
from lofistream.features.base import trace_maps
from lofistream.features.convolution import ConvLift, gathered
from lofistream.features.lift import RandomLift, activated
from lofistream.features.logistic import logistic_loss
from lofistream.features.network import Network
from lofistream.features.positions import Normalize, Pool, Slabs
from lofistream.features.slopes import FROM_VALUES, slope_function

Loss: TypeAlias = Literal["squared", "correlation", "logistic"]
T = TypeVar("T")
_LEAST_SLAB_BYTES = 2**24  # few of a slab's arrays are in use at any one time


def row_losses(loss: Loss, outputs: Array, targets: Array) -> Array:
    """½‖y − f‖², −y·f, or −log P(its class)."""
    if loss == "logistic":
        return logistic_loss(outputs, targets)[0]
    terms = 0.5 * (outputs - targets) ** 2 if loss == "squared" else -outputs * targets
    return terms.sum(axis=1)


def loss_slopes(loss: Loss, outputs: Array, targets: Array) -> Array:
    if loss == "logistic":
        return logistic_loss(outputs, targets)[1]
    return outputs - targets if loss == "squared" else -targets


class DenseStep:
    """Its `inputs` and `signal`, the gradient at their product with the matrix, last until the
    next rows come."""

    def __init__(self, layer: RandomLift) -> None:
        self.layer, self._matrix, named = layer, layer.matrix, layer.activation
        self.product = matmul if on_gpu(layer.matrix) else np.ndarray.dot
        self._transposed = layer.matrix.T
        self._slope = None if named == "identity" else slope_function(named)
        self._from_values = FROM_VALUES.get(named)
        self._activate = ACTIVATIONS[named] if isinstance(named, str) else named
        if on_gpu(layer.matrix):
            self._activate = lambda h: activated(h, None, named, 1.0)

    def forward(self, x: Array) -> Array:
        self._shape, self.inputs = x.shape, x if x.ndim == 2 else x.reshape(len(x), -1)
        return self.activate(self.product(self.inputs, self._matrix))

    def activate(self, h: Array) -> Array:
        """From the product, which is overwritten."""
        layer = self.layer
        if layer.bias is not None:
            h += layer.bias
        if self._from_values:
            h = self._activate(h)
            self._slopes = self._from_values(h)
        elif self._slope:
            self._slopes = self._slope(h)
            h = self._activate(h)
        return h if layer.gain == 1 else h * layer.gain

    def receive(self, signal: Array) -> None:
        """The gradient at the output, which is overwritten."""
        if self._slope:
            signal *= self._slopes
        if self.layer.gain != 1:
            signal *= self.layer.gain
        self.signal = signal

    def passed_down(self) -> Array:
        signal = self.product(self.signal, self._transposed)
        return signal if len(self._shape) == 2 else signal.reshape(self._shape)

    def gradient(self) -> list[Array]:
        """Summed over the rows, for the matrix and any bias."""
        matrix = self.product(self.inputs.T, self.signal)
        return [matrix] if self.layer.bias is None else [matrix, self.signal.sum(axis=0)]


class _ConvStep(DenseStep):
    """Its rows are the patches, as [image, place in a window, window]."""

    def __init__(self, step: ConvLift) -> None:
        super().__init__(step.lift)
        table = step.patches.table(step.pool.window)
        # For each tap and position, the entry of the patches that reads it: at most one does.
        readers = np.full((table.shape[-1], math.prod(step.patches.sides) + 1), table.size)
        readers[np.arange(len(readers)), table] = np.arange(table.size).reshape(table.shape)
        self._table, self._readers = beside(step.lift.matrix, (table, readers[:, :-1].copy()))
        self._pool, self._sides = Pool((len(self._table),), step.pool.kind), step.sides
        # The largest of a window stays the largest, so only it need be activated.
        self._early = step.pool.kind == "max" and step.lift.activation in RISING

    def forward(self, x: Array) -> Array:
        self._shape = x.shape
        self.inputs = gathered(x, self._table).reshape(-1, len(self._matrix))
        h = self.product(self.inputs, self._matrix)
        z = self.activate(self._pooled(h)) if self._early else self._pooled(self.activate(h))
        return z.reshape(len(x), *self._sides, -1)

    def receive(self, signal: Array) -> None:
        signal = signal.reshape(-1, self.layer.width)
        super().receive(signal if self._early else self._unpooled(signal))
        if self._early:
            self.signal = self._unpooled(self.signal)

    def passed_down(self) -> Array:
        entries = self.product(self.signal, self._transposed)
        entries = entries.reshape(self._shape[0], -1, self._shape[-1])
        return gathered(entries, self._readers).sum(axis=1).reshape(self._shape)

    def _pooled(self, z: Array) -> Array:
        if len(self._table) == 1:
            return z
        self._windows = z.reshape(self._shape[0], len(self._table), -1)
        self._kept = self._pool.reduce(self._windows, 1)
        return self._kept.reshape(-1, self.layer.width).copy()

    def _unpooled(self, signal: Array) -> Array:
        if len(self._table) == 1:
            return signal
        single, span = (len(self._windows), 1, -1), len(self._table)
        if self._pool.kind == "mean":
            signal = (signal / span).reshape(single).repeat(span, axis=1)
        else:
            signal = self._pool.back(
                self._windows, self._kept.reshape(single), signal.reshape(single)
            )
        return signal.reshape(-1, self.layer.width)


class _FixedStep:
    def __init__(self, step: Pool | Normalize) -> None:
        self._step = step

    def forward(self, x: Array) -> Array:
        self._x, self._z = x, self._step(Tile(0, {"x": x}))["x"]
        return self._z

    def receive(self, signal: Array) -> None:
        self._signal = signal

    def passed_down(self) -> Array:
        return self._step.back(self._x, self._z, self._signal)


class Backpropagation:
    """For a network that starts with a layer. `trained` has those that are not `frozen`."""

    def __init__(self, network: Network, loss: Loss, frozen: tuple[int, ...]) -> None:
        steps = [working_step(step) for step in network.steps]
        layers = [step for step in steps if isinstance(step, DenseStep)]
        self.first, self._rest, self._loss = layers[0], steps[1:], loss
        self.trained = [layer for index, layer in enumerate(layers) if index not in frozen]

    def run(self, z: Array, targets: Array, scale: float) -> Array:
        """Takes z, the output of the `first` layer, to the network's, which it returns. Leaves in
        each layer the signal of `scale` times the summed loss."""
        for step in self._rest:
            z = step.forward(z)
        signal = loss_slopes(self._loss, z, targets)
        signal *= scale
        for step in reversed(self._rest):
            step.receive(signal)
            signal = step.passed_down()
        self.first.receive(signal)
        return z

    def gradient(self, slabs: list[Tile], scale: float) -> tuple[list[Array], list[list[Array]]]:
        """Each slab's outputs, and for each trained layer `scale` times the summed gradient."""
        outputs, total = [], None
        for slab in slabs:
            outputs.append(self.run(self.first.forward(slab["x"]), slab["target"], scale))
            terms = [layer.gradient() for layer in self.trained]
            total = terms if total is None else add_gradients(total, terms)
        return outputs, total or []


def copied(value: T) -> T:
    return map_arrays(lambda array: array.copy(), value)


def add_gradients(total: list[list[Array]], terms: list[list[Array]]) -> list[list[Array]]:
    """In place."""
    for sums, arrays in zip(total, terms, strict=True):
        for running, array in zip(sums, arrays, strict=True):
            running += array
    return total


def gradient_slabs(network: Network, x: Field, frozen: tuple[int, ...]) -> Slabs:
    """The work of both ways, and how many rows take it together."""
    fields, cost = {"x": x}, Cost()
    for place, step in enumerate(network.steps):
        fields, own = trace_maps([step], fields)  # type: ignore[assignment]
        trained = place in network.places and network.places.index(place) not in frozen
        products = product_cost(own.operations * (1 + trained + (place > 0)), x.dtype)
        cost += replace(own, operations=0, work=0, traffic=4 * own.traffic, scratch=4 * own.scratch)
        cost += products
    return Slabs(cost, max(2 * array_bytes(network), _LEAST_SLAB_BYTES // 2))


def working_step(step: RandomLift | ConvLift | Pool | Normalize) -> DenseStep | _FixedStep:
    if isinstance(step, ConvLift):
        return _ConvStep(step)
    return DenseStep(step) if isinstance(step, RandomLift) else _FixedStep(step)
