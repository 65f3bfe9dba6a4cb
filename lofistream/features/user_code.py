"""The user's own functions, named as "module:function"."""

import inspect
import sys
import sysconfig
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lofistream.arrays.device import Array, namespace
from lofistream.errors import InputError, suggest
from lofistream.naming import digest


class UserFunction:
    """An elementwise function of an array, imported from `folder` or from the usual places.

    A module that is not installed travels to the workers inside the pickled function.
    """

    def __init__(self, reference: str, folder: str = ".") -> None:
        self.reference, self.folder = reference, str(Path(folder).resolve())
        module_name, _, name = reference.partition(":")
        module = _import_from(module_name, self.folder, reference)
        if not callable(function := getattr(module, name, None)):
            public = [key for key, value in vars(module).items() if callable(value)]
            raise InputError(f"{reference!r} names no function. {suggest(name, public)}")
        self._function: Any = function
        if _is_installed(module):
            self.source = digest(reference, str(getattr(module, "__version__", "")))
        else:
            self.source = digest(reference, _source_text(module, function))
        self._pickled = _pickle(module, function)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_function": None}

    def __call__(self, values: Array) -> Array:
        self._function = self._function or cloudpickle.loads(self._pickled)
        try:
            result = self._function(values)
        except Exception as error:
            raise InputError(f"{self.reference!r} raised {error!r}. Fix that function.") from error
        if getattr(result, "shape", None) != values.shape:
            raise InputError(
                f"{self.reference!r} must return an array of its argument's shape, {values.shape}, "
                f"but returned {getattr(result, 'shape', type(result).__name__)}."
            )
        if not namespace(result).isfinite(result).all():
            raise InputError(f"{self.reference!r} returned NaN or infinity. Make it finite.")
        return result.astype(values.dtype, copy=False)


def named_function(name: str, folder: str | Path = ".") -> "str | UserFunction":
    """One of our own names stays as it is."""
    return UserFunction(name, str(folder)) if ":" in name else name


def _import_from(name: str, folder: str, reference: str) -> ModuleType:
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        return import_module(name)
    except Exception as error:
        raise InputError(
            f"Cannot import {reference!r}: {error!r}. Put {name}.py in {folder}, or install it."
        ) from error
    finally:
        sys.path.remove(folder)


def _is_installed(module: ModuleType) -> bool:
    if module.__name__ == "__main__":
        return False
    file = Path(getattr(module, "__file__", None) or sysconfig.get_path("stdlib"))
    return any(file.is_relative_to(sysconfig.get_path(k)) for k in ("stdlib", "purelib", "platlib"))


def _source_text(module: ModuleType, function: Any) -> str:
    # A whole module covers the function's helpers; a notebook has only the function's own cell.
    try:
        return inspect.getsource(function if module.__name__ == "__main__" else module)
    except (OSError, TypeError):
        return cloudpickle.dumps(function).hex()


def _pickle(module: ModuleType, function: Any) -> bytes:
    if _is_installed(module) or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return cloudpickle.dumps(function)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
