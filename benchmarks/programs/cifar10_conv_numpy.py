"""Baseline: BackLoFi's convolutional network in memory, in float32 NumPy on a thread a core.

Arguments: TRAIN TEST [SEED]
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zarr
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import eigh
from threadpoolctl import threadpool_limits

CHANNELS, RANKS, WIDTH = 256, (32, 64), 5000
BATCH = 4  # images, whose maps stay in cache
VEHICLES = ["airplane", "automobile", "ship", "truck"]


def read(path):
    store = zarr.open_group(path, mode="r")
    return store["x"][:], np.where(np.isin(store["y"][:].tolist(), VEHICLES), 1, -1).astype("f4")


def threaded(function, rows, batch=BATCH):
    """The sum of what `function` returns for each slice of the rows."""
    threads = os.cpu_count()

    def lane(first):
        starts = range(first * batch, rows, threads * batch)
        return sum(function(slice(start, min(start + batch, rows))) for start in starts)

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lane, range(threads)))


def convolve(maps, matrix):
    padded = np.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = sliding_window_view(padded, (3, 3), (1, 2)).transpose(0, 1, 2, 4, 5, 3)
    return patches.reshape(-1, len(matrix)) @ matrix


def fit_filter(features, rank, batch):
    def moments(rows):
        """C, and u as one more row. Gathering each class lets NumPy call syrk."""
        total = np.zeros((CHANNELS + 1, CHANNELS))
        for sign in (-1, 1):
            if len(chosen := rows.start + np.flatnonzero(y[rows] == sign)):
                z = features(chosen).reshape(-1, CHANNELS)
                total[:-1] += (sign - y_mean) * (z.T @ z)
                total[-1] += (sign - y_mean) * (np.ones(len(z), "f4") @ z)
        return total

    total = threaded(moments, n, batch)
    values, vectors = eigh(total[:-1])
    leading = vectors[:, np.argsort(-abs(values))[:rank]]
    return np.linalg.qr(np.column_stack([total[-1], leading]))[0].astype("f4")


def first_block(rows):
    z = convolve((x[rows].reshape(-1, 3072) * gain - shift).reshape(-1, 32, 32, 3), first)
    return np.maximum(z, 0, out=z)


def second_block(rows):
    z = convolve((first_block(rows) @ basis).reshape(-1, 32, 32, RANKS[0] + 1), second)
    z = z.reshape(-1, 4, 32 * CHANNELS).max(axis=1).reshape(-1, 4, CHANNELS).max(axis=1)
    np.maximum(z.reshape(-1, 64, CHANNELS), 0, out=pooled[rows])
    return 0


(x, y), (x_test, y_test) = read(sys.argv[1]), read(sys.argv[2])
rng, n = np.random.default_rng(int(sys.argv[3]) if len(sys.argv) > 3 else 0), len(x)
sample, y_mean = x[::10].reshape(-1, 3), y.mean()
gain = np.tile(1 / sample.std(axis=0), 1024).astype("f4")
shift = np.tile(sample.mean(axis=0), 1024).astype("f4") * gain
x = np.concatenate([x, x_test])

first = rng.standard_normal((27, CHANNELS), "f4") / 16
basis = fit_filter(first_block, RANKS[0], BATCH)
second = rng.standard_normal((9 * (RANKS[0] + 1), CHANNELS), "f4") / 16
pooled = np.empty((len(x), 64, CHANNELS), "f4")
threaded(second_block, len(x))
basis = fit_filter(pooled.__getitem__, RANKS[1], 16 * BATCH)
g = (pooled.reshape(-1, CHANNELS) @ basis).reshape(len(x), -1)
pooled = None
lift = rng.standard_normal((g.shape[1], WIDTH), "f4") / np.sqrt(np.vdot(g, g) / len(g) * WIDTH)
z = g @ lift
np.maximum(z, 0, out=z)

z -= z[:n].mean(axis=0)
z, z_test, w = z[:n], z[n:], y - y_mean
s, axes = eigh(z.T @ z, driver="evd", overwrite_a=True, check_finite=False)
s, t = s.clip(0).astype("f8"), (w @ z) @ axes
alpha = np.logspace(-6, 6, 50)[:, None] * s.sum() / n
residual = w @ w - (t**2 * (s + 2 * alpha) / (s + alpha) ** 2).sum(axis=1)
best = alpha[np.argmin(residual / (n - (s / (s + alpha)).sum(axis=1)) ** 2)]
scores = z_test @ (axes @ (t / (s + best)).astype("f4")) + y_mean
print(json.dumps({"error": float(np.mean(np.sign(scores) != y_test))}))
