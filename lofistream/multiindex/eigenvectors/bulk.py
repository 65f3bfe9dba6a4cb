"""What an eigenvalue of L(B) = Ê[x (xᵀB) T(y)] says when x is white, with no knowledge of U.

A row pulls the eigenvector towards itself. Its score u = Bᵀx would be (I − Q T) u without that
pull, where Q solves (λ − Ê[T (I − Q T)⁻¹]) Q = I/α. Inside the noise bulk there is no solution.
"""

import math
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Fields, Tile
from lofistream.linalg.orthogonal import fix_signs
from lofistream.multiindex.eigenvectors.search import weight_matrices
from lofistream.multiindex.theory.spectrum import LimitOperator
from lofistream.sums.moments import ArraySum

_EDGE_WIDTHS = 3.0  # of the largest eigenvalue's own fluctuation, which goes as d^(−2/3)


@dataclass(frozen=True)
class Cavity:
    reaction: np.ndarray  # Q
    pulls: np.ndarray  # F = Q T (I − Q T)⁻¹ at each node
    separation: float  # 1 − α‖Ê[F ⊗ F]‖: 0 at the edge of the bulk, and 1 far beyond it


@dataclass(frozen=True)
class Bulk:
    """The law of T(y), as `matrices` [node, r, r] with their `shares` of the rows."""

    matrices: np.ndarray
    shares: np.ndarray
    alpha: float
    whitened: bool  # by the rows' own covariance, which makes λ the eigenvalue 0 of T − λ

    def cavity(self, value: float) -> Cavity | None:
        """None inside the bulk."""
        identity = np.eye(self.matrices.shape[1])
        shift, value = (value, 0.0) if self.whitened else (0.0, value)
        matrices = self.matrices - shift * identity
        # The equation does not involve E[z zᵀ | y].
        if not (solved := LimitOperator(self.alpha, self.shares, matrices, identity).solve(value)):
            return None
        pulls, gap = (
            solved[0].transpose(0, 2, 1),
            value * identity - np.tensordot(self.shares, solved[1], 1),
        )
        return Cavity(np.linalg.inv(self.alpha * gap), pulls, max(1 - self.gain(pulls, pulls), 0))

    def gain(self, left: np.ndarray, right: np.ndarray) -> float:
        """The top eigenvalue of α Ê[left ⊗ right]."""
        size = left.shape[1] * right.shape[1]
        product = np.einsum("n,nij,nkl->ikjl", self.shares, left, right).reshape(size, size)
        return self.alpha * float(np.linalg.eigvals(product).real.max())

    def cavities(self, values: np.ndarray) -> list[Cavity]:
        """Of the descending eigenvalues that are beyond the bulk."""
        return list(takewhile(bool, map(self.cavity, values)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Pulls(ArraySum):
    """Ê‖Q T u‖² and Ê‖u − Q T u‖² for each eigenvector, whose scores u are x [row, r · vector].

    α times their ratio is the share of the eigenvector that is noise.
    """

    units: Array
    reactions: Array  # [vector, r, r]

    def term(self, tile: Tile) -> Array:
        scores = tile["x"].reshape(len(tile), -1, len(self.reactions)).astype(np.float64)
        weighted = weight_matrices(tile["w"], self.units) @ scores
        pulls = (self.reactions @ weighted.transpose(2, 1, 0)).transpose(2, 1, 0)
        return namespace(scores).stack([(a**2).sum(axis=(0, 1)) for a in (pulls, scores - pulls)])

    def cost(self, fields: Fields) -> Cost:
        size = 8 * (5 * fields["x"].width + self.units[0].size)
        return Cost(traffic=4 * size, scratch=size) + sum_cost(2 * len(self.reactions))


def least_separation(dimension: int) -> float:
    """The most that noise reaches, from the law of a Wigner matrix's top eigenvalue, θ + 1/θ."""
    half = 1 + _EDGE_WIDTHS * dimension ** (-2 / 3) / 2
    return 1 - (half + math.sqrt(half**2 - 1)) ** -2


def leading_span(
    vectors: np.ndarray, strengths: np.ndarray, width: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `rank` directions that eigenvectors [feature · coordinate, k] have most of, and how much.

    Each eigenvector counts by its strength, and then by its place.
    """
    if len(vectors) == width:
        return vectors[:, :rank], strengths[:rank]
    weights = strengths + 1e-3 * 0.5 ** np.arange(len(strengths))
    left, sizes, _ = np.linalg.svd((vectors * weights).reshape(width, -1), full_matrices=False)
    return fix_signs(left[:, :rank]), sizes[:rank]
