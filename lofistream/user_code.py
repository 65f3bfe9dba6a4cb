"""The user's own functions, named as "module:function"."""

import inspect
import sys
import sysconfig
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lofistream.arrays.device import Array, namespace, on_gpu
from lofistream.errors import InputError, suggest
from lofistream.naming import digest


class UserFunction:
    """An elementwise function of an array, imported from `folder` or from the usual places.

    `source` names its code. A module that is not installed travels to the workers inside the
    pickled function.
    """

    def __init__(self, reference: str, folder: str | Path = ".") -> None:
        self.reference, self.folder = reference, str(Path(folder).resolve())
        module_name, _, name = reference.partition(":")
        sys.path.insert(0, self.folder)
        try:
            module, code = _load(module_name, self.folder)
        except Exception as error:
            raise InputError(
                f"Cannot import {reference!r}: {error!r}. "
                f"Put a working {module_name}.py in {self.folder}, or install it."
            ) from error
        finally:
            sys.path.remove(self.folder)
        if not callable(function := getattr(module, name, None)):
            public = [key for key, value in vars(module).items() if callable(value)]
            raise InputError(f"{reference!r} names no function. {suggest(name, public)}")
        self._function: Any = function
        self._pickled = _pickled(function, reference)
        self.source = digest(reference, code or _script_code(function))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_function": None}

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "UserFunction":
        """A function that was passed as an object. What it has captured is part of its `source`."""
        self = cls.__new__(cls)
        self.reference, self.folder = getattr(function, "__name__", type(function).__name__), "."
        self._function, self._pickled = function, _pickled(function, self.reference)
        self.source = digest(self._pickled.hex(), _script_code(function))
        return self

    def unchecked(self, *arrays: Array) -> Any:
        """Whatever the function returns, for a caller that expects another shape."""
        self._function = self._function or cloudpickle.loads(self._pickled)
        try:
            return self._function(*arrays)
        except Exception as error:
            fix = "On a GPU it gets a CuPy array: use operators and NumPy's ufuncs."
            raise InputError(
                f"{self.reference!r} raised {error!r}. "
                + (fix if on_gpu(arrays[0]) else "Fix that function.")
            ) from error

    def __call__(self, values: Array) -> Array:
        result = self.unchecked(values)
        if getattr(result, "shape", None) != values.shape:
            raise InputError(
                f"{self.reference!r} must return an array of its argument's shape, {values.shape}, "
                f"but returned {getattr(result, 'shape', type(result).__name__)}."
            )
        if not namespace(result).isfinite(result).all():
            raise InputError(f"{self.reference!r} returned NaN or infinity. Make it finite.")
        return result.astype(values.dtype, copy=False)


def named_function(name: str, folder: str | Path = ".") -> str | UserFunction:
    """One of our own names stays as it is."""
    return UserFunction(name, folder) if ":" in name else name


def _pickled(function: Callable[..., Any], reference: str) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise InputError(
            f"{reference!r} cannot be pickled, so it cannot reach the workers: {error!r}. "
            "Use a plain function."
        ) from error


def _load(name: str, folder: str) -> tuple[ModuleType, str]:
    """The module, and a text that changes with its code; none for the running script."""
    if name == "__main__":
        return sys.modules[name], ""
    invalidate_caches()
    spec = (None if "." in name else PathFinder.find_spec(name, [folder])) or find_spec(name)
    if spec is None or _is_installed(spec):
        return import_module(name), "installed"
    # Run the very text that is hashed: an earlier import may predate an edit.
    code, module = decode_source(Path(str(spec.origin)).read_bytes()), module_from_spec(spec)
    earlier, sys.modules[name] = sys.modules.get(name), module
    try:
        exec(compile(code, str(spec.origin), "exec"), vars(module))
    finally:  # cloudpickle sends by value what it cannot import by name
        del sys.modules[name]
        sys.modules.update({name: earlier} if earlier else {})
    return module, code


def _is_installed(spec: ModuleSpec) -> bool:
    file = Path(spec.origin or "")
    libraries = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return (
        file.suffix != ".py"
        or "site-packages" in file.parts
        or any(map(file.is_relative_to, libraries))
    )


def _script_code(function: Any) -> str:
    """A script's or notebook's function, with the values of the simple globals that it reads."""
    try:
        used = inspect.getclosurevars(function).globals
        values = {k: v for k, v in used.items() if isinstance(v, int | float | str | tuple)}
        return inspect.getsource(function) + repr(sorted(values.items()))
    except (OSError, TypeError, ValueError):
        return cloudpickle.dumps(function).hex()
