"""Eigenpairs of a squared operator, over more decades than one solve in float32 can resolve.

A product's error is in proportion to the largest eigenvalue that its block touches. So the strong
directions are found first, and the weak ones again in their complement.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lofistream.linalg.lanczos import Eigenpairs

# Shares of a solve's leading eigenvalue: the least that it resolves, and what is kept if it cannot.
_SOUND, _KEPT = 1e-6, 1e-4
_FLOOR = float(8 * np.finfo(np.float32).eps) ** 2  # of the strongest of all


def in_tiers(pairs: Eigenpairs, beyond: Callable[[np.ndarray, int], Eigenpairs]) -> Eigenpairs:
    """`pairs`, mended. `beyond(vectors, steps)` finds the rest, once `steps` have been taken."""
    first, floor = 0, _FLOOR * pairs.values[0]
    while (
        pairs.converged and (top := pairs.values[first]) > floor and pairs.values[-1] < _SOUND * top
    ):
        first += int((pairs.values[first:] >= _KEPT * top).sum())
        rest = beyond(pairs.vectors[:, :first], pairs.steps)
        values = np.append(pairs.values[:first], rest.values)
        pairs = replace(
            rest,
            values=values,
            vectors=np.hstack([pairs.vectors[:, :first], rest.vectors]),
            residuals=np.append(pairs.residuals[:first], rest.residuals),
            resolved=min(pairs.resolved, first) + rest.resolved,
            numerical_rank=int((values > floor).sum()),
            steps=pairs.steps + rest.steps,
        )
    return pairs
