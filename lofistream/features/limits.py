"""The kernel that a random lift tends to: K(g, g′) = E σ(rᵀg) σ(rᵀg′), for r ~ N(0, I).

Each is a function of the cosine between the two rows and of their lengths.
"""

import math
from collections.abc import Callable

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.features.lift import activated
from lofistream.user_code import UserFunction

SERIES_TERMS = 32
# The trapezoid rule converges as fast as Gauss's for a Gaussian weight, and minds a kink less.
_NODES = np.linspace(-12, 12, 481)
_WEIGHTS = np.exp(-(_NODES**2) / 2) * (_NODES[1] - _NODES[0]) / math.sqrt(2 * math.pi)
# Cosines [row, other], with the lengths of the rows [row, 1] and of the others [other].
ClosedForm = Callable[[Array, Array, Array], Array]


def _relu(cosines: Array, mine: Array, theirs: Array) -> Array:
    xp = namespace(cosines)
    kernel = xp.arccos(-cosines)  # π − θ
    kernel *= cosines
    kernel += xp.sqrt(1 - cosines * cosines)
    kernel *= mine / (2 * math.pi)
    kernel *= theirs
    return kernel


def _relu01(cosines: Array, mine: Array, theirs: Array) -> Array:
    affine = (1 - mine - theirs) / (2 * math.pi) - cosines * (mine / 4) * theirs
    return _relu(cosines, mine, theirs) + affine


def _erf(cosines: Array, mine: Array, theirs: Array) -> Array:
    xp = namespace(cosines)
    mine, theirs = (length / xp.sqrt(0.5 + length**2) for length in (mine, theirs))
    return xp.arcsin((cosines * mine * theirs).clip(-1, 1)) * (2 / math.pi)


def _step(cosines: Array, mine: Array, theirs: Array) -> Array:
    return namespace(cosines).arccos(-cosines) / (2 * math.pi) * (mine > 0) * (theirs > 0)


def _square(cosines: Array, mine: Array, theirs: Array) -> Array:
    return (1 + 2 * cosines * cosines) * mine**2 * theirs**2


def _identity(cosines: Array, mine: Array, theirs: Array) -> Array:
    return cosines * mine * theirs


def _sine(cosines: Array, mine: Array, theirs: Array) -> Array:
    return namespace(cosines).exp((cosines - 1) * (2 * mine) * theirs - (mine - theirs) ** 2)


CLOSED_FORMS: dict[str | UserFunction, ClosedForm] = {
    form.__name__[1:]: form for form in (_relu, _relu01, _erf, _step, _square, _identity, _sine)
}


def hermite_series(activation: str | UserFunction, lengths: Array) -> tuple[Array, Array]:
    """For t ~ N(0, 1) and each length ℓ: E σ(ℓt) He_j(t)/√j! as [term, row], and E σ(ℓt)².

    The kernel is Σ_j a_j(ℓ) a_j(ℓ′) cosʲ. Cut off anywhere it is still positive semidefinite,
    which a quadrature of each entry is not.
    """
    polynomials = [np.ones_like(_NODES), _NODES]
    for j in range(1, SERIES_TERMS - 1):
        raised = _NODES * polynomials[j] - math.sqrt(j) * polynomials[j - 1]
        polynomials.append(raised / math.sqrt(j + 1))
    tables = (_NODES, np.stack(polynomials) * _WEIGHTS, _WEIGHTS)
    nodes, basis, weights = beside(lengths, [table.astype(lengths.dtype) for table in tables])
    values = activated(lengths[:, None] * nodes, None, activation, 1.0)
    return basis @ values.T, (values * values) @ weights


def series_kernel(cosines: Array, mine: Array, theirs: Array) -> Array:
    """From the `hermite_series` of the rows and of the others."""
    kernel = mine[-1][:, None] * theirs[-1]
    for term in reversed(range(SERIES_TERMS - 1)):
        kernel *= cosines
        kernel += mine[term][:, None] * theirs[term]
    return kernel
