"""Which way each link's posterior is computed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.data.generators.link import Link
from lofistream.errors import InputError
from lofistream.multiindex.denoisers import products, signs, spheres
from lofistream.multiindex.denoisers.curves import curve, mirrored, pieces
from lofistream.multiindex.denoisers.grid import on_grid
from lofistream.multiindex.denoisers.posterior import NEVER, Posterior
from lofistream.multiindex.denoisers.rules import Ladder
from lofistream.multiindex.theory.nodes import check_rank

MOST_GRID_RANK = 3
MOST_NESTED_RANK = 4
_GRID_WORK = 1500
_LAST_COUNTS = (1, 1024, 256, 72)  # by the number of nested axes


@dataclass(frozen=True)
class Method:
    # From y, ω, V, the nodes along each axis, and each row's reach.
    solve: Callable[[Array, Array, np.ndarray, int, Array], Posterior]
    ladder: Ladder
    nodes: int  # that a usual row takes in all
    node_work: int = 9000  # float32 operations that take as long as one, with its refinements

    def posterior(self, y: Array, omega: Array, covariance: np.ndarray) -> Posterior:
        def solve(rows: Array, count: int, reach: Array) -> Posterior:
            return self.solve(y[rows], omega[:, rows], covariance, count, reach)

        with np.errstate(divide="ignore", over="ignore", under="ignore"):
            return self.ladder.climb(solve, omega)


def method_for(link: Link) -> Method:
    """Raises an InputError if there is none."""
    name, rank, noise = link.name if link.catalogued else "", link.rank, link.noise
    if name in ("linear", "hermite-1", "monomial", "staircase"):
        check_rank(link, MOST_NESTED_RANK, "its denoiser")
        solve = products.staircase if name == "staircase" and rank > 1 else products.monomial
        ladder = _ladder(32, rank - 1)
        if rank == 2:  # where more nodes cost little
            ladder = replace(_ladder(40 if noise else 48, 1), roughness=0.001)
        return Method(lambda y, *prior: solve(y, noise, *prior), ladder, 40 ** (rank - 1))
    if name in ("perceptron", "parity", "committee") or link.activation == "sign":
        check_rank(link, MOST_NESTED_RANK, "its denoiser")
        ladder = _ladder(24, rank - 1, usual=max(rank - 2, 0))
        nodes = 8 * 48 ** max(rank - 2, 0)
        return Method(lambda *given: signs.of_signs(link, *given), ladder, nodes)
    if name == "grand-staircase":
        ladder, nodes = _ladder(24, 1, usual=int(noise > 0)), 600 if noise else 30
        return Method(lambda y, *prior: signs.grand_staircase(y, noise, *prior), ladder, nodes)
    if name in ("phase-retrieval", "abs") and not noise:
        return Method(lambda y, omega, v, *_: _two_roots(name, y, omega, v), Ladder(), 4)
    if name == "norm":
        nodes = spheres.NODES * rank
        ladder = Ladder(slab_nodes=nodes)
        return Method(lambda y, omega, v, *_: spheres.sphere(y, noise, omega, v), ladder, 2 * nodes)
    if rank == 1 and not link.sampler:
        ladder, nodes = _ladder(24, int(noise > 0)), len(pieces(link)) * (30 if noise else 6)
        return Method(lambda *given: _of_rank_one(link, ladder.first, *given), ladder, nodes)
    return _grid_method(link)


def _ladder(first: int, axes: int, usual: int | None = None) -> Ladder:
    """`usual` is how many of the axes most rows need, if not all."""
    return Ladder(
        first, _LAST_COUNTS[axes], axes, slab_nodes=first ** (axes if usual is None else usual)
    )


def _grid_method(link: Link) -> Method:
    check_rank(link, MOST_GRID_RANK, "the denoiser")
    if link.sampler and not link.log_likelihood:
        raise InputError(
            f"The link {link.name!r} has only a sampler, and the denoiser needs log P(y | z). "
            "Give it a log_likelihood."
        )
    if not (link.sampler or link.noise or link.levels):
        raise InputError(
            f"The link {link.name!r} is noiseless and continuous, so a grid cannot resolve its "
            "posterior. Assume some noise, about a tenth of the labels' deviation, as in "
            f"Link(function, rank={link.rank}, noise=0.1). Or give it a denoiser."
        )
    first, last, roughness = ((48, 4096, 0.005), (32, 546, 0.05), (24, 81, 0.15))[link.rank - 1]
    ladder = Ladder(first, last, link.rank, roughness, first**link.rank)
    return Method(
        lambda *given: on_grid(link, *given), ladder, (2 * first) ** link.rank, _GRID_WORK
    )


def _of_rank_one(
    link: Link, first: int, y: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    """If the noise is wide enough for the link's steepest part, a short grid is tried first."""
    xp = namespace(y)
    rise = max(piece.steepest for piece in pieces(link)) * math.sqrt(covariance[0, 0])
    if count > first or rise >= 6 * link.noise:
        return curve(link, y, omega, covariance, count)
    whole = on_grid(link, y, omega, covariance, 24 + round(10 * rise / link.noise), reach)
    # An unlikely label may have a better explanation outside the grid.
    if len(rows := xp.flatnonzero(whole.log_mass + math.log(link.noise) < -8)):
        whole.put(rows, curve(link, y[rows], omega[:, rows], covariance, count))
    return whole


def _two_roots(name: str, y: Array, omega: Array, covariance: np.ndarray) -> Posterior:
    xp = namespace(y)
    root = xp.maximum(y, 1e-30) if name == "abs" else xp.sqrt(xp.maximum(y, 1e-30))
    both = mirrored(root, omega, float(covariance[0, 0]))
    return both.times(xp.where(y < 0, NEVER, 0.0 if name == "abs" else -xp.log(2 * root)))
