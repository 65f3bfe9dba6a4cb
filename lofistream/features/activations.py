"""Activations. Each may overwrite its argument."""

import math
from collections.abc import Callable
from importlib import import_module

import numpy as np

from lofistream.arrays.device import Array


def relu(t: Array) -> Array:
    return np.maximum(t, 0, out=t)


def relu01(t: Array) -> Array:
    """ReLU without its Hermite degrees 0 and 1: |t|/2 − 1/√(2π)."""
    np.abs(t, out=t)
    t *= 0.5
    t -= 1 / math.sqrt(2 * math.pi)
    return t


def tanh(t: Array) -> Array:
    return np.tanh(t, out=t)


def erf(t: Array) -> Array:
    return import_module("scipy.special").erf(t, out=t)


def sigmoid(t: Array) -> Array:
    # Through tanh, which has a vectorised loop and cannot overflow.
    t *= 0.5
    tanh(t)
    t += 1
    t *= 0.5
    return t


def gelu(t: Array) -> Array:
    t *= import_module("scipy.special").ndtr(t)
    return t


def step(t: Array) -> Array:
    return (t > 0).astype(t.dtype)


def square(t: Array) -> Array:
    t *= t
    return t


def identity(t: Array) -> Array:
    return t


def sine(t: Array) -> Array:
    """√2·sin(√2 t + π/4): random features of the Gaussian kernel."""
    t *= math.sqrt(2)
    t += math.pi / 4
    np.sin(t, out=t)
    t *= math.sqrt(2)
    return t


def softplus(t: Array) -> Array:
    """log(1 + eᵗ) − log 2, in a form that keeps its digits near 0 and cannot overflow."""
    tail = np.expm1(-np.abs(t))
    tail *= 0.5
    relu(t)
    t += np.log1p(tail, out=tail)
    return t


def hermite2(t: Array) -> Array:
    """This and the next two are Hermite polynomials, of variance 1 for t ~ N(0, 1)."""
    return (t * t - 1) * 2**-0.5


def hermite3(t: Array) -> Array:
    return (t * t - 3) * t * 6**-0.5


def hermite4(t: Array) -> Array:
    t *= t
    return ((t - 6) * t + 3) * 24**-0.5


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    function.__name__: function
    for function in (
        *(relu, relu01, tanh, erf, sigmoid, gelu, step, square, identity, sine),
        *(softplus, hermite2, hermite3, hermite4),
    )
}
# The same, as C++ expressions in t for a GPU's fused kernel.
EXPRESSIONS = {
    "relu": "t < 0 ? 0 : t",
    "relu01": f"fabs(t) / 2 - T({1 / math.sqrt(2 * math.pi)})",
    "tanh": "tanh(t)",
    "erf": "erf(t)",
    "sigmoid": "(tanh(t / 2) + 1) / 2",
    "gelu": f"t * erfc(-t * T({math.sqrt(0.5)})) / 2",
    "step": "t > 0",
    "square": "t * t",
    "identity": "t",
    "sine": f"T({math.sqrt(2)}) * sin(T({math.sqrt(2)}) * t + T({math.pi / 4}))",
    "softplus": "(t < 0 ? 0 : t) + log1p(expm1(-fabs(t)) / 2)",
    "hermite2": f"(t * t - 1) * T({2**-0.5})",
    "hermite3": f"(t * t - 3) * t * T({6**-0.5})",
    "hermite4": f"((t * t - 6) * t * t + 3) * T({24**-0.5})",
}
# σ(a·t) = a·σ(t) for a > 0, so a lift's 1/√p can move into its matrix.
HOMOGENEOUS = ("relu", "identity")
# These never fall as t grows.
RISING = ("relu", "tanh", "erf", "sigmoid", "step", "identity", "softplus")
