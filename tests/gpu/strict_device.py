"""A stand-in for CuPy, on the host, that is strict where CuPy is.

Its arrays refuse to become NumPy arrays implicitly and to be mixed with them, so code that runs
under it moves data only on purpose. It says nothing of CuPy's kernels, or of speed.
"""

import sys
from types import ModuleType

import numpy as np
import scipy.linalg
import scipy.special


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_values",)

    def __init__(self, values):
        self._values = np.asarray(values)
        if self._values.dtype.kind not in "biuf":
            raise TypeError(f"{self._values.dtype} cannot live on a device")

    def get(self):
        return self._values.copy()

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion of a device array to NumPy")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _on_device(getattr(ufunc, method))(*inputs, **options)

    def __getattr__(self, name):
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        value = getattr(self._values, name)
        return _on_device(value) if callable(value) else ndarray(value) if name == "T" else value

    def __getitem__(self, index):
        return ndarray(self._values[_unwrap(index)])

    def __setitem__(self, index, value):
        self._values[_unwrap(index)] = _unwrap(value)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __float__(self):
        return float(self._values)

    def __int__(self):
        return int(self._values)


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function):
    def call(*arguments, **options):
        return _wrap(function(*_unwrap(arguments), **{k: _unwrap(v) for k, v in options.items()}))

    return call


def _syrk(trans, a, out, alpha, beta, lower):
    assert (trans, beta, lower, a.dtype) == ("T", 1.0, False, out.dtype)
    assert a.flags.c_contiguous
    out += _on_device(np.triu)(alpha * (a.T @ a))


def _module(name, model, **own):
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(own, __getattr__=lambda key: _on_device(getattr(model, key)))
    return module


def install():
    """Take CuPy's place in this process."""
    memory = type("Memory", (), {"free_bytes": lambda: 0, "memGetInfo": lambda: (2**30, 2**30)})
    _module(
        "cupy",
        np,
        ndarray=ndarray,
        asarray=lambda a: a if isinstance(a, ndarray) else ndarray(np.array(a)),
        linalg=_module("cupy.linalg", np.linalg),
        cublas=_module("cupy.cublas", None, syrk=_syrk),
        cuda=_module("cupy.cuda", None, runtime=memory, is_available=lambda: True),
        get_default_memory_pool=lambda: memory,
    )
    _module("cupyx.scipy.special", scipy.special)
    _module("cupyx.scipy.linalg", scipy.linalg)
