"""The products and scans that dominate a run, each in the form that its device runs fastest."""

import ctypes
import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_blas

from lofistream.arrays.blas_threads import has_small_kernels
from lofistream.arrays.cuda.blas import gemm, padded_empty
from lofistream.arrays.cuda.fused import fused, row_sums
from lofistream.arrays.device import Array, namespace, on_gpu, to_host
from lofistream.arrays.tile import aligned_ranges

# OpenBLAS's small kernels do not first copy their operands. They serve up to this m·n·k.
_SMALL_PRODUCT = 10**6
_THIN_BLOCK = 12
_SLAB_ROWS = 96
_CACHED_VALUES = 2**20
_TRANSPOSED_ROWS = 64
_NARROW_GRAM = 96  # up to this width, a general product is faster than sorting rows by sign
CACHE_LINE = 64
# A GPU sums a Gram matrix in bands of columns, and its float32 sums run straight down the rows.
_BAND, _DEPTH = 512, 8192


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A host array that starts on a cache line. NumPy's do not, which costs BLAS up to a tenth."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


def empty_matrix(rows: int, width: int, like: Array, dtype: np.dtype | str | None = None) -> Array:
    """A matrix to be multiplied, on the device of `like`. On a GPU its rows are padded."""
    if on_gpu(like):
        return padded_empty(rows, width, dtype or like.dtype)
    return np.empty((rows, width), dtype or like.dtype)


def matmul(left: Array, right: Array, out: Array | None = None) -> Array:
    """left @ right for two matrices. Every product of a tile goes through here."""
    if not on_gpu(left):
        return np.matmul(left, right, out=out)
    if out is None:
        dtype = np.promote_types(left.dtype, right.dtype)
        out = namespace(left).empty((len(left), right.shape[1]), dtype)
    return gemm(left, right, out)


def transposed_copy(matrix: Array) -> Array:
    """matrixᵀ, as from `empty_matrix`. On the host it goes in bands, which stay in the cache."""
    copy = empty_matrix(matrix.shape[1], len(matrix), matrix)
    band = max(len(matrix), 1) if on_gpu(matrix) else _TRANSPOSED_ROWS
    for start in range(0, len(matrix), band):
        copy[:, start : start + band] = matrix[start : start + band].T
    return copy


def square_norms(x: Array) -> Array:
    """Of each row."""
    return row_sums("x * x", x, x.dtype) if on_gpu(x) else np.einsum("ij,ij->i", x, x)


def bad_rows(array: Array) -> np.ndarray:
    """The rows that hold NaN or infinity."""
    none = np.zeros(0, np.int64)
    if array.dtype.kind != "f":
        return none
    if on_gpu(array):
        counts = row_sums("x - x != 0", array.reshape(len(array), -1), np.float32)
        return np.flatnonzero(to_host(counts)) if counts.any() else none
    # Any such value spoils the sum of squares, which BLAS finds without a temporary array.
    if array.itemsize > 2 and np.isfinite(np.vdot(array, array)):
        return none
    return np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))


def gram_zeros(like: Array) -> Array:
    """A square matrix for `add_gram`, with the width, dtype and device of the rows `like`."""
    width = like.shape[1]
    if on_gpu(like):
        return fused("0", padded_empty(width, width, like.dtype))
    # An odd number of cache lines from row to row keeps the rows out of each other's cache sets.
    line = CACHE_LINE // like.itemsize
    matrix = aligned_empty((width, line * (math.ceil(width / line) | 1)), like.dtype)
    matrix.fill(0)
    return matrix[:, :width]


def add_gram(matrix: Array, rows: Array, weights: Array | None = None) -> None:
    """matrix += Σ weight·row rowᵀ, right only in the upper triangle. It is from `gram_zeros`."""
    if on_gpu(rows):
        _add_bands(matrix, rows, weights)
    elif weights is None:
        _add_syrk(matrix, rows, 1.0)
    elif len(matrix) <= _NARROW_GRAM and 2 * np.count_nonzero(weights) > len(rows):
        matrix += (rows * weights[:, None].astype(rows.dtype)).T @ rows
    else:
        for sign in (1.0, -1.0):
            if len(chosen := np.flatnonzero(sign * weights > 0)):
                scaled = np.take(rows, chosen, axis=0)
                scaled *= np.sqrt(sign * weights[chosen, None]).astype(rows.dtype)
                _add_syrk(matrix, scaled, sign)


