"""The derivatives of the activations. None changes its argument."""

import math
from collections.abc import Callable

import numpy as np

from lofistream.arrays.device import Array
from lofistream.features.activations import hermite2, hermite3, sigmoid
from lofistream.features.lift import activated
from lofistream.user_code import UserFunction


def slope(t: Array, activation: str | UserFunction) -> Array:
    """σ′(t), for a matrix t. It is boolean for ReLU."""
    return slope_function(activation)(t)


def slope_function(activation: str | UserFunction) -> Callable[[Array], Array]:
    if isinstance(activation, str) and activation in _SLOPES:
        return _SLOPES[activation]

    def central_difference(t: Array) -> Array:
        """It keeps two thirds of the digits."""
        step = float(np.finfo(t.dtype).eps) ** (1 / 3)
        slopes = activated(t + step, None, activation, 0.5 / step)
        slopes -= activated(t - step, None, activation, 0.5 / step)
        return slopes

    return central_difference


def _gelu(t: Array) -> Array:
    density = np.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    return 0.5 + activated(t * 2**-0.5, None, "erf", 0.5) + t * density


# From σ(t) itself, where that saves computing it again.
FROM_VALUES: dict[str | UserFunction, Callable[[Array], Array]] = {
    "tanh": lambda z: 1 - z * z,
    "sigmoid": lambda z: z - z * z,
}
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda t: t > 0,
    "relu01": lambda t: np.sign(t) / 2,
    "tanh": lambda t: 1 - np.tanh(t) ** 2,
    "erf": lambda t: np.exp(-t * t) * (2 / math.sqrt(math.pi)),
    "sigmoid": lambda t: (1 - np.tanh(t / 2) ** 2) / 4,
    "gelu": _gelu,
    "square": lambda t: 2 * t,
    "identity": lambda t: 0 * t + 1,
    "sine": lambda t: 2 * np.cos(math.sqrt(2) * t + math.pi / 4),
    "softplus": lambda t: sigmoid(t.copy()),
    "hermite2": lambda t: math.sqrt(2) * t,
    "hermite3": lambda t: math.sqrt(3) * hermite2(t),
    "hermite4": lambda t: 2 * hermite3(t),
}
