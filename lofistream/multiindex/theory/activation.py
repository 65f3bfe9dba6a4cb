"""An activation σ under the Gaussian law."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lofistream.data.generators.catalogue import hermite
from lofistream.errors import InputError
from lofistream.features.activations import ACTIVATIONS
from lofistream.features.slopes import slope
from lofistream.settings import name_or_function
from lofistream.user_code import UserFunction, named_function

_REACH, _PANEL, _PANEL_NODES = 12, 0.25, 6


@dataclass(frozen=True)
class Activation:
    named: str | UserFunction

    @classmethod
    def of(cls, activation: Any) -> "Activation":
        """From a lift's name for it, "module:function" or an elementwise function."""
        if isinstance(activation, UserFunction):
            return cls(activation)
        if callable(activation):
            return cls(UserFunction.of(activation))
        try:
            name = name_or_function(activation, ACTIVATIONS)
        except ValueError as error:
            raise InputError(f"activation: {error}") from None
        return cls(named_function(name))

    def __call__(self, t: np.ndarray) -> np.ndarray:
        function = ACTIVATIONS[self.named] if isinstance(self.named, str) else self.named
        return function(np.array(t, np.float64))

    def slope(self, t: np.ndarray) -> np.ndarray:
        if self.named == "step":
            raise InputError('The activation "step" has no gradient. Choose another.')
        return slope(np.array(t, np.float64), self.named).astype(np.float64)

    def coefficients(self, degree: int) -> np.ndarray:
        """b_k = E[σ(t) h_k(t)] for k up to `degree`."""
        return series(self, degree)

    @property
    def variance(self) -> float:
        return float(series(lambda t: self(t) ** 2, 0)[0] - self.coefficients(0)[0] ** 2)

    @property
    def slope_power(self) -> float:
        """E σ′(t)²."""
        return float(series(lambda t: self.slope(t) ** 2, 0)[0])


def activation_coefficients(activation: Any = "relu") -> tuple[float, float, float]:
    """(b₀, b₁, b⋆): σ's mean, its linear part, and the deviation of all the rest."""
    sigma = Activation.of(activation)
    mean, linear = sigma.coefficients(1).tolist()
    return mean, linear, math.sqrt(max(sigma.variance - linear**2, 0))


@cache
def panel_nodes() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for N(0, 1). Unlike Gauss–Hermite's, they allow a kink or a jump at 0."""
    offsets, widths = np.polynomial.legendre.leggauss(_PANEL_NODES)
    lefts = np.arange(-_REACH, _REACH, _PANEL)
    t = (lefts[:, None] + (offsets + 1) * _PANEL / 2).ravel()
    weights = np.tile(widths, len(lefts)) * np.exp(-t * t / 2)
    return t, weights / weights.sum()


def series(function: Callable[[np.ndarray], np.ndarray], degree: int) -> np.ndarray:
    """E[function(t) h_k(t)] for k up to `degree`."""
    t, weights = panel_nodes()
    weighted = weights * function(t)
    return np.array([weighted @ hermite(k, t) for k in range(degree + 1)])


def smoothed(
    function: Callable[[np.ndarray], np.ndarray], spread: float, reach: float, power: int = 0
) -> Callable[[np.ndarray], np.ndarray]:
    """τ -> E[t^power·function(τ + spread·t)], for |τ| up to `reach`.

    The table's cells have an edge at 0, so a jump there is integrated as well as a smooth piece.
    """
    cell = max(min(spread, 1) / 256, (reach + _REACH * spread) / 2**18)
    half = math.ceil(_REACH * spread / cell)
    count = math.ceil(reach / cell) + half + 1
    grid = (np.arange(-count, count) + 0.5) * cell
    t = np.arange(half, -half - 1, -1) * cell / spread
    weights = np.exp(-t * t / 2)
    size = 2 ** math.ceil(math.log2(len(grid) + len(t)))
    spectrum = np.fft.rfft(function(grid), size) * np.fft.rfft(weights * t**power, size)
    table = np.fft.irfft(spectrum)[half : half + len(grid)] / weights.sum()
    rises = np.diff(table)

    def look_up(shifts: np.ndarray) -> np.ndarray:
        places = (shifts - grid[0]) / cell
        cells = places.astype(np.intp)
        return table[cells] + (places - cells) * rises[cells]

    return look_up


def require_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if isinstance(number, bool) or not (
            isinstance(number, int | float | np.number) and number > 0
        ):
            raise InputError(f"{name} needs a number above 0, not {number!r}.")
