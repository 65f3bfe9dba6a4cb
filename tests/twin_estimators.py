"""Plain dense twins of the multi-index estimators."""

import numpy as np

from lofistream import multiindex


def rows_of(link, dimension, alpha, seed=0):
    """(x, y) in float64, and U."""
    source = multiindex.synthetic(link, dimension, round(alpha * dimension), seed=seed)
    return tuple(array.astype(float) for array in source.arrays()), source.basis.astype(float)


def agreement(first, second):
    """1 if the columns of both span the same space."""
    first, second = (np.linalg.qr(each)[0] for each in (first, second))
    return np.linalg.norm(first.T @ second) ** 2 / second.shape[1]


def amp(x, y, link, estimate, variance, field, precision, passes, beta=0.6):
    d, r = estimate.shape
    x, c = x / np.sqrt(d), np.zeros((len(x), r))
    for _ in range(passes):
        found = multiindex.denoise(link, y, x @ estimate - c, variance)
        curvature = -found.jacobian.sum(axis=0) / d
        values, axes = np.linalg.eigh(curvature)
        gain = np.linalg.inv(precision * np.eye(r) + axes * values.clip(0) @ axes.T)
        pulled = x.T @ found.g + estimate @ curvature + field
        estimate = (1 - beta) * estimate + beta * pulled @ gain
        variance = (1 - beta) * variance + beta * gain
        c = (1 - beta) * c + beta * found.g @ gain
    return estimate, variance


def spectral(x, matrices):
    """The eigenvalues of B -> Ê[x (xᵀB) T], largest first, and its eigenvectors [k, d, r]."""
    d, r = x.shape[1], matrices.shape[1]
    operator = np.einsum("ni,nab,nj->iajb", x, matrices, x, optimize=True) / len(x)
    values, vectors = np.linalg.eigh(operator.reshape(d * r, -1))
    return values[::-1], vectors.T[::-1].reshape(-1, d, r)


def classical(kind, x, y, slices=10, whiten=True):
    """Eigenvalues by magnitude, and directions among the columns of x."""
    root = np.eye(x.shape[1])
    if whiten:
        root = np.linalg.inv(np.linalg.cholesky(np.cov(x.T, bias=True))).T
    z = (x - x.mean(axis=0)) @ root
    groups = [z[y == value] for value in np.unique(y)]
    if len(groups) > slices:
        groups = np.split(z[np.argsort(y)], slices)
    if kind == "sir":
        matrix = sum(len(g) * np.outer(g.mean(axis=0), g.mean(axis=0)) for g in groups)
    elif kind == "save":
        excesses = [np.eye(len(root)) - np.cov(g.T, bias=True) for g in groups]
        matrix = sum(len(g) * e @ e for g, e in zip(groups, excesses, strict=True))
    else:
        matrix = z.T * (y - y.mean()) @ z
    values, vectors = np.linalg.eigh(matrix / len(x))
    order = np.argsort(-abs(values))
    return values[order], root @ vectors[:, order]
