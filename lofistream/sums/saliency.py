"""How much a network's outputs depend on each of its inputs and units."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.counter import random_choices
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.features.backpropagation import DenseStep, gradient_slabs, working_step
from lofistream.features.network import Network
from lofistream.features.positions import tile_fields


@dataclass(frozen=True)
class Saliency(Statistic[list[Array]]):
    """Ê‖(z − Ê z)·∂f/∂z‖², for each entry z of x and then for the units of each layer: to first
    order, the mean square change of the outputs if z were held at its mean.

    A channel is held at all its positions. Several outputs are added with a random sign for each
    row, which takes one way back and has the same mean.
    """

    network: Network

    def add(self, accumulator: list[Array] | None, tile: Tile) -> list[Array]:
        steps, xp = [working_step(step) for step in self.network.steps], namespace(tile["x"])
        for slab in gradient_slabs(self.network, tile_fields(tile)["x"], ()).split(tile):
            values = [slab["x"]]
            for step in steps:
                values.append(step.forward(values[-1]))
            top, terms = values[-1], list[Array]()
            signs = random_choices(0, slab.start + xp.arange(len(slab)), top[0].size, 2)
            signal = (2 * signs - 1).astype(top.dtype).reshape(top.shape)
            for step in reversed(steps):
                z = values.pop()
                if isinstance(step, DenseStep):
                    terms.insert(0, _sums(z, signal, z.shape[-1]))
                step.receive(signal)
                signal = step.passed_down()
            terms.insert(0, _sums(values[0], signal, values[0][0].size))
            accumulator = terms if accumulator is None else self.merge(accumulator, terms)
        return accumulator or []

    def merge(self, first: list[Array], second: list[Array]) -> list[Array]:
        return [mine + theirs for mine, theirs in zip(first, second, strict=True)]

    def finish(self, total: list[Array], rows: int) -> list[Array]:
        means = [[sums[index] / rows for index in range(4)] for sums in total]
        return [(aa - 2 * z * ab + z * z * bb).clip(0) for z, aa, ab, bb in means]

    def cost(self, fields: Fields) -> Cost:
        x = fields["x"]
        units = x.width + sum(layer.width for layer in self.network.layers)
        slabs = gradient_slabs(self.network, x, ())
        copies = Cost(traffic=80 * units, accumulator=40 * units * slabs.rows)
        return slabs.cost + copies + sum_cost(4 * units)


def _sums(z: Array, signal: Array, units: int) -> Array:
    """Of z, and of the products of a = Σ z·signal and b = Σ signal over any positions."""
    z, signal = (each.reshape(len(z), -1, units).astype(np.float64) for each in (z, signal))
    a, b = (z * signal).sum(axis=1), signal.sum(axis=1)
    return namespace(z).stack([each.sum(axis=0) for each in (z.mean(axis=1), a * a, a * b, b * b)])
