"""Lanczos quadrature: vᵀ f(M) v for many functions f from a few products."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import Array, namespace, to_host
from lofistream.linalg.keeper import Keeper


def gauss_rules(
    multiply: Callable[[Array], Array], starts: Array, steps: int, keeper: Keeper = Keeper()
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights [column, step] with Σ weight·f(node) ≈ vᵀ f(M) v for each column v."""
    nodes, vectors = np.linalg.eigh(tridiagonalize(multiply, starts, steps, keeper), UPLO="L")
    lengths = to_host(namespace(starts).linalg.norm(starts, axis=0))
    return nodes, (vectors[:, 0] * lengths[:, None]) ** 2


@dataclass(frozen=True)
class _Recurrence:
    current: Array
    previous: Array
    beta: Array
    tridiagonal: np.ndarray  # [column, step, step], filled as far as `steps`
    steps: int = 0


def tridiagonalize(
    multiply: Callable[[Array], Array], starts: Array, steps: int, keeper: Keeper = Keeper()
) -> np.ndarray:
    """The lower triangle of each column's Lanczos matrix, as [column, step, step].

    The columns run side by side, so each step is one product with a block.
    """
    xp = namespace(starts)
    lengths = xp.linalg.norm(starts, axis=0)
    state = keeper.recall() or _Recurrence(
        starts / xp.where(lengths > 0, lengths, 1),
        xp.zeros_like(starts),
        xp.zeros_like(lengths),
        np.zeros((starts.shape[1], steps + 1, steps + 1)),
    )
    for step in range(state.steps, steps):
        keeper.keep(state)
        current, tridiagonal = state.current, state.tridiagonal
        product = multiply(current) - state.beta * state.previous
        alpha = (product * current).sum(axis=0)
        product -= alpha * current
        beta = xp.linalg.norm(product, axis=0)
        tridiagonal[:, step, step], tridiagonal[:, step + 1, step] = to_host((alpha, beta))
        state = _Recurrence(
            product / xp.where(beta > 0, beta, 1), current, beta, tridiagonal, step + 1
        )
    return state.tridiagonal[:, :steps, :steps]
