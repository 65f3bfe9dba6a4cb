"""What a diagnostic returns: named arrays with named axes, without the time to import xarray."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True)
class Findings:
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]]  # one named as its axis labels it
    attrs: dict[str, Any]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.variables[name][1]

    def dataset(self) -> "xarray.Dataset":
        import xarray

        return xarray.Dataset(self.variables, attrs=self.attrs)


def along(*axes: str, **arrays: Any) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """Variables that share their axes."""
    return {name: (axes, np.asarray(array)) for name, array in arrays.items()}
