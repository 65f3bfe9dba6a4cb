"""Takes CuPy's place wherever this folder is first on the path. It says nothing of speed, of
races between streams, or of CuPy's own kernels."""

import sys
import uuid
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import host_kernels
import numpy as np
import scipy.linalg
import scipy.special
import strict_array
from strict_array import LEDGER, ndarray, on_device

_MEMORY = 2**31
_CARD = uuid.UUID(int=1).bytes  # every process shares the one card


def _module(name, model=None, **own):
    def borrow(key):
        if model is None or key.startswith("_"):
            raise AttributeError(key)
        return on_device(getattr(model, key))

    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(own, __getattr__=borrow, __spec__=ModuleSpec(name, None))
    return module


def _empty(shape, dtype=float):
    """Spoilt, so that reading what was never written shows."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(255)
    return ndarray(array)


class _Stream:
    def __init__(self, non_blocking=False):
        pass

    def record(self):
        return "event"

    def wait_event(self, event):
        assert event == "event"

    def synchronize(self):
        pass


class _MemoryHook:
    def __enter__(self):
        LEDGER.hooks.append(self)
        return self

    def __exit__(self, *_):
        LEDGER.hooks.remove(self)


_pool = SimpleNamespace(free_bytes=lambda: 0, total_bytes=lambda: LEDGER.used)
_runtime = SimpleNamespace(
    CUDA_R_32F=host_kernels.REAL_32,
    CUDA_R_64F=host_kernels.REAL_64,
    CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
    getDevice=lambda: 0,
    getDeviceProperties=lambda _: {"uuid": _CARD, "name": b"stand-in"},
    memGetInfo=lambda: (_MEMORY, _MEMORY),
)
_module("cupyx", empty_pinned=np.empty, errstate=lambda linalg: nullcontext())
_module("cupyx.scipy.linalg", scipy.linalg)
_module("cupyx.scipy.special", scipy.special)
_cublas = SimpleNamespace(
    gemmEx=host_kernels.gemm_ex,
    CUBLAS_COMPUTE_32F=host_kernels.COMPUTE_32,
    CUBLAS_COMPUTE_32F_FAST_TF32=host_kernels.COMPUTE_TF32,
    CUBLAS_COMPUTE_64F=host_kernels.COMPUTE_64,
    CUBLAS_GEMM_DEFAULT=-1,
)
_module(
    "cupy",
    np,
    __version__="14.0.0",
    ndarray=ndarray,
    asarray=strict_array.asarray,
    empty=_empty,
    RawKernel=host_kernels.RawKernel,
    get_default_memory_pool=lambda: _pool,
    linalg=_module("cupy.linalg", np.linalg),
    cuda=_module(
        "cupy.cuda",
        cublas=_cublas,
        runtime=_runtime,
        device=SimpleNamespace(get_cublas_handle=lambda: 0),
        Device=lambda _: SimpleNamespace(use=lambda: None),
        Stream=_Stream,
        get_current_stream=_Stream,
        MemoryHook=_MemoryHook,
    ),
)
