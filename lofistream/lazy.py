"""Public names that are imported on first use, so that `--help` waits for no library."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def imported(package: str, homes: Mapping[str, str], name: str) -> Any:
    """`homes` gives the module, below lofistream, of each of the package's names."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"lofistream.{homes[name]}"), name)
