"""What a step of a pass costs. Maps and statistics state it; the planner adds it up."""

import operator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Cost:
    operations: float = 0  # floating-point operations for each row
    work: float = 0  # the same, counted as float32 operations of equal duration
    traffic: float = 0  # bytes for each row that memory-bound loops touch
    scratch: int = 0  # bytes allocated for each row of a tile
    accumulator: int = 0  # most bytes that a lane holds for its sum
    partial: int = 0  # bytes of a partial sum in the tree
    result: int = 0  # bytes of the finished sum

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, vars(self).values(), vars(other).values()))


def product_cost(operations: float, dtype: np.dtype) -> Cost:
    """A matrix product of `operations` for each row."""
    return Cost(operations=operations, work=operations * dtype.itemsize / 4)


def sum_cost(values: int) -> Cost:
    """A running sum of `values` float64 numbers, with room for the term being added."""
    return Cost(accumulator=16 * values, partial=8 * values, result=8 * values)
