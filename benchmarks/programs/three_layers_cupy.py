"""Baseline: three-layers.toml in plain CuPy, all on the card. CUPY_TF32=1 gives it tensor cores.

Arguments: ROWS
"""

import json
import sys

import cupy as cp

n, DIMENSION, RANK, WIDTH, LAYERS, CHUNK = int(sys.argv[1]), 3072, 128, 8192, 3, 2**15
rng = cp.random.default_rng(0)
hidden = cp.linalg.qr(rng.standard_normal((DIMENSION, 8), "f4"))[0]
strengths = cp.asarray([1.0, -0.9, 0.8, -0.7, 0.6, -0.5, 0.4, -0.3], "f4")


def draw(rows):
    x = cp.random.standard_normal((rows, DIMENSION), "f4")
    return x, cp.sign(((x @ hidden) ** 2 - 1) @ strengths)


def chunks(*arrays):
    return ([a[start : start + CHUNK] for a in arrays] for start in range(0, n, CHUNK))


(z, y), (z_test, y_test) = draw(n), draw(100_000)
w = y - y.mean()
for _ in range(LAYERS):
    values, vectors = cp.linalg.eigh(sum((c.T * u) @ c for c, u in chunks(z, w)))
    basis = cp.linalg.qr(cp.column_stack([w @ z, vectors[:, cp.argsort(-abs(values))[:RANK]]]))[0]
    g, g_test = z @ basis, z_test @ basis
    lift = rng.standard_normal((RANK + 1, WIDTH), "f4") / cp.sqrt(cp.vdot(g, g) / n * WIDTH)
    del z, z_test
    z, z_test = g @ lift, g_test @ lift
    for a in (z, z_test):
        cp.maximum(a, 0, out=a)

centre = cp.full(n, 1 / n, "f4") @ z
z -= centre
s, axes = cp.linalg.eigh(sum(c.T @ c for (c,) in chunks(z)))
s, t = s.clip(0).astype("f8"), (w @ z) @ axes
alpha = cp.logspace(-6, 6, 50)[:, None] * s.sum() / n
residual = w @ w - (t**2 * (s + 2 * alpha) / (s + alpha) ** 2).sum(axis=1)
best = alpha[cp.argmin(residual / (n - (s / (s + alpha)).sum(axis=1)) ** 2)]
scores = (z_test - centre) @ (axes @ (t / (s + best)).astype("f4")) + y.mean()
print(json.dumps({"error": float(cp.mean(cp.sign(scores) != y_test))}))
