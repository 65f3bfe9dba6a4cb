"""The structured lift (SORF): random signs and Walsh–Hadamard transforms in place of a matrix."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import hadamard

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, beside, namespace, on_gpu
from lofistream.arrays.tile import Field, Fields, Tile, even_ranges, placeholder
from lofistream.features.activations import HOMOGENEOUS
from lofistream.features.base import FeatureMap
from lofistream.features.lift import RandomLift, activated, activation_cost
from lofistream.user_code import UserFunction

_LEAST_BLOCK = 64  # in smaller ones, three steps of signs do not yet look Gaussian
_FACTOR_BITS = 6
_EVEN_INPUTS = 340  # a dense product of so many inputs takes as long: 270 to 400 on two machines
_SLAB_VALUES = 2**17


@dataclass(frozen=True)
class StructuredLift(FeatureMap):
    """z = gain·σ(x R + bias), where each block of R is S₁ H S₂ H S₃ H for x padded with zeros."""

    signs: Array  # [step, block, entry]; each step also carries its share of the scale
    inputs: int
    width: int
    bias: Array | None
    activation: str | UserFunction
    gain: float

    @classmethod
    def draw(
        cls,
        x: Field,
        width: int,
        scale: float,
        activation: str | UserFunction,
        bias: float,
        seed: int,
    ) -> "StructuredLift":
        """Scaled as `RandomLift.draw` is: each block B of c·R has BᵀB = D·I, for its size D."""
        rng, shape = np.random.default_rng(seed), _shape(x.width, width)
        inner, gain = 1.0, 1 / math.sqrt(width)
        if activation in HOMOGENEOUS:
            inner, gain = gain, 1.0
        sizes = np.array([inner / scale, shape[2] ** -0.5, shape[2] ** -0.5])
        signs = (2 * rng.integers(0, 2, shape, np.int8) - 1) * sizes[:, None, None]
        offsets = (rng.standard_normal(width) * bias * inner).astype(x.dtype) if bias else None
        return cls(signs.astype(x.dtype), x.width, width, offsets, activation, gain)

    @property
    def beats_dense(self) -> bool:
        return self.inputs * self.width > _EVEN_INPUTS * self.signs[0].size

    def dense(self) -> RandomLift:
        """The same map, with R written out."""
        identity = namespace(self.signs).eye(self.inputs, dtype=self.signs.dtype)
        return RandomLift(self._product(identity), self.bias, self.activation, self.gain)

    def __call__(self, tile: Tile) -> Tile:
        z = self._product(tile.flat())
        return tile.updated(x=activated(z, self.bias, self.activation, self.gain))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((self.width,), self.signs.dtype)}

    def cost(self, before: Fields) -> Cost:
        operations = 2 * self.signs.size * sum(_factor_sizes(self.signs.shape[2]))
        size = self.signs[0].nbytes  # a GPU holds both buffers for a whole tile
        moved = Cost(traffic=4 * size, scratch=3 * size)
        activating = activation_cost(self.activation, self.fields(before)["x"])
        return product_cost(operations, self.signs.dtype) + moved + activating

    @cached_property
    def _factors(self) -> list[Array]:
        """H is their Kronecker product. Small matrix products are faster than any butterfly that
        NumPy can run."""
        sizes = _factor_sizes(self.signs.shape[2])
        return beside(self.signs, [hadamard(size, self.signs.dtype) for size in sizes])

    def _product(self, x: Array) -> Array:
        xp, (_, blocks, size) = namespace(x), self.signs.shape
        z = xp.empty((len(x), self.width), x.dtype)
        most = len(x) if on_gpu(x) else min(max(_SLAB_VALUES // (blocks * size), 1), len(x))
        buffers = xp.empty((2, most, blocks, size), x.dtype)
        for start, stop in even_ranges(len(x), most):
            now, spare = buffers[0, : stop - start], buffers[1, : stop - start]
            now[:, :, : self.inputs], now[:, :, self.inputs :] = x[start:stop, None], 0
            for step in range(3):
                now *= self.signs[step]
                inner = 1
                for factor in self._factors:
                    if inner == 1:
                        shape = (-1, min(size // len(factor), 64), len(factor))
                        xp.matmul(now.reshape(shape), factor, out=spare.reshape(shape))
                    else:
                        shape = (-1, len(factor), inner)
                        xp.matmul(factor, now.reshape(shape), out=spare.reshape(shape))
                    now, spare, inner = spare, now, inner * len(factor)
            z[start:stop] = now.reshape(stop - start, -1)[:, : self.width]
        return z


def structured_lift(
    x: Field, width: int, scale: float, activation: str | UserFunction, bias: float, seed: int
) -> StructuredLift | RandomLift:
    """In the form that is faster. Both give the same features."""
    lift = StructuredLift.draw(x, width, scale, activation, bias, seed)
    return lift if lift.beats_dense else lift.dense()


def planned_structured(
    x: Field, width: int, activation: str | UserFunction
) -> StructuredLift | RandomLift:
    signs = placeholder(*_shape(x.width, width), dtype=x.dtype)
    lift = StructuredLift(signs, x.width, width, None, activation, 1.0)
    dense = RandomLift(placeholder(x.width, width, dtype=x.dtype), None, activation, 1.0)
    return lift if lift.beats_dense else dense


def _shape(inputs: int, width: int) -> tuple[int, int, int]:
    size = max(1 << (inputs - 1).bit_length(), _LEAST_BLOCK)
    return 3, math.ceil(width / size), size


def _factor_sizes(size: int) -> list[int]:
    """The fewest powers of two, nearly equal and none too large, whose product is `size`."""
    bits = size.bit_length() - 1
    count = math.ceil(bits / _FACTOR_BITS)
    return [2 ** ((bits + index) // count) for index in reversed(range(count))]
