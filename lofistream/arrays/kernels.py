"""The two products that dominate a run, each in the form that its device runs fastest."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np
from scipy.linalg import cython_blas

from lofistream.arrays.device import Array, device_of

# OpenBLAS multiplies without first copying its operands while m·n·k stays under a million.
_SMALL_PRODUCT = 10**6
_THIN_BLOCK = 12
_SLAB_ROWS = 96


def add_gram(matrix: Array, rows: Array, sign: float) -> None:
    """matrix += sign·rowsᵀrows, in the lower triangle only. Both are C-ordered, of one dtype."""
    if device_of(rows) == "cuda":
        cublas = import_module("cupy.cublas")
        cublas.syrk("T", rows, out=matrix, alpha=sign, beta=1.0, lower=True)
        return
    if (
        rows.dtype != matrix.dtype
        or not rows.flags.c_contiguous
        or matrix.shape[1:] != rows.shape[1:]
    ):
        raise ValueError("add_gram needs contiguous rows of the matrix's width and dtype")
    real = np.ctypeslib.as_ctypes_type(rows.dtype)
    count, width = (ctypes.byref(ctypes.c_int(size)) for size in rows.shape)
    alpha, beta = ctypes.byref(real(sign)), ctypes.byref(real(1.0))
    # Fortran sees both arrays transposed, so its upper triangle is our lower one.
    syrk = _blas_syrk(rows.dtype.itemsize)
    syrk(b"U", b"N", width, count, alpha, rows.ctypes, width, beta, matrix.ctypes, width)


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
    """zᵀ diag(weights) z block, as [feature, column]."""
    (rows, width), columns = z.shape, block.shape[1]
    done = 0
    if device_of(z) == "cpu" and columns <= _THIN_BLOCK and 1024 <= width <= 8192:
        done = rows - rows % _SLAB_ROWS
    product = z[done:].T @ (weights[done:, None] * (z[done:] @ block))
    if done:
        product += _thin_product(z[:done], weights[:done], np.asfortranarray(block))
    return product


def _thin_product(z: np.ndarray, weights: np.ndarray, block: np.ndarray) -> np.ndarray:
    """A thin block costs less than copying z, so cut both products into batches of small ones."""
    width, columns = block.shape
    batch_rows = 16 if 16 * block.size <= _SMALL_PRODUCT else 8
    strips = -(-_SLAB_ROWS * block.size // _SMALL_PRODUCT)
    strip = width // strips
    edge = strips * strip
    total = np.zeros((strips, columns, strip), z.dtype)
    scores = np.empty((len(z), columns), z.dtype)
    for start in range(0, len(z), _SLAB_ROWS):  # a slab stays in cache between its two products
        rows = slice(start, start + _SLAB_ROWS)
        slab = z[rows]
        projected = (slab.reshape(-1, batch_rows, width) @ block).reshape(-1, columns)
        np.multiply(projected, weights[rows, None], out=scores[rows])
        total += scores[rows].T @ slab[:, :edge].reshape(-1, strips, strip).transpose(1, 0, 2)
    return np.concatenate([total.transpose(0, 2, 1).reshape(edge, columns), z[:, edge:].T @ scores])
