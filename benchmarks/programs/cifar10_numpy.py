"""Baseline: pipelines/cifar10.toml in memory, in float32 NumPy.  Arguments: TRAIN TEST [SEED]"""

import json
import sys

import numpy as np
import zarr
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh

RANK, WIDTH, LAYERS = 128, 5000, 3
VEHICLES = ["airplane", "automobile", "ship", "truck"]


def read(path):
    store = zarr.open_group(path, mode="r")
    return store["x"][:], np.where(np.isin(store["y"][:].tolist(), VEHICLES), 1, -1).astype("f4")


(x, y), (x_test, y_test) = read(sys.argv[1]), read(sys.argv[2])
rng, n = np.random.default_rng(int(sys.argv[3]) if len(sys.argv) > 3 else 0), len(x)
z, z_test = (a.reshape(len(a), -1).astype("f4") for a in (x, x_test))
mean = z.mean(axis=0, dtype="f8").reshape(-1, 3).mean(axis=0)
square = np.einsum("ij,ij->j", z, z, dtype="f8").reshape(-1, 3).mean(axis=0) / n
for a in (z, z_test):
    a -= np.tile(mean, 1024).astype("f4")
    a /= np.tile(np.sqrt(square - mean**2), 1024).astype("f4")

w = y - y.mean()
for _ in range(LAYERS):
    values, vectors = eigsh((z.T * w) @ z, RANK, tol=1e-2, v0=rng.standard_normal(z.shape[1], "f4"))
    basis = np.linalg.qr(np.column_stack([w @ z, vectors[:, np.argsort(-abs(values))]]))[0]
    g, g_test = z @ basis, z_test @ basis
    scale = np.sqrt(np.vdot(g, g) / n * WIDTH)
    lift = rng.standard_normal((RANK + 1, WIDTH), "f4") / scale
    del z
    z, z_test = g @ lift, g_test @ lift
    for a in (z, z_test):
        np.maximum(a, 0, out=a)

centre = z.mean(axis=0)
z -= centre
s, axes = eigh(z.T @ z, driver="evd", overwrite_a=True, check_finite=False)
s, t = s.clip(0).astype("f8"), (w @ z) @ axes
alpha = np.logspace(-6, 6, 50)[:, None] * s.sum() / n
residual = w @ w - (t**2 * (s + 2 * alpha) / (s + alpha) ** 2).sum(axis=1)
best = alpha[np.argmin(residual / (n - (s / (s + alpha)).sum(axis=1)) ** 2)]
scores = (z_test - centre) @ (axes @ (t / (s + best)).astype("f4")) + y.mean()
print(json.dumps({"error": float(np.mean(np.sign(scores) != y_test))}))
