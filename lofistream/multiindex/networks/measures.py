"""What is recorded of the first layer as it trains."""

from dataclasses import dataclass

import numpy as np

from lofistream.features.network import Network
from lofistream.multiindex.estimator import overlap

_DENSE_SIDE = 128


@dataclass(frozen=True)
class Observer:
    """Only the records use the `teacher` U, never the training."""

    start: Network
    rank: int
    sphere: bool
    teacher: np.ndarray | None
    gains: np.ndarray | None = None  # by which the columns of x were standardised

    def __call__(self, network: Network) -> dict[str, float | np.ndarray]:
        first, second = (layer.matrix for layer in self.start.layers)
        matrix, teacher = network.layers[0].matrix, self.teacher
        change = matrix - first
        seen: dict[str, float | np.ndarray] = {"distance": float(_squares(change).mean() ** 0.5)}
        if teacher is None:
            return seen
        basis = self.directions(matrix)[0]
        if self.gains is not None:
            basis = np.linalg.qr(self.gains[:, None] * basis)[0]
            matrix, change = (m * self.gains[:, None].astype(m.dtype) for m in (matrix, change))
        inside = teacher.T.astype(matrix.dtype)
        mean = (change @ np.sign(second[:, 0])).astype(np.float64) / len(second)
        return seen | {
            "overlap": overlap(basis, teacher),
            "alignment": float(np.mean(_squares(inside @ matrix) / _squares(matrix))),
            "spike": overlap(teacher, basis[:, :1]),
            "move": teacher.T @ mean,
        }

    def directions(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leading left singular vectors and values of what training has added to the weights.

        On the sphere it replaces them, so they are taken as they are; and also before any step.
        """
        change = matrix - self.start.layers[0].matrix
        learned = matrix if self.sphere or not change.any() else change
        if min(learned.shape) <= _DENSE_SIDE:
            vectors, values, _ = np.linalg.svd(learned.astype(np.float64), full_matrices=False)
        else:
            from scipy.sparse.linalg import svds

            begin = np.random.default_rng(0).standard_normal(min(learned.shape))
            vectors, values, _ = svds(learned, self.rank, tol=1e-4, v0=begin.astype(learned.dtype))
        order = np.argsort(-values)[: self.rank]
        return np.linalg.qr(vectors[:, order].astype(np.float64))[0], values[order].astype(float)


def _squares(matrix: np.ndarray) -> np.ndarray:
    """Of each column's length."""
    return np.einsum("ij,ij->j", matrix, matrix, dtype=np.float64)
