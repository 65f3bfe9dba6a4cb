"""A link's Hermite expansion, and the three exponents that set how many rows it takes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations_with_replacement

import numpy as np
from scipy.linalg import null_space

from lofistream.data.generators.catalogue import MOST_DEGREE, hermite
from lofistream.data.generators.link import Link, as_link
from lofistream.multiindex.theory.laws import label_edges
from lofistream.multiindex.theory.nodes import Nodes, draw_nodes, joint_nodes
from lofistream.multiindex.theory.recovery import subspaces
from lofistream.multiindex.theory.slices import slice_sums, split_range

_LEAST = 1e-4  # of a squared coefficient, as a share of the label's variance
_DEGREES = {1: MOST_DEGREE, 2: 8, 3: 6, 4: 6, 5: 6, 6: 6}  # how far to look, by rank
Term = tuple[int, ...]  # the degree in each coordinate


@dataclass(frozen=True)
class Exponents:
    """None stands for more than `searched`, the highest degree that was tried."""

    information: int | None  # the lowest degree in the link's expansion
    leap: int | None  # the highest degree that must be spent on new directions at once
    generative: int | None  # the lowest degree in any function of the label
    searched: int


def hermite_coefficients(
    link: Link | str, degree: int, transform: Callable[[np.ndarray], np.ndarray] | None = None
) -> dict[Term, float]:
    """E[y·h_J(z)] for each term J up to this total degree, or the same for `transform`(y)."""
    link = as_link(link)
    nodes = joint_nodes(link, noisy=transform is not None)
    weighted = nodes.weights * (transform(nodes.y) if transform else nodes.y)
    terms = [term for k in range(degree + 1) for term in terms_of(link.rank, k)]
    return {t: float(weighted @ h) for t, h in zip(terms, _values(nodes.z, terms), strict=True)}


def exponents(link: Link | str) -> Exponents:
    """A link's `information`, `leap` and `generative` exponents.

    Online SGD needs about d^(information − 1) rows to start and d^(leap − 1) to finish, and no
    efficient method starts with fewer than d^(generative/2).
    """
    link = replace(as_link(link), noise=0.0)  # additive noise changes none of them
    count, searched = 2**15 if link.rank == 1 else 2**17, _DEGREES.get(link.rank, 4)
    halves = [draw_nodes(link, count, seed) for seed in (0, 1)]
    jumps = list(_jumps(halves, searched))
    found = subspaces(link)
    if found.trivial.size or found.easy.size:
        generative: int | None = 1 if found.trivial.size else 2
    else:
        degrees = range(3, (jumps[0] if jumps else searched + 1))
        lowest = (k for k in degrees if _depends_on_label(link, halves, k))
        generative = next(lowest, jumps[0] if jumps else None)
    return Exponents(jumps[0] if jumps else None, max(jumps, default=None), generative, searched)


def terms_of(rank: int, degree: int) -> list[Term]:
    choices = combinations_with_replacement(range(rank), degree)
    return [tuple(chosen.count(k) for k in range(rank)) for chosen in choices]


def _values(z: np.ndarray, terms: Iterable[Term]) -> Iterator[np.ndarray]:
    """Each term's polynomial at the nodes."""
    known: dict[tuple[int, int], np.ndarray] = {}
    for term in terms:
        factors = [(k, degree) for k, degree in enumerate(term) if degree] or [(0, 0)]
        for k, degree in factors:
            if (k, degree) not in known:
                known[k, degree] = hermite(degree, np.ascontiguousarray(z[:, k]))
        yield math.prod((known[factor] for factor in factors[1:]), start=known[factors[0]])


def _jumps(halves: list[Nodes], searched: int) -> Iterator[int]:
    """The degree that each further set of directions costs, whatever basis the link is written in.
    It is the lowest that any term spends on the directions not yet known."""
    rank = halves[0].z.shape[1]
    centred = [half.y - half.weights @ half.y for half in halves]
    deviation = math.sqrt(halves[0].weights @ centred[0] ** 2) or 1.0
    weighted = [half.weights * y / deviation for half, y in zip(halves, centred, strict=True)]
    known = np.zeros((rank, 0))
    while (rest := null_space(known.T) if known.size else np.eye(rank)).size:
        turned = [half.z @ np.hstack([known, rest]) for half in halves]
        old, new = known.shape[1], rest.shape[1]
        for degree in range(1, searched + 1):
            # The gradient along the new directions, in the terms of one degree less.
            stems = [
                (*inner, *outer)
                for spent in range(searched - degree + 1 if old else 1)
                for inner in terms_of(old, spent)
                for outer in terms_of(new, degree - 1)
            ]
            raised = [_raised(stem, k) for stem in stems for k in range(old, rank)]
            terms = sorted(set(raised))
            gradients = []
            for z, labels in zip(turned, weighted, strict=True):
                found = dict(zip(terms, (labels @ h for h in _values(z, terms)), strict=True))
                gradients.append([found[term] for term in raised])
            scales = np.sqrt(np.array(stems)[:, old:] + 1)
            parts = np.reshape(gradients, (2, len(stems), new)) * scales
            directions, _ = split_range(np.ones(len(stems)), parts[..., None], _LEAST)
            if directions.size:
                known = np.hstack([known, rest @ directions])
                yield degree
                break
        else:
            return


def _raised(term: Term, coordinate: int) -> Term:
    return (*term[:coordinate], term[coordinate] + 1, *term[coordinate + 1 :])


def _depends_on_label(link: Link, halves: list[Nodes], degree: int) -> bool:
    """Whether E[h_J(z) | y] is not 0, for any term J of this degree."""
    edges, terms = label_edges(link, 128), terms_of(link.rank, degree)
    sums = np.array(
        [
            slice_sums(
                edges.searchsorted(half.y, "right"),
                len(edges) + 1,
                half.weights,
                chain([1.0], _values(half.z, terms)),
            )
            for half in halves
        ]
    )
    means = sums[..., 1:] / np.maximum(sums[..., :1], 1e-300)
    return bool(split_range(sums[..., 0].mean(axis=0), means[:, :, None], _LEAST)[0].size)
