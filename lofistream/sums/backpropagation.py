"""A network's gradient, as a sum over rows."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, array_bytes, map_arrays, namespace
from lofistream.arrays.tile import Fields, Tile
from lofistream.engine.passes import Statistic
from lofistream.errors import InputError
from lofistream.features.backpropagation import (
    Backpropagation,
    Loss,
    T,
    add_gradients,
    copied,
    gradient_slabs,
    row_losses,
)
from lofistream.features.network import Network
from lofistream.features.positions import tile_fields

_Sums = list[list[Array]]  # each trained layer's gradient, and then the loss


class Diverged(InputError):
    """Gradient descent overflowed."""


@dataclass(frozen=True)
class NetworkGradient(Statistic[tuple[float, _Sums]]):
    """Ê[loss], and its gradient in the matrix and any bias of each layer that is not `frozen`."""

    network: Network
    loss: Loss = "squared"
    frozen: tuple[int, ...] = ()

    def add(self, accumulator: _Sums | None, tile: Tile) -> _Sums:
        rows, xp = examples(tile), namespace(tile["x"])
        slabs = gradient_slabs(self.network, tile_fields(rows)["x"], self.frozen).split(rows)
        outputs, terms = Backpropagation(self.network, self.loss, self.frozen).gradient(slabs, 1.0)
        losses = row_losses(self.loss, xp.concatenate(outputs), rows["target"])
        terms.append([losses.sum(keepdims=True)])
        if accumulator is None:
            return map_arrays(lambda term: term.astype(np.float64), terms)
        return add_gradients(accumulator, terms)

    def seal(self, accumulator: _Sums) -> _Sums:
        return require_finite(accumulator)

    def merge(self, first: _Sums, second: _Sums) -> _Sums:
        return add_gradients(copied(first), second)

    def finish(self, total: _Sums, rows: int) -> tuple[float, _Sums]:
        *gradients, (loss,) = map_arrays(lambda array: array / rows, total)
        return float(loss[0]), gradients

    def cost(self, fields: Fields) -> Cost:
        terms = Cost(accumulator=2 * array_bytes(self.network))
        slabs = gradient_slabs(self.network, fields["x"], self.frozen)
        return slabs.cost + terms + sum_cost(self.network.parameters)


def examples(tile: Tile) -> Tile:
    """x, and in its type "target" [row, output], which is y if the tile has none."""
    targets = tile.flat("target" if "target" in tile.arrays else "y")
    return Tile(tile.start, {"x": tile["x"], "target": targets.astype(tile["x"].dtype)})


def require_finite(value: T) -> T:
    def check(array: Array) -> Array:
        if not namespace(array).isfinite(array).all():
            raise Diverged("Gradient descent diverged.")
        return array

    return map_arrays(check, value)
