"""Dense factorisations. NumPy's own would redo float32 in float64, and in a copy."""

from importlib import import_module

from lofistream.arrays.device import Array, namespace, on_gpu, scipy_module


def cholesky_in_place(matrix: Array) -> Array:
    """L with L Lᵀ = matrix, in the lower triangle of the result. `matrix` may be overwritten."""
    if on_gpu(matrix):
        xp = namespace(matrix)
        # By default CuPy does not look at whether it succeeded. The setting is for this thread.
        with import_module("cupyx").errstate(linalg="raise"):
            return xp.asfortranarray(xp.linalg.cholesky(matrix))
    # The transpose of a symmetric C-ordered matrix is itself in Fortran order, which LAPACK needs.
    linalg = scipy_module("linalg", matrix)
    return linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    if on_gpu(matrix):
        return namespace(matrix).linalg.eigh(matrix)
    return scipy_module("linalg", matrix).eigh(matrix, driver="evd", check_finite=False)
