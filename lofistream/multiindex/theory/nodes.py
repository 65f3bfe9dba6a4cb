"""Quadrature over the joint law of z and y."""

import math
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import numpy as np
from scipy.special import ndtri

from lofistream.data.generators.link import Link
from lofistream.errors import InputError

MOST_RANK = 8
WIDENING = 1.2  # of the points' deviation, shared between their coordinates
_BITS = 30


@dataclass(frozen=True)
class Nodes:
    """E F(z, y) ≈ weights @ F(z, y)."""

    z: np.ndarray  # [node, rank]
    y: np.ndarray
    weights: np.ndarray


def check_rank(link: Link, most: int = MOST_RANK, purpose: str = "the theory") -> None:
    if link.rank > most:
        raise InputError(
            f"The link {link.name!r} has rank {link.rank}, which is too high for quadrature: "
            f"{purpose} takes a rank of at most {most}. Use fewer hidden coordinates."
        )


def check_alpha(alpha: float) -> None:
    if not (isinstance(alpha, Real) and 0 < alpha < math.inf):
        raise InputError(f"alpha is n/d, and must be a positive number, not {alpha!r}.")


def normal_points(count: int, width: int, seed: int = 0, skip: int = 0) -> np.ndarray:
    """[count, width] evenly spread N(0, I) points, for a `count` that is a power of two.
    Each seed scrambles the Sobol sequence independently."""
    from scipy.stats import qmc

    sequence = qmc.Sobol(width, bits=_BITS, seed=seed)
    uniform = (sequence.fast_forward(skip) if skip else sequence).random(count)
    uniform += 2.0 ** -(_BITS + 1)
    return ndtri(uniform, out=uniform)


def wide_points(
    count: int, width: int, seed: int = 0, skip: int = 0, widening: float = WIDENING
) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for N(0, I). They are drawn wider, since polynomials live in the tails."""
    z = normal_points(count, width, seed, skip)
    scale = 1 + widening / width
    weights = np.exp(np.einsum("ij,ij->i", z, z) * ((1 - scale**2) / 2))
    z *= scale
    return z, weights / weights.sum()


def draw_nodes(
    link: Link, count: int, seed: int = 0, skip: int = 0, *, noisy: bool = True
) -> Nodes:
    """Without `noisy`, y leaves out additive noise, though not a sampler's."""
    check_rank(link)
    random = link.sampler is not None or (noisy and link.noise > 0)
    if not random:
        z, weights = wide_points(count, link.rank, seed, skip)
        return Nodes(z, link(z), weights)
    points, weights = wide_points(count, link.rank + 1, seed, skip)
    z = points[:, :-1]
    return Nodes(z, link.labels(z, points[:, -1]), weights)


@lru_cache(maxsize=4)
def joint_nodes(link: Link, *, noisy: bool = True) -> Nodes:
    """Enough nodes for means of low degree to about 1e-4, or 1e-3 above rank 1. Read only."""
    return draw_nodes(link, 2**16 if link.rank == 1 else 2**18, noisy=noisy)
