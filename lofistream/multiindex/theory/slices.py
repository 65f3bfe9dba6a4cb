"""What the label says of z: e = E[z | y] and G = E[zzᵀ | y] − I, on slices of y."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

RESOLUTION = 1e-5  # smaller eigenvalues count as zero
_ERRORS = 6  # and so do those within this many standard errors of it
_CELLS = 4  # for each deviation of the noise
_NOISE_REACH = 7


@dataclass(frozen=True)
class Slices:
    """e and G come from two independent halves of the nodes, which are equal if they are exact.
    A product takes one factor from each, or else sampling error would look like signal."""

    labels: np.ndarray  # [slice]
    shares: np.ndarray  # [slice]
    means: np.ndarray  # e [half, slice, rank]
    excesses: np.ndarray  # G [half, slice, rank, rank]
    alike: int = 1  # how many neighbouring slices have the same sampling error

    @classmethod
    def exact(cls, labels: np.ndarray, shares: np.ndarray, *moments: np.ndarray) -> "Slices":
        means, excesses = (np.broadcast_to(part, (2, *part.shape)) for part in moments)
        return cls(labels, shares / shares.sum(), means, excesses)

    @classmethod
    def from_sums(cls, sums: np.ndarray, rank: int) -> "Slices":
        """`sums` [half, slice, term] are those of `moment_terms`."""
        sums = sums[:, sums[..., 0].sum(axis=0) > 0]
        masses, (first, second) = sums[..., 0].sum(axis=0), np.triu_indices(rank)
        means = sums / np.maximum(sums[..., :1], 1e-300)
        excesses = np.empty((*sums.shape[:2], rank, rank))
        excesses[..., first, second] = excesses[..., second, first] = means[..., 2 + rank :]
        labels = sums[..., 1].sum(axis=0) / masses
        return cls(labels, masses / masses.sum(), means[..., 2 : 2 + rank], excesses)

    @property
    def rank(self) -> int:
        return self.means.shape[-1]

    def seen_through(self, basis: np.ndarray) -> "Slices":
        """For the coordinates basisᵀz."""
        return replace(self, means=self.means @ basis, excesses=basis.T @ self.excesses @ basis)

    def merged(self, count: int) -> "Slices":
        """With each `count` neighbours as one."""
        starts = np.arange(0, len(self.shares), count)
        shares = np.add.reduceat(self.shares, starts)

        def mean(values: np.ndarray) -> np.ndarray:
            sums = np.add.reduceat(np.moveaxis(values, 1, -1) * self.shares, starts, axis=-1)
            return np.moveaxis(sums / shares, -1, 1)

        return Slices(mean(self.labels[None])[0], shares, mean(self.means), mean(self.excesses))

    def first(self) -> np.ndarray:
        """K₁ = E[e eᵀ]."""
        return cross_product(self.shares, self.means[..., None])

    def second(self) -> np.ndarray:
        """K₂ = E[G²]."""
        return cross_product(self.shares, self.excesses)

    def feedback(self) -> np.ndarray:
        """E[G ⊗ G], which takes a flattened M to E[G M G]."""
        rank, flat = self.rank, self.excesses.reshape(2, len(self.shares), -1, 1)
        pairs = cross_product(self.shares, flat).reshape([rank] * 4)
        return pairs.transpose(0, 2, 1, 3).reshape(rank**2, rank**2)

    def first_range(self, least: float = RESOLUTION) -> tuple[np.ndarray, np.ndarray]:
        return split_range(self.shares, self.means[..., None], least, self.alike)

    def second_range(
        self, least: float = RESOLUTION, within: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        basis = np.eye(self.rank) if within is None else within
        if not basis.size:
            return basis, basis
        seen, unseen = split_range(self.shares, basis.T @ self.excesses, least, self.alike)
        return basis @ seen, basis @ unseen

    def blurred(self, noise: float) -> "Slices":
        """The slices of y + noise·ε: an even grid, wherever there is a slice nearby."""
        if not noise:
            return self
        count, places = len(self.labels), self.labels * (_CELLS / noise)
        steps = np.arange(-_NOISE_REACH * _CELLS, _NOISE_REACH * _CELLS + 1)
        nearest = np.round(places)
        kernel = np.exp(-(((steps + (nearest - places)[:, None]) / _CELLS) ** 2) / 2)
        kernel *= (self.shares / kernel.sum(axis=1))[:, None]
        cells, numbers = np.unique((nearest[:, None] + steps).ravel(), return_inverse=True)
        sources = np.arange(count).repeat(len(steps))
        mixing = sparse.csr_array((kernel.ravel(), (numbers, sources)), (len(cells), count))
        shares = np.maximum(mixing.sum(axis=1), 1e-300)

        def mixed(halves: np.ndarray) -> np.ndarray:
            flat = [mixing @ half.reshape(count, -1) / shares[:, None] for half in halves]
            return np.reshape(flat, (2, len(cells), *halves.shape[2:]))

        labels = cells * (noise / _CELLS)
        return Slices(labels, shares, mixed(self.means), mixed(self.excesses), 4 * _CELLS)


def cross_product(shares: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Σ share·A Bᵀ, symmetrised, for `halves` (A, B) of shape [term, rank, column]."""
    product = np.tensordot(shares[:, None, None] * halves[0], halves[1], ([0, 2], [0, 2]))
    return (product + product.T) / 2


def split_range(
    shares: np.ndarray, halves: np.ndarray, least: float, alike: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases of the range of `cross_product`, strongest first, and of its null space."""
    values, vectors = np.linalg.eigh(cross_product(shares, halves))
    values, vectors = values[::-1], vectors[:, ::-1]
    variances = np.einsum("trc,rv->tvc", halves[0] - halves[1], vectors) ** 2 / 2
    errors = np.sqrt(alike * (shares**2 @ (variances**2).sum(axis=2)))
    real = values > least + _ERRORS * errors
    leading = vectors[np.abs(vectors).round(3).argmax(axis=0), np.arange(len(values))]
    vectors = vectors * np.sign(leading)
    return vectors[:, real], vectors[:, ~real]


def slice_edges(ordered: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """From sorted labels. A value that many of them share gets a slice of its own."""
    # Values that differ only by round-off are one, as 0.1 + 0.2 − 0.3 and 0 are.
    usual = max(abs(ordered[len(ordered) // 4]), abs(ordered[-len(ordered) // 4]))
    gaps = np.flatnonzero(np.diff(ordered) > 1e-13 * usual)
    if len(gaps) <= len(quantiles):
        return (ordered[gaps] + ordered[gaps + 1]) / 2
    places = (quantiles * (len(ordered) - 1)).astype(int)
    edges = ordered[places]
    shared = edges[edges == ordered[places + 1]]
    # A slice that spans a stretch with no labels would mix two clusters.
    inner = ordered[places[1] : places[-2]]
    widest = np.argpartition(np.diff(inner), -4)[-4:]
    return np.unique(np.concatenate([edges, np.nextafter(shared, np.inf), inner[widest + 1]]))


def moment_terms(z: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray | float]:
    """1, y, z and the upper triangle of zzᵀ − I, for z [rank, node]."""
    yield 1.0
    yield from (y, *z)
    for i, j in zip(*np.triu_indices(len(z)), strict=True):
        yield z[i] * z[j] - 1 if i == j else z[i] * z[j]


def slice_sums(
    numbers: np.ndarray, count: int, weights: np.ndarray, terms: Iterable[np.ndarray | float]
) -> np.ndarray:
    """[slice, term], for nodes that fall in the slices `numbers`."""
    return np.column_stack([np.bincount(numbers, weights * term, count) for term in terms])
