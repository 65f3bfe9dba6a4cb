"""An array on the host that is strict where CuPy's is.

It refuses to become a NumPy array implicitly or to be mixed with one, so code that runs under it
moves data only on purpose. It records what moves, and how much is allocated.
"""

import threading
import weakref
from types import SimpleNamespace

import numpy as np


class Ledger:
    def __init__(self):
        self.uploads, self.downloads = [], []  # (dtype, bytes) of each
        self.used, self.hooks = 0, []
        self._sizes, self._lock = {}, threading.RLock()

    def allocate(self, values):
        while isinstance(values.base, np.ndarray):
            values = values.base
        with self._lock:
            if values.nbytes >= 1024 and id(values) not in self._sizes:
                self._sizes[id(values)] = values.nbytes
                self.used += values.nbytes
                weakref.finalize(values, self._free, id(values))
                for hook in self.hooks:
                    hook.malloc_postprocess()

    def _free(self, key):
        with self._lock:
            self.used -= self._sizes.pop(key)


LEDGER = Ledger()


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_values",)
    device = SimpleNamespace(id=0)

    def __init__(self, values):
        self._values = np.asarray(values)
        if self._values.dtype.kind not in "biuf":
            raise TypeError(f"{self._values.dtype} cannot live on a device")
        LEDGER.allocate(self._values)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def get(self, stream=None, out=None):
        LEDGER.downloads.append((self.dtype, self.nbytes))
        if out is None:
            return np.array(self._values, order="C")
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._values
        return out

    def set(self, values, stream=None):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        LEDGER.uploads.append((self.dtype, self.nbytes))
        self._values[...] = values

    def __reduce__(self):
        return asarray, (self.get(),)

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion of a device array to NumPy")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_device(getattr(ufunc, method))(*inputs, **options)

    def __getattr__(self, name):
        if name.startswith("_") or name in ("ctypes", "tolist"):
            raise AttributeError(name)
        value = getattr(self._values, name)
        return on_device(value) if callable(value) else _wrap(value)

    def __getitem__(self, index):
        return ndarray(self._values[_unwrap(index)])

    def __setitem__(self, index, value):
        self._values[_unwrap(index)] = _unwrap(value)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())


def asarray(values):
    if isinstance(values, ndarray):
        return values
    array = ndarray(np.array(values))
    LEDGER.uploads.append((array.dtype, array.nbytes))
    return array


def on_device(function):
    def call(*arguments, **options):
        return _wrap(function(*_unwrap(arguments), **{k: _unwrap(v) for k, v in options.items()}))

    return call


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
