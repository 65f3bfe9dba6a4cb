"""The objective of refinement: y ≈ φ(s), for a score s of a few directions and a learned link φ."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, beside, namespace, to_host
from lofistream.engine.passes import Pass
from lofistream.features.link import LearnedLink, best_coefficients, mean_square_error
from lofistream.linalg.lbfgs import Precondition
from lofistream.linalg.orthogonal import fix_signs
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.residuals import Residuals, ResidualSums
from lofistream.sums.spread import Columns

_DAMPING = 0.1
_LEAST_VARIANCE = 1e-4  # of standardised labels; held-out ones that hardly vary can judge nothing


@dataclass(frozen=True)
class SingleIndex:
    """½ Ê(φ(s) − y)² + ½ μ‖V‖² for one link φ and penalty μ. A position is V, flat, and then b.

    Positions and gradients lie on the stream's device.
    """

    signs: np.ndarray  # of the columns; a linear one is first, with sign 0
    labels: Columns
    feature_square: float  # Ê z², for one feature
    link: LearnedLink
    penalty: float = 0.0

    def isotropic_mean(self, block: Array) -> float:
        """The score's mean, were the features white. Subtracting it uncouples V's size from b."""
        return self.feature_square * float(
            to_host(namespace(block).einsum("fc,fc->c", block, block)) @ self.signs
        )

    def sums(self, moment: StreamedMoment, position: Array) -> ResidualSums:
        """One pass. The maps of `moment` hold rows out."""
        block = self._block(position)
        residuals = Residuals(
            block.astype(moment.stream.features.fields["x"].dtype),
            self.signs,
            float(position[-1]) + self.isotropic_mean(block),
            self.link,
            float(self.labels.mean[0]),
            math.sqrt(self.labels.variance[0]),
            moment.view,
        )
        work = Pass((residuals,), moment.maps, tensor_cores=moment.tensor_cores)
        return moment.stream.run_on_device(work)[0]

    def penalized(self, sums: ResidualSums, strength: float) -> "SingleIndex":
        """With μ at `strength` times the noise in Ê[w z zᵀ], which falls with the residuals."""
        noise = math.sqrt(sums.weights[1] * len(sums.gradient)) / sums.fitted[0, 0]
        return replace(self, penalty=strength * noise * self.feature_square)

    def objective(self, position: Array, sums: ResidualSums) -> tuple[float, Array]:
        block, rows = self._block(position), sums.fitted[0, 0]
        mean_weight = sums.weights[0] / rows
        error = mean_square_error(sums.fitted, self.link.coefficients)
        shrinking = self.penalty - 2 * self.feature_square * mean_weight * self.signs
        gradient = _joined(sums.gradient / rows + block * beside(block, shrinking), -mean_weight)
        return (error + self.penalty * float(position[:-1] @ position[:-1])) / 2, gradient

    def preconditioner(self, sums: ResidualSums) -> Precondition:
        """Gauss–Newton across the columns, so that weak directions move as fast as strong ones."""
        curvature = sums.curvature / sums.fitted[0, 0]
        columns = self.feature_square * curvature[:-1, :-1]
        damping = self.penalty + _DAMPING * columns.diagonal().max() or 1.0
        inverse = beside(sums.gradient, np.linalg.inv(columns + damping * np.eye(len(columns))))
        last = curvature[-1, -1] or 1.0
        return lambda vectors: [_joined(self._block(v) @ inverse, v[-1] / last) for v in vectors]

    def directions(self, position: Array, rank: int) -> tuple[Array, Array, np.ndarray]:
        """The linear direction, and the leading eigenvectors and values of V diag(signs) Vᵀ."""
        block, squared = self._block(position), self.signs != 0
        xp, linear = namespace(block), block[:, : np.count_nonzero(~squared)]
        basis, triangle = xp.linalg.qr(block[:, linear.shape[1] :])
        triangle = to_host(triangle)
        values, rotation = np.linalg.eigh((triangle * self.signs[squared]) @ triangle.T)
        leading = np.argsort(-np.abs(values))[:rank]
        vectors = fix_signs(basis @ beside(block, rotation[:, leading]))
        return linear / (float(xp.linalg.norm(linear)) or 1.0), vectors, values[leading]

    def narrowed(self, position: Array, count: int) -> tuple["SingleIndex", Array]:
        """With only the `count` strongest squared directions."""
        linear, vectors, values = self.directions(position, count)
        parts = [
            self._block(position)[:, : linear.shape[1]],
            vectors * beside(vectors, np.sqrt(np.abs(values))),
        ]
        signs = np.append(self.signs[: linear.shape[1]], np.where(values < 0, -1.0, 1.0))
        block = namespace(vectors).concatenate(parts, axis=1)
        return replace(self, signs=signs), _joined(block, position[-1])

    def _block(self, vector: Array) -> Array:
        return vector[:-1].reshape(-1, len(self.signs))


def _joined(block: Array, last: Array | float) -> Array:
    vector = namespace(block).empty(block.size + 1)
    vector[:-1], vector[-1] = block.ravel(), last
    return vector


def held_error(sums: ResidualSums) -> float:
    """With the link fitted to the held-out rows too: later layers will learn their own."""
    gram = sums.held
    variance = (gram[-1, -1] - gram[0, -1] ** 2 / max(gram[0, 0], 1)) / max(gram[0, 0], 1)
    return (
        float(mean_square_error(gram, best_coefficients(gram)) / variance)
        if variance > _LEAST_VARIANCE
        else 1.0
    )
