"""The objective of refinement: y ≈ φ(s), for a score s of a few directions and a learned link φ."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.engine.passes import Pass
from lofistream.engine.stream import Stream
from lofistream.features.draws import HoldOut
from lofistream.features.link import Link, best_coefficients, mean_square_error
from lofistream.features.views import View
from lofistream.linalg.orthogonal import fix_signs
from lofistream.sums.residuals import Residuals, ResidualSums
from lofistream.sums.spread import Columns

_DAMPING = 0.1
_LEAST_VARIANCE = 1e-4  # of standardised labels; held-out ones that hardly vary can judge nothing


@dataclass(frozen=True)
class SingleIndex:
    """½ Ê(φ(s) − y)² + ½ μ‖V‖² for one link φ and penalty μ. A position is V, flat, and then b."""

    stream: Stream
    view: View
    hold_out: HoldOut
    signs: np.ndarray
    labels: Columns
    feature_square: float  # Ê z², for one feature
    link: Link
    penalty: float = 0.0

    def isotropic_mean(self, block: np.ndarray) -> float:
        """The score's mean, were the features white. Subtracting it uncouples V's size from b."""
        return self.feature_square * float(np.einsum("fc,fc->c", block, block) @ self.signs)

    def sums(self, position: np.ndarray) -> ResidualSums:
        block = self._block(position)
        residuals = Residuals(
            block.astype(self.stream.features.fields["x"].dtype),
            self.signs,
            float(position[-1]) + self.isotropic_mean(block),
            self.link,
            float(self.labels.mean[0]),
            math.sqrt(self.labels.variance[0]),
            self.view,
        )
        return self.stream.run(Pass((residuals,), (self.hold_out,)))[0]

    def penalized(self, sums: ResidualSums, strength: float) -> "SingleIndex":
        """With μ at `strength` times the noise in Ê[w z zᵀ], which falls with the residuals."""
        noise = math.sqrt(sums.weights[1] * len(sums.gradient)) / sums.fitted[0, 0]
        return replace(self, penalty=strength * noise * self.feature_square)

    def objective(self, position: np.ndarray, sums: ResidualSums) -> tuple[float, np.ndarray]:
        block, rows = self._block(position), sums.fitted[0, 0]
        mean_weight = sums.weights[0] / rows
        error = mean_square_error(sums.fitted, self.link.coefficients)
        shrinking = self.penalty - 2 * self.feature_square * mean_weight * self.signs
        gradient = np.append(sums.gradient / rows + block * shrinking, -mean_weight)
        return (error + self.penalty * float(np.vdot(block, block))) / 2, gradient

    def preconditioner(self, sums: ResidualSums) -> Callable[[np.ndarray], np.ndarray]:
        """Gauss–Newton across the columns, so that weak directions move as fast as strong ones."""
        curvature = sums.curvature / sums.fitted[0, 0]
        columns = self.feature_square * curvature[:-1, :-1]
        damping = self.penalty + _DAMPING * columns.diagonal().max() or 1.0
        inverse = np.linalg.inv(columns + damping * np.eye(len(columns)))
        return lambda vector: np.append(
            self._block(vector) @ inverse, vector[-1] / (curvature[-1, -1] or 1.0)
        )

    def directions(
        self, position: np.ndarray, rank: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The linear direction, and the leading eigenvectors and values of V diag(signs) Vᵀ."""
        block, squared = self._block(position), self.signs != 0
        basis, triangle = np.linalg.qr(block[:, squared])
        values, rotation = np.linalg.eigh((triangle * self.signs[squared]) @ triangle.T)
        leading = np.argsort(-np.abs(values))[:rank]
        linear = block[:, ~squared] / (np.linalg.norm(block[:, ~squared]) or 1.0)
        return linear, fix_signs(basis @ rotation[:, leading]), values[leading]

    def narrowed(self, position: np.ndarray, count: int) -> tuple["SingleIndex", np.ndarray]:
        """With only the `count` strongest squared directions."""
        _, vectors, values = self.directions(position, count)
        linear = self.signs == 0
        block = np.hstack([self._block(position)[:, linear], vectors * np.sqrt(np.abs(values))])
        signs = np.append(self.signs[linear], np.where(values < 0, -1.0, 1.0))
        return replace(self, signs=signs), np.append(block.ravel(), position[-1])

    def _block(self, vector: np.ndarray) -> np.ndarray:
        return vector[:-1].reshape(-1, len(self.signs))


def held_error(sums: ResidualSums) -> float:
    """With the link fitted to the held-out rows too: later layers will learn their own."""
    gram = sums.held
    variance = (gram[-1, -1] - gram[0, -1] ** 2 / max(gram[0, 0], 1)) / max(gram[0, 0], 1)
    return (
        float(mean_square_error(gram, best_coefficients(gram)) / variance)
        if variance > _LEAST_VARIANCE
        else 1.0
    )
