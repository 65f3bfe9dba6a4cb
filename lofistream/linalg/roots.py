"""Inverse roots of a covariance: R [column, kept] with Rᵀ C R = I, on the host."""

from contextlib import suppress

import numpy as np
from scipy import linalg


def inverse_root(covariance: np.ndarray, least: float) -> np.ndarray:
    """Over the eigenvectors whose eigenvalue is above `least` times the largest."""
    values, vectors = np.linalg.eigh(covariance)
    kept = values > least * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])


def any_inverse_root(covariance: np.ndarray, least: float) -> np.ndarray:
    """The same up to a rotation. Where all are surely kept, Cholesky takes an eighth as long."""
    with suppress(linalg.LinAlgError):
        factor = linalg.cholesky(covariance, check_finite=False)
        # The 1-norm's condition number is no less than the eigenvalues', but it is an estimate.
        if linalg.lapack.dpocon(factor, np.linalg.norm(covariance, 1))[0] > 4 * least:
            return linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
    return inverse_root(covariance, least)
