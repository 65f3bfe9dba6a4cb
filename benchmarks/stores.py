"""The stores that the benchmarks read: Gaussian rows with eight hidden directions, written by
plain Zarr with its default codec.

Arguments: STORE ROWS WIDTH [KIND]
"""

import sys
from pathlib import Path

import numpy as np
import zarr

path, rows, width = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
kind = (sys.argv[4:] or ["float32"])[0]
draft, step = path.with_suffix(".draft"), 2**22 // width
rng = np.random.default_rng(0)
hidden = np.linalg.qr(rng.standard_normal((width, 8)))[0].astype("f4")
strengths = np.linspace(1, 0.6, 8) * (-1) ** np.arange(8)

dtype = {"float64": "f8", "uint8": "u1", "images": "u1"}.get(kind, "f4")
row = (side := round((width / 3) ** 0.5), side, 3) if kind == "images" else (width,)
chunks = {"crumbs": (10, width), "columns": (rows, 4)}.get(kind, (min(step, rows), *row))
if kind == "columns":
    step = rows

group = zarr.open_group(draft, mode="w")
x, y = group.create_array("x", shape=(rows, *row), dtype=dtype, chunks=chunks), []
for start in range(0, rows, step):
    block = rng.standard_normal((min(step, rows - start), width), "f4")
    z = block @ hidden
    if kind == "product":
        y.append(z[:, 0] * z[:, 1] + 0.3 * rng.standard_normal(len(z)))
    else:
        y.append(np.tanh((z**2 - 1) @ strengths / 3))
    if dtype == "u1":
        block = (128 + 30 * block).clip(0, 255)
    x[start : start + step] = block.reshape(-1, *row)
y = np.concatenate(y)
if count := {"classes": 100, "binary": 2, "images": 2}.get(kind):
    y = y.argsort().argsort() * count // rows
else:
    y = (y - y.mean()).astype("f4")
group.create_array("y", data=y, chunks=(min(rows, 2**17),))
draft.rename(path)
