"""A link's slices: by one-dimensional quadrature where its form allows, and else by sampling."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from lofistream.data.generators.link import Link
from lofistream.multiindex.denoisers import denoise
from lofistream.multiindex.theory.nodes import check_rank, draw_nodes
from lofistream.multiindex.theory.slices import Slices, moment_terms, slice_edges, slice_sums

MOST_EXACT_RANK = 12
SLICES = 2048
_BATCH = 2**18


def slices_of(link: Link, slices: int = SLICES, effort: int = 1) -> Slices:
    """In order of their labels. A sampled link gets about `slices`, from `effort` times the usual
    number of nodes. Additive noise is integrated, never sampled."""
    return _computed(link, slices, effort)


def noiseless_slices(link: Link, slices: int, effort: int) -> Slices:
    return _computed(replace(link, noise=0.0), slices, effort)


@lru_cache(maxsize=16)
def _computed(link: Link, slices: int, effort: int) -> Slices:
    if link.noise:
        return noiseless_slices(link, slices, effort).blurred(link.noise)
    if rule := exact_rule(link):
        check_rank(link, MOST_EXACT_RANK)
        return rule(link)
    check_rank(link)
    edges, batches = label_edges(link, slices), effort * (1 if link.rank == 1 else 4)
    sums = np.zeros((2, len(edges) + 1, (link.rank + 1) * (link.rank + 2) // 2 + 1))
    for half, batch in product(range(2), range(batches)):
        nodes = draw_nodes(link, _BATCH, half, skip=batch * _BATCH)
        terms = moment_terms(np.ascontiguousarray(nodes.z.T), nodes.y)
        numbers = edges.searchsorted(nodes.y, "right")
        sums[half] += slice_sums(numbers, len(edges) + 1, nodes.weights, terms)
    return Slices.from_sums(sums, link.rank)


def label_edges(link: Link, slices: int) -> np.ndarray:
    """For the labels before additive noise. Slices hold equally many nodes, so the tails are cut
    finely."""
    pilot = draw_nodes(link, 2**16, seed=2, noisy=False)
    return slice_edges(np.sort(pilot.y), np.arange(1, slices) / slices)


def exact_rule(link: Link) -> Callable[[Link], Slices] | None:
    if link.catalogued and link.activation == "sign":
        return _of_signs
    if not link.catalogued or (link.name, link.rank) == ("monomial", 1):
        return None
    return _RULES.get(link.name)


def _of_signs(link: Link) -> Slices:
    corners = np.array(list(product((-1.0, 1.0), repeat=link.rank)))
    labels, numbers = np.unique(link(corners).round(12), return_inverse=True)
    members = numbers == np.arange(len(labels))[:, None]
    shares = members.sum(axis=1)
    # Within an orthant the coordinates are independent, with mean ±√(2/π) and mean square 1.
    means = math.sqrt(2 / math.pi) * corners
    squares = (means[:, :, None] * means[:, None]) * (1 - np.eye(link.rank))
    averaging = members / shares[:, None]
    return Slices.exact(labels, shares, averaging @ means, np.tensordot(averaging, squares, 1))


def _of_norm(link: Link) -> Slices:
    rank, radii = link.rank, np.arange(0.001, 10, 0.002)
    shares = radii ** (rank - 1) * np.exp(-(radii**2) / 2)
    excesses = (radii**2 / rank - 1)[:, None, None] * np.eye(rank)
    return Slices.exact(radii**2, shares, np.zeros((len(radii), rank)), excesses)


def _of_monomial(link: Link) -> Slices:
    """log |y| is a sum of independent terms, so its density is a convolution."""
    rank, step, below = link.rank, 0.01, 3000
    sizes = np.exp(step * np.arange(-below, 1200))
    factor = sizes * np.exp(-(sizes**2) / 2)
    density, weighted = factor, factor * sizes**2  # without and with z₁²
    for _ in range(rank - 1):
        density, weighted = (
            np.convolve(part, factor)[below : below + len(sizes)] for part in (density, weighted)
        )
    kept = density > 1e-16 * density.max()
    labels = np.concatenate([-sizes[kept][::-1], sizes[kept]])
    shares, weighted = (np.concatenate([p[kept][::-1], p[kept]]) for p in (density, weighted))
    excesses = (weighted / shares - 1)[:, None, None] * np.eye(rank)
    if rank == 2:  # any more factors would leave the sign of z₁z₂ open
        excesses[:, 0, 1] = excesses[:, 1, 0] = labels
    return Slices.exact(labels, shares, np.zeros((len(labels), rank)), excesses)


def _of_one_square(link: Link) -> Slices:
    """A label that is a function of z₁² and of at most one fair sign has few enough nodes to
    go through the denoiser."""
    sizes = np.arange(0.0005, 8, 0.001)
    z = np.ones((2 * len(sizes), link.rank))
    z[:, -1], z[:, 0] = np.tile([-1, 1], len(sizes)), sizes.repeat(2)
    labels, first = np.unique(link(z), return_index=True)
    denoised = denoise(link, labels, np.zeros((len(labels), link.rank)), np.eye(link.rank))
    return Slices.exact(labels, np.exp(-(z[first, 0] ** 2) / 2), denoised.g, denoised.jacobian)


_RULES = {
    "perceptron": _of_signs,
    "parity": _of_signs,
    "committee": _of_signs,
    "norm": _of_norm,
    "monomial": _of_monomial,
    "phase-retrieval": _of_one_square,
    "abs": _of_one_square,
    "grand-staircase": _of_one_square,
}
