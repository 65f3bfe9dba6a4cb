"""Small data sets, and ways to store and run them."""

import subprocess
import sys

import numpy as np
import zarr

import lofistream
from lofistream.engine.effort import Effort


def planted_matrix(spectrum, seed=0):
    axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(spectrum),) * 2))[0]
    return (axes * spectrum) @ axes.T, axes


def planted_rows(spectrum, repeats=1, dtype=np.float64):
    """Rows whose E[y x xᵀ] has exactly `spectrum`, and its eigenvectors."""
    axes = planted_matrix(spectrum)[1]
    x = np.tile(np.sqrt(len(spectrum)) * axes.T, (repeats, 1))
    return (x.astype(dtype), np.tile(np.asarray(spectrum, float), repeats)), axes


def quadratic_rows(rows=3000, width=12, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width))
    y = x[:, 0] + x[:, 1] ** 2 - 0.5 * x[:, 2] ** 2 + 0.3 * rng.standard_normal(rows)
    return x.astype(dtype), y


def write_store(path, x, y, chunks="auto", y_chunks="auto", zarr_format=3, **x_options):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    config = {"write_empty_chunks": True}
    group.create_array(
        "x", shape=x.shape, dtype=x.dtype, chunks=chunks, config=config, **x_options
    )[:] = x
    y_dtype = str if y.dtype.kind == "U" else y.dtype
    group.create_array("y", shape=y.shape, dtype=y_dtype, chunks=y_chunks, config=config)[:] = y
    return str(path)


def fit(folder, train, test=None, layers=({"rank": 2, "width": 40},), data=None, where=None, **top):
    """Store the pairs `train` and `test` under `folder`, if not yet there, and run a pipeline."""
    data = dict(data or {})
    for role, pair in (("train", train), ("test", test)):
        if pair is not None:
            path = folder / f"{role}.zarr"
            data[role] = str(path) if path.exists() else write_store(path, *pair)
    pipeline = lofistream.Pipeline(data=data, layers=list(layers), **top)
    return lofistream.run(pipeline, out=folder / "out", **(where or {}))


def without_times(result):
    """What two runs of one job must agree on."""
    varying = ("seconds", "lofistream", *Effort._fields)  # a resumed run has less to do
    return {key: value for key, value in result.items() if key not in varying}


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, check=False, **options
    )
