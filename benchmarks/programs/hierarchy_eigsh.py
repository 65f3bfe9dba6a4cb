"""Baseline: the spectral filter on Hermite features, in memory, by ARPACK.

Arguments: STORE RANK TRUTH.npy
"""

import json
import sys

import numpy as np
import zarr
from scipy.sparse.linalg import LinearOperator, eigsh

store, rank = zarr.open_group(sys.argv[1], mode="r"), int(sys.argv[2])
x, y = store["x"][:], store["y"][:]
w = np.tanh((y - y.mean()) / y.std())
w = (w - w.mean()) / np.float32(2 * len(y))
d = x.shape[1]
lower = np.tril_indices(d)
gain = np.where(lower[0] == lower[1], 1, np.sqrt(2)).astype("f4")
passes = 0


def product(vector):
    """A vector is a symmetric matrix A, and a row's feature is (xᵀA x − tr A)/√2."""
    global passes
    passes += 1
    matrix = np.zeros((d, d), "f4")
    matrix[lower] = matrix[lower[::-1]] = vector / gain
    scores = w * (np.einsum("ij,ij->i", x @ matrix, x) - matrix.trace())
    return ((x.T * scores) @ x - scores.sum() * np.eye(d, dtype="f4"))[lower] * gain


operator = LinearOperator((len(gain),) * 2, product, dtype="f4")
vectors = eigsh(operator, rank, tol=1e-2, v0=np.ones(len(gain), "f4"))[1]
overlap = np.linalg.norm(vectors.T @ np.load(sys.argv[3])) ** 2 / rank
print(json.dumps({"overlap": float(overlap), "passes": passes}))
