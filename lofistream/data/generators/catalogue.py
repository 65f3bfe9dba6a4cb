"""The links that have names. Each takes z [row, rank] on either device."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.settings import name_or_function

MOST_DEGREE = 12


def hermite(degree: int, z: Array) -> Array:
    """The orthonormal Hermite polynomial of each value."""
    earlier, current = 0.0, namespace(z).ones_like(z)
    for k in range(degree):
        earlier, current = current, (z * current - math.sqrt(k) * earlier) / math.sqrt(k + 1)
    return current


def sign(z: Array) -> Array:
    """±1, and never 0."""
    return 2.0 * (z > 0) - 1


def _product(z: Array) -> Array:
    return math.prod(z[:, k] for k in range(z.shape[1]))


def _staircase(z: Array) -> Array:
    total = z[:, -1]
    for k in reversed(range(z.shape[1] - 1)):
        total = z[:, k] * (1 + total)
    return total


@dataclass(frozen=True)
class Entry:
    function: Callable[[Array], Array]
    rank: int = 1
    any_rank: bool = False  # if so, `rank` is only the default


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "identity": np.positive,
    "sign": sign,
    "relu": lambda s: s.clip(0),
    "abs": np.abs,
}
CATALOGUE = {
    "linear": Entry(lambda z: z[:, 0]),
    "perceptron": Entry(lambda z: sign(z[:, 0])),
    "phase-retrieval": Entry(lambda z: z[:, 0] ** 2),
    "abs": Entry(lambda z: abs(z[:, 0])),
    "sine": Entry(lambda z: np.sin(z[:, 0])),
    "bump": Entry(lambda z: z[:, 0] ** 2 * np.exp(-(z[:, 0] ** 2))),
    "norm": Entry(lambda z: sum(z[:, k] ** 2 for k in range(z.shape[1])), 2, True),
    "monomial": Entry(_product, 2, True),
    "parity": Entry(lambda z: sign(_product(z)), 2, True),
    "committee": Entry(lambda z: sum(sign(z[:, k]) for k in range(z.shape[1])), 3, True),
    "two-layer": Entry(np.positive, 2, True),  # the link applies its activation and coefficients
    "staircase": Entry(_staircase, 3, True),
    "grand-staircase": Entry(lambda z: z[:, 0] ** 2 + sign(_product(z)), 3),
    **{
        f"hermite-{k}": Entry(lambda z, k=k: hermite(k, z[:, 0]))  # type: ignore[misc]
        for k in range(1, MOST_DEGREE + 1)
    },
}


def link_name(value: object) -> str:
    """A name in the catalogue, or "module:function"."""
    if isinstance(value, str) and ":" not in value:
        value = re.sub(r"[ _]", "-", value.strip())
    return name_or_function(value, CATALOGUE)
