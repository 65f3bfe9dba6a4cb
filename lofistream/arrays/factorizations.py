"""Dense factorisations. NumPy's own would redo float32 in float64, and in a copy."""

from lofistream.arrays.device import Array, device_of, namespace, scipy_module


def cholesky_in_place(matrix: Array) -> Array:
    """L with L Lᵀ = matrix, in the lower triangle of the result. `matrix` may be overwritten."""
    if device_of(matrix) == "cuda":
        return namespace(matrix).linalg.cholesky(matrix)
    # The transpose of a symmetric C-ordered matrix is itself in Fortran order, which LAPACK needs.
    linalg = scipy_module("linalg", matrix)
    return linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    if device_of(matrix) == "cuda":
        return namespace(matrix).linalg.eigh(matrix)
    return scipy_module("linalg", matrix).eigh(matrix, driver="evd", check_finite=False)
