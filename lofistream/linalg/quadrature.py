"""Lanczos quadrature: vᵀ f(M) v for many functions f from a few products."""

from collections.abc import Callable

import numpy as np

from lofistream.arrays.device import Array, namespace, to_host


def gauss_rules(
    multiply: Callable[[Array], Array], starts: Array, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights [column, step] with Σ weight·f(node) ≈ vᵀ f(M) v for each column v."""
    nodes, vectors = np.linalg.eigh(tridiagonalize(multiply, starts, steps), UPLO="L")
    lengths = to_host(namespace(starts).linalg.norm(starts, axis=0))
    return nodes, (vectors[:, 0] * lengths[:, None]) ** 2


def tridiagonalize(multiply: Callable[[Array], Array], starts: Array, steps: int) -> np.ndarray:
    """The lower triangle of each column's Lanczos matrix, as [column, step, step].

    The columns run side by side, so each step is one product with a block.
    """
    xp = namespace(starts)
    lengths = xp.linalg.norm(starts, axis=0)
    current, previous = starts / xp.where(lengths > 0, lengths, 1), xp.zeros_like(starts)
    beta = xp.zeros_like(lengths)
    tridiagonal = np.zeros((starts.shape[1], steps + 1, steps + 1))
    for step in range(steps):
        product = multiply(current) - beta * previous
        alpha = (product * current).sum(axis=0)
        product -= alpha * current
        beta = xp.linalg.norm(product, axis=0)
        previous, current = current, product / xp.where(beta > 0, beta, 1)
        tridiagonal[:, step, step], tridiagonal[:, step + 1, step] = to_host((alpha, beta))
    return tridiagonal[:, :steps, :steps]
