"""Orthonormal bases."""

import numpy as np

from lofistream.arrays.device import Array, namespace


def extend_basis(basis: Array, columns: Array) -> Array:
    """Orthonormal vectors that span the part of `columns` outside the orthonormal `basis`.

    That part must have full rank, however badly conditioned.
    """
    xp = namespace(columns)
    columns = columns - basis @ (basis.T @ columns)
    for _ in range(8):
        columns = _orthonormal(columns)
        leak = basis.T @ columns
        columns -= basis @ leak
        if float(xp.linalg.norm(leak)) < 0.1:
            return _orthonormal(columns)
    raise FloatingPointError("the new columns lie inside the basis")


def _orthonormal(columns: Array) -> Array:
    """Roughly orthonormal columns of the same span; fully so if they nearly were."""
    xp = namespace(columns)
    # Through the Gram matrix, several times faster than QR, while it keeps enough digits.
    values, vectors = xp.linalg.eigh(columns.T @ columns)
    if float(values[0]) > 1e-11 * float(values[-1]):
        return columns @ (vectors / xp.sqrt(values))
    return xp.linalg.qr(columns)[0]


def orthonormalize_in_order(first: Array, others: Array, cutoff: float) -> Array:
    """Gram–Schmidt on the orthonormal sets `first`, then `others`.

    A column whose new part is shorter than `cutoff` adds nothing, and is dropped.
    """
    xp = namespace(others)
    if not first.shape[1]:
        return others
    columns = xp.concatenate([first, others], axis=1)
    while True:
        basis, triangle = xp.linalg.qr(columns)
        lengths = xp.diagonal(triangle)
        short = xp.flatnonzero(xp.abs(lengths) < cutoff)
        if not len(short):
            return basis * xp.sign(lengths)
        columns = columns[:, xp.arange(columns.shape[1]) != short[0]]


def fix_signs(vectors: Array) -> Array:
    """Make each column's largest entry positive, so that no result depends on the solver."""
    xp = namespace(vectors)
    largest = xp.abs(vectors).argmax(axis=0)
    return vectors * xp.sign(vectors[largest, xp.arange(vectors.shape[1])])


def gaussian_like(like: Array, shape: tuple[int, int], *seed: int) -> Array:
    """float64 normal values drawn with NumPy, on the device of `like`."""
    return namespace(like).asarray(np.random.default_rng(seed).standard_normal(shape))
