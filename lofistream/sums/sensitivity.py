"""How much each input moves some features of a dense network."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Fields, Tile
from lofistream.features.affine import Project, Standardize
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.features.lift import RandomLift
from lofistream.features.positions import repeated
from lofistream.features.reversible import DenseLift, Weights
from lofistream.sums.moments import ArraySum


@dataclass(frozen=True)
class Sensitivity(ArraySum):
    """Σ_j Ê|∂g_j/∂x| for each entry of x, where g = block @ z and z is x after `steps`."""

    steps: tuple[FeatureMap, ...]  # projections, standardising and random lifts
    block: Array  # [direction, feature]

    def term(self, tile: Tile) -> Array:
        xp, values = namespace(tile["x"]), [tile.flat()]
        for step in self.steps:
            values.append(step(Tile(0, {"x": values[-1]}))["x"])
        # [row, direction, feature], with one row for all until a lift tells them apart.
        signal = self.block.astype(values[0].dtype)[None]
        for step in reversed(self.steps):
            output = values.pop()
            if isinstance(step, Standardize):
                signal = signal * step.gain.astype(signal.dtype)
                continue
            assert isinstance(step, Project | RandomLift)
            if isinstance(step, RandomLift):
                lift = DenseLift(step.bias, step.activation, step.gain)
                weights = Weights(None, step.matrix, 1.0, None)
                slopes = lift.to_units(weights, [values[-1], output], xp.ones_like(output))
                signal = signal * slopes[:, None]
            flat = matmul(signal.reshape(-1, signal.shape[-1]), step.matrix.T)
            signal = flat.reshape(*signal.shape[:2], -1)
        return abs(signal).sum(axis=1).sum(axis=0, dtype=np.float64) * (len(tile) // len(signal))

    def cost(self, fields: Fields) -> Cost:
        x, forward = fields["x"], trace_maps(self.steps, fields)[1]
        if not self.steps:
            return sum_cost(x.width) + Cost(accumulator=2 * self.block.size * x.dtype.itemsize)
        back = forward + Cost(traffic=2 * x.nbytes, scratch=2 * x.nbytes)
        return repeated(back, len(self.block) + 2) + sum_cost(x.width)
