"""The SymmetricOperator abstraction: all that block Lanczos sees."""

from dataclasses import dataclass
from typing import Protocol

from lofistream.arrays.device import Array


class BelowRounding(ArithmeticError):
    """What a solver seeks is lost in the rounding error of the products that it was given."""


class SymmetricOperator(Protocol):
    """V -> M V for a symmetric M and a float64 block V [feature, column]. A matrix is one."""

    def __matmul__(self, block: Array, /) -> Array: ...


@dataclass(frozen=True)
class Deflated:
    """P M P, where P projects away the orthonormal columns of `removed`."""

    operator: SymmetricOperator
    removed: Array

    def __matmul__(self, block: Array) -> Array:
        return project_away(self.operator @ project_away(block, self.removed), self.removed)


def project_away(block: Array, removed: Array) -> Array:
    """P @ block, where P projects away the orthonormal columns of `removed`. Blocks may stack."""
    return block - removed @ (removed.T @ block) if removed.size else block
