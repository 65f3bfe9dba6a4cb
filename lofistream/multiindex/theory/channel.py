"""What a row's label adds, once ω is known to overlap M: g and ∂g over the law of (y, ω)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from lofistream.data.generators.link import Link
from lofistream.errors import InputError
from lofistream.multiindex.denoisers import denoise
from lofistream.multiindex.denoisers.methods import method_for
from lofistream.multiindex.theory.nodes import check_rank, normal_points, wide_points
from lofistream.multiindex.theory.slices import Slices, moment_terms, slice_edges, slice_sums

LEAST_VARIANCE = 1e-6
_MOST_DENOISER_NODES = 700  # beyond which slicing is the faster
_PRIORS = 256
_DRAWS = 2048  # for each prior and half
_TAIL_SHARE = 1 / 320  # of the draws, in the outermost slices


def of_eigenvalues(matrix: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def channel_for(link: Link, points: int | None = None) -> "Denoising | Slicing":
    """The same points serve every M, so that iterations are deterministic."""
    check_rank(link)
    with suppress(InputError):  # a link with no denoiser can still be sliced
        nodes = 1 if link.denoiser else method_for(link).nodes
        if nodes <= _MOST_DENOISER_NODES:
            return Denoising(link, points or (2**14 if nodes <= 50 else 2**13))
    return Slicing(link, max(points // 64, 16)) if points else Slicing(link)


@dataclass(frozen=True)
class Denoising:
    link: Link
    points: int
    resolution = 1e-4  # of an overlap

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, ...]:
        rank, random = self.link.rank, bool(self.link.noise or self.link.sampler)
        points, weights = wide_points(self.points, 2 * rank + random)
        z = points[:, :rank]
        return z, points[:, rank : 2 * rank], self.link.labels(z, points[:, -1]), weights

    def at(self, overlap: np.ndarray) -> Slices:
        """Each node is a slice. ω is drawn given z, so that the labels never change."""
        z, extra, y, weights = self._nodes
        overlap = of_eigenvalues(overlap, lambda m: m.clip(0, 1 - LEAST_VARIANCE))
        spread = of_eigenvalues(overlap, lambda m: np.sqrt((m - m * m).clip(0)))
        covariance = np.eye(self.link.rank) - overlap
        denoised = denoise(self.link, y, z @ overlap + extra @ spread, covariance)
        return Slices.exact(y, weights, denoised.g, denoised.jacobian)


@dataclass(frozen=True)
class Slicing:
    """For each of a few ω, draw many z and slice their labels. It needs only samples of y."""

    link: Link
    priors: int = _PRIORS
    slices: int = 64
    resolution = 2e-3

    def finer(self) -> "Slicing":
        """About a third of the error, in five times the time."""
        return Slicing(self.link, 4 * self.priors, 2 * self.slices)

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, ...]:
        rank, random = self.link.rank, bool(self.link.noise or self.link.sampler)
        centres, weights = wide_points(self.priors // 2, rank, seed=2)
        centres, weights = np.concatenate([centres, -centres]), np.tile(weights, 2) / 2
        # Near M = 0 everything is quadratic in ω, so its second moments are made exact.
        centres = centres @ of_eigenvalues(centres.T * weights @ centres, lambda v: v**-0.5)
        return centres, weights, _draws(min(self.priors, _PRIORS), rank + random)

    def at(self, overlap: np.ndarray) -> Slices:
        (centres, weights, draws), rank = self._nodes, self.link.rank
        root = of_eigenvalues(overlap, lambda m: np.sqrt(m.clip(0, 1 - LEAST_VARIANCE)))
        spread = of_eigenvalues(overlap, lambda m: np.sqrt((1 - m).clip(LEAST_VARIANCE, 1)))
        steps, even = np.arange(1, self.slices) / self.slices, _TAIL_SHARE * self.slices
        quantiles = even * steps + (1 - even) * np.sin(np.pi / 2 * steps) ** 2  # close in the tails
        half, sums = np.arange(2).repeat(_DRAWS), []
        for number, (omega, weight) in enumerate(zip(centres @ root, weights, strict=True)):
            own = draws[:, number % _PRIORS]
            unit = own[:rank]
            y = self.link.labels((spread @ unit + omega[:, None]).T, own[-1])
            edges = slice_edges(np.sort(y), quantiles)
            count = len(edges) + 1
            numbers = edges.searchsorted(y, "right") + count * half
            terms = slice_sums(numbers, 2 * count, np.full(len(y), weight), moment_terms(unit, y))
            sums.append(terms.reshape(2, count, -1))
        slices = Slices.from_sums(np.concatenate(sums, axis=1), rank)
        return slices.seen_through(np.linalg.inv(spread))


@lru_cache(maxsize=1)
def _draws(sets: int, width: int) -> np.ndarray:
    """[width, set, node]. Each set has two independent halves."""
    halves = [normal_points(sets * _DRAWS, width, half).T for half in (0, 1)]
    draws = np.stack([half.reshape(-1, sets, _DRAWS) for half in halves], axis=2)
    return draws.reshape(width, sets, 2 * _DRAWS)
