"""The two products that dominate a run, each in the form that its device runs fastest."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np
from scipy.linalg import cython_blas

from lofistream.arrays.device import Array, device_of, namespace
from lofistream.arrays.tile import aligned_ranges

# OpenBLAS multiplies without first copying its operands while m·n·k stays under a million.
_SMALL_PRODUCT = 10**6
_THIN_BLOCK = 12
_SLAB_ROWS = 96
CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A host array that starts on a cache line. NumPy's do not, which costs BLAS up to a tenth."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


def gram_zeros(like: Array) -> Array:
    """A square matrix for `add_gram`, with the width, dtype and device of the rows `like`."""
    width = like.shape[1]
    if device_of(like) == "cuda":
        return namespace(like).zeros((width, width), like.dtype)
    # An odd number of cache lines from row to row keeps the rows out of each other's cache sets.
    line = CACHE_LINE // like.itemsize
    matrix = aligned_empty((width, line * (math.ceil(width / line) | 1)), like.dtype)
    matrix.fill(0)
    return matrix[:, :width]


def add_gram(matrix: Array, rows: Array, sign: float) -> None:
    """matrix += sign·rowsᵀrows, in the upper triangle only. `matrix` is from `gram_zeros`."""
    if device_of(rows) == "cuda":
        cublas = import_module("cupy.cublas")
        cublas.syrk("T", rows, out=matrix, alpha=sign, beta=1.0, lower=False)
        return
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
    thin = block.shape[1] <= _THIN_BLOCK and 1024 <= len(block) <= 8192
    if thin and device_of(z) == "cpu":
        return _thin_product(z, weights, np.asfortranarray(block)).T
    return ((weights * (z @ block)).T @ z).T


def _thin_product(z: np.ndarray, weights: np.ndarray, block: np.ndarray) -> np.ndarray:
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
