"""The way back through layers that filter each position of a map."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Field, Tile
from lofistream.features.base import apply_maps, trace_maps
from lofistream.features.convolution import Patches, gathered
from lofistream.features.positions import Normalize, Pool, repeated
from lofistream.features.reversible import DenseLift, Reversible, Shape, Trace, Weights


@dataclass(frozen=True)
class Flattening(Reversible):
    """The steps `after_filter`, and then `lift` of the whole map.

    A trace has g, each step's output, and then the lift's own trace.
    """

    lift: DenseLift
    input_sides: Shape
    after_filter: tuple[Pool | Normalize, ...]

    @property
    def sides(self) -> Shape:
        return self.input_sides

    def trace(self, weights: Weights, g: Array) -> Trace:
        trace = [g]
        for step in self.after_filter:
            trace.append(step(Tile(0, {"x": trace[-1]}))["x"])
        return trace + self._lifted(weights, trace[-1])

    def to_units(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        return self.lift.to_units(weights, trace[-2:], signal)

    def to_columns(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        signal = self.lift.to_columns(weights, [], signal.reshape(-1, weights.units))
        signal = self._scattered(signal, trace[len(self.after_filter)])
        for index, step in reversed(list(enumerate(self.after_filter))):
            signal = step.back(trace[index], trace[index + 1], signal)
        return signal

    def rows(self, weights: Weights, entries: Array) -> Array:
        return self.lift.rows(weights, entries)

    def pairing(self, weights: Weights) -> np.ndarray:
        return np.full(weights.taps, weights.taps**-0.5)

    def aligned(self, z: Array) -> Array:
        return position_means(z)

    def scale(self, weights: Weights, before: np.ndarray, sizes: np.ndarray) -> float:
        """In proportion, since pooling changes the sizes, and a convolution may have c = 1."""
        old, new = (float(np.linalg.norm(each)) for each in (before, sizes))
        normalized = Normalize() in self.after_filter
        return weights.scale * (new / old if old and new and not normalized else 1)

    def cost(self, weights: Weights) -> Cost:
        g = Field((*self.sides, weights.basis.shape[1]), weights.basis.dtype)
        steps = trace_maps(self.after_filter, {"x": g})[1]
        return steps + steps + repeated(self.lift.cost(weights), math.prod(self.places))

    def _lifted(self, weights: Weights, x: Array) -> Trace:
        return self.lift.trace(weights, x.reshape(len(x), -1))

    def _scattered(self, signal: Array, x: Array) -> Array:
        """From the signal at what the lift took of x to the one at x."""
        return signal.reshape(x.shape)


@dataclass(frozen=True)
class Convolving(Flattening):
    """With `lift` of each patch instead, and then `pool`, whose output ends the trace.

    The positions of h are [place in a window, window], flattened.
    """

    patches: Patches
    pool: Pool
    table: Array  # of `patches`, for the pool's window

    @property
    def places(self) -> Shape:
        return (math.prod(self.table.shape[:2]),)

    @property
    def output_sides(self) -> Shape:
        return self.pool.sides(self.patches.counts)

    def to_units(self, weights: Weights, trace: Trace, signal: Array) -> Array:
        patches, units, output = trace[-3:]
        rows, span = len(output), len(self.table)
        if span > 1:
            parts = (a.reshape(rows, n, -1) for a, n in ((units, span), (output, 1), (signal, 1)))
            signal = Pool((span,), self.pool.kind).back(*parts)
        signal = self.lift.to_units(weights, [patches, units], signal.reshape(units.shape))
        return signal.reshape(rows, -1, weights.units)

    def pairing(self, weights: Weights) -> np.ndarray:
        return math.sqrt(weights.taps) * (np.arange(weights.taps) == self.patches.centre)

    def aligned(self, z: Array) -> Array:
        means = [Pool(s.window, "mean") for s in self.after_filter if isinstance(s, Pool)]
        centres = self.table[:, :, self.patches.centre].ravel()
        return gathered(apply_maps(means, Tile(0, {"x": z}))["x"], centres)

    def carried(self, z: Array) -> Array:
        """The same at each position of z′."""
        return self._pooled(self.aligned(z), Pool(self.pool.window, "mean"), len(z))

    def cost(self, weights: Weights) -> Cost:
        size, count = weights.matrix.dtype.itemsize, self.places[0]
        patch, unpooled = size * len(weights.matrix), size * weights.units * (len(self.table) > 1)
        each = Cost(traffic=patch + 64 * weights.taps + 3 * unpooled, scratch=patch + unpooled)
        return super().cost(weights) + repeated(each, count)

    def _lifted(self, weights: Weights, x: Array) -> Trace:
        patches = gathered(x, self.table).reshape(-1, len(weights.matrix))
        trace = self.lift.trace(weights, patches)
        return [*trace, self._pooled(trace[-1], self.pool, len(x))]

    def _pooled(self, units: Array, pool: Pool, rows: int) -> Array:
        shape = (rows, *self.output_sides, units.shape[-1])
        if (span := len(self.table)) > 1:
            units = pool.reduce(units.reshape(rows, span, -1), 1)
        return units.reshape(shape)

    def _scattered(self, signal: Array, x: Array) -> Array:
        table, channels = self.table.reshape(-1, self.patches.taps), x.shape[-1]
        signal = signal.reshape(len(x), *table.shape, channels)
        total = namespace(x).zeros((len(x), math.prod(self.patches.sides) + 1, channels), x.dtype)
        for tap in range(self.patches.taps):  # one tap reads no position twice, but the padding
            total[:, table[:, tap]] += signal[:, :, tap]
        return total[:, :-1].reshape(x.shape)


def position_means(z: Array) -> Array:
    return z.reshape(len(z), -1, z.shape[-1]).mean(axis=1)
