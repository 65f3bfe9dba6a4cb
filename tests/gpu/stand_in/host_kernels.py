"""CUDA kernels and cuBLAS's product, run on the host from the same source and raw pointers."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_PRELUDE = """
#include <math.h>
#define __global__ static
#define __device__ static
static thread_local struct { long long x; } blockIdx, threadIdx, blockDim;
static float cospif(float x) { return cos(M_PI * x); }
static float sinpif(float x) { return sin(M_PI * x); }
"""
_LAUNCH = """
extern "C" void launch(long long blocks, long long threads, {parameters}) {{
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {name}({names});
}}
"""
REAL_32, REAL_64 = 0, 1
HAS_NVRTC = bool(find_spec("cuda") and find_spec("cuda.core"))
COMPUTE_32, COMPUTE_64, COMPUTE_TF32 = 68, 70, 77


class RawKernel:
    """One thread after another, which is right for kernels whose threads never meet.

    Where NVRTC is installed, it must accept the source too.
    """

    def __init__(self, code, name):
        self.cubins = [_cubin(code, arch) for arch in ("sm_80", "sm_90") if HAS_NVRTC]
        parameters = re.search(rf"void {name}\((.*?)\)", code)[1]
        names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
        launch = _LAUNCH.format(parameters=parameters, name=name, names=names)
        self._launch = _compiled(_PRELUDE + code.replace('extern "C"', "") + launch).launch

    def __call__(self, grid, block, arguments):
        self._launch(*map(_as_c, (np.int64(*grid), np.int64(*block), *arguments)))


def _cubin(code, arch):
    from cuda.core import Program, ProgramOptions

    return Program(code, "c++", ProgramOptions(arch=arch)).compile("cubin").code


def _compiled(source):
    folder = Path(tempfile.gettempdir(), f"lofistream-host-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        draft = folder / uuid.uuid4().hex
        # Later standards put far more into math.h, which doubles the time.
        command = ["c++", "-std=c++14", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", draft]
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(library)
    return ctypes.CDLL(library)


def _as_c(value):
    if isinstance(value, np.generic):
        return np.ctypeslib.as_ctypes_type(value.dtype)(value)
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was passed to a kernel")
    return ctypes.c_void_p(value.data.ptr)


def gemm_ex(_, flip_a, flip_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, *rest):
    """C = alpha·op(A) op(B) + beta·C for column-major matrices, as cuBLAS documents it."""
    beta, c, c_type, ldc, compute, _ = rest
    assert a_type == b_type == c_type == (REAL_64 if compute == COMPUTE_64 else REAL_32)
    dtype = np.dtype(np.float64 if compute == COMPUTE_64 else np.float32)

    def matrix(pointer, rows, columns, stride):
        assert stride >= rows
        memory = (ctypes.c_char * (dtype.itemsize * (stride * (columns - 1) + rows))).from_address
        steps = (dtype.itemsize, stride * dtype.itemsize)
        return np.ndarray((rows, columns), dtype, memory(pointer), strides=steps)

    left = matrix(a, k, m, lda).T if flip_a else matrix(a, m, k, lda)
    right = matrix(b, n, k, ldb).T if flip_b else matrix(b, k, n, ldb)
    if compute == COMPUTE_TF32:
        left, right = (((x.view("u4") + 2**12) >> 13 << 13).view("f4") for x in (left, right))
    out, scale, kept = matrix(c, m, n, ldc), matrix(alpha, 1, 1, 1), matrix(beta, 1, 1, 1)
    out[...] = scale * (left @ right) + (kept * out if kept.any() else 0)