def _add_bands(matrix: Array, rows: Array, weights: Array | None) -> None:
    """Unlike syrk, general products take weights of both signs without waiting to count them."""
    scaled, width = rows, rows.shape[1]
    if weights is not None:
        scaled = fused("x * (T)w", empty_matrix(len(rows), width, rows), x=rows, w=weights[:, None])
    depth = _DEPTH * max(1, 4096 // width)  # cuBLAS splits the sums of a narrow product itself
    for start, stop in aligned_ranges(0, len(rows), depth):
        for top in range(0, width, _BAND):
            band = rows[start:stop, top : top + _BAND].T
            gemm(band, scaled[start:stop, top:], matrix[top : top + _BAND, top:], add=True)


def _add_syrk(matrix: np.ndarray, rows: np.ndarray, sign: float) -> None:
    if (rows.dtype, rows.shape[1]) != (matrix.dtype, len(matrix)) or not rows.flags.c_contiguous:
        raise ValueError("add_gram needs contiguous rows of the matrix's width and dtype")
    real = np.ctypeslib.as_ctypes_type(rows.dtype)
    sizes = (*rows.shape, max(matrix.strides[0] // matrix.itemsize, len(matrix)))
    count, width, stride = (ctypes.byref(ctypes.c_int(size)) for size in sizes)
    alpha, beta = ctypes.byref(real(sign)), ctypes.byref(real(1.0))
    # Fortran sees both arrays transposed, so its lower triangle is our upper one.
    syrk = _blas_syrk(rows.itemsize)
    syrk(b"L", b"N", width, count, alpha, rows.ctypes, width, beta, matrix.ctypes, stride)


@cache
def _blas_syrk(itemsize: int) -> Callable[..., None]:
    """SciPy's syrk as a C function: its Python wrapper holds the GIL, and NumPy's cannot add."""
    capsule = cython_blas.__pyx_capi__["ssyrk" if itemsize == 4 else "dsyrk"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if b"char *, char *, int *, int *" not in signature:
        raise RuntimeError(f"SciPy's syrk has an unexpected signature: {signature.decode()}")
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(address)


def weighted_product(z: Array, weights: Array, block: Array) -> Array:
    """zᵀ (weights ⊙ z block) as [feature, column], for one weight a row or one a column."""
    weights = weights.reshape(len(z), -1)
    if on_gpu(z):
        scores = matmul(z, block, empty_matrix(len(z), block.shape[1], z))
        return matmul(fused("s * w", scores, s=scores, w=weights).T, z).T
    if block.shape[1] <= _THIN_BLOCK and 1024 <= len(block) <= 8192 and has_small_kernels():
        return _in_small_products(z, weights, np.asfortranarray(block)).T
    total = np.zeros(block.shape[::-1], np.result_type(z, block))
    for start, stop in aligned_ranges(0, len(z), max(_CACHED_VALUES // len(block), 256)):
        slab = z[start:stop]  # which stays in cache between its two products
        total += (weights[start:stop] * (slab @ block)).T @ slab
    return total.T


def _in_small_products(z: np.ndarray, weights: np.ndarray, block: np.ndarray) -> np.ndarray:
    """A thin block costs less than copying z, so cut both products into batches of small ones."""
    width, columns = block.shape
    batch_rows = 16 if 16 * block.size <= _SMALL_PRODUCT else 8
    strips = math.ceil(_SLAB_ROWS * block.size / _SMALL_PRODUCT)
    strip = width // strips
    edge = strips * strip
    total = np.zeros((strips, columns, strip), z.dtype)
    scores = np.empty((len(z), columns), z.dtype)
    # A slab stays in cache between its two products.
    batched = len(z) - len(z) % batch_rows
    for start, stop in [
        *aligned_ranges(0, batched, _SLAB_ROWS),
        *aligned_ranges(batched, len(z), batch_rows),
    ]:
        slab = z[start:stop]
        projected = slab.reshape(-1, min(batch_rows, len(slab)), width) @ block
        np.multiply(projected.reshape(-1, columns), weights[start:stop], out=scores[start:stop])
        total += scores[start:stop].T @ slab[:, :edge].reshape(-1, strips, strip).transpose(1, 0, 2)
    return np.concatenate([*total, scores.T @ z[:, edge:]], axis=1)
