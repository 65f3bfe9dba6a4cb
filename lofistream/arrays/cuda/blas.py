"""Matrix products through cuBLAS, each with its own precision.

CuPy's own product copies strided operands, and chooses TF32 for the whole process at once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

import numpy as np

from lofistream.arrays.device import Array

_TENSOR_CORES: ContextVar[bool] = ContextVar("tensor_cores", default=False)
_ROW_ALIGNMENT = 32  # values; the fast kernels need rows that start on 16 bytes at least


@contextmanager
def tensor_cores(allowed: bool) -> Iterator[None]:
    """Whether this thread's float32 products may round their operands to TF32's 11 bits."""
    token = _TENSOR_CORES.set(allowed)
    try:
        yield
    finally:
        _TENSOR_CORES.reset(token)


def padded_empty(rows: int, width: int, dtype: np.dtype | str) -> Array:
    """A matrix whose rows are aligned for cuBLAS."""
    stride = (
        _ROW_ALIGNMENT * math.ceil(width / _ROW_ALIGNMENT) if width >= 128 else width + -width % 4
    )
    return import_module("cupy").empty((rows, stride), dtype)[:, :width]


def gemm(left: Array, right: Array, out: Array, *, add: bool = False) -> Array:
    """out = left @ right, or with `add`, out += left @ right. The rows of `out` are contiguous."""
    cupy = import_module("cupy")
    cublas = cupy.cuda.cublas
    (rows, depth), columns = left.shape, right.shape[1]
    if (len(right), out.shape) != (depth, (rows, columns)) or _layout(out)[1] or not depth:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {out.shape}")
    if not out.size:
        return out
    left, left_flipped, left_stride = _layout(left.astype(out.dtype, copy=False))
    right, right_flipped, right_stride = _layout(right.astype(out.dtype, copy=False))
    kind, compute = cupy.cuda.runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F
    if out.dtype == np.float32:
        kind = cupy.cuda.runtime.CUDA_R_32F
        compute = (
            cublas.CUBLAS_COMPUTE_32F_FAST_TF32
            if _TENSOR_CORES.get()
            else cublas.CUBLAS_COMPUTE_32F
        )
    alpha, beta = np.array(1, out.dtype), np.array(add, out.dtype)
    # cuBLAS sees every matrix transposed, so it is asked for outᵀ = rightᵀ leftᵀ.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(), right_flipped, left_flipped, columns, rows, depth,
        alpha.ctypes.data, right.data.ptr, kind, right_stride, left.data.ptr, kind, left_stride,
        beta.ctypes.data, out.data.ptr, kind, _layout(out)[2], compute, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip
    return out


def _layout(matrix: Array) -> tuple[Array, int, int]:
    """The matrix, copied only if cuBLAS cannot read it; whether its columns are contiguous rather
    than its rows; and the step from one of those to the next."""
    steps = [stride // matrix.itemsize for stride in matrix.strides]
    for flipped in (0, 1):
        count, length = matrix.shape[flipped], matrix.shape[1 - flipped]
        if (length <= 1 or steps[1 - flipped] == 1) and (count <= 1 or steps[flipped] >= length):
            return matrix, flipped, steps[flipped] if count > 1 else length
    return matrix.copy(order="C"), 0, matrix.shape[1]
