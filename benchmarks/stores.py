"""The Gaussian stores that the benchmarks read, written with Zarr's default codec.

Arguments: STORE ROWS WIDTH
"""

import sys
from pathlib import Path

import numpy as np
import zarr

path, rows, width = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
draft, chunk = path.with_suffix(".draft"), 2**22 // width
rng = np.random.default_rng(0)
hidden = np.linalg.qr(rng.standard_normal((width, 8)))[0].astype("f4")
strengths = np.linspace(1, 0.6, 8) * (-1) ** np.arange(8)

group = zarr.open_group(draft, mode="w")
x, y = group.create_array("x", shape=(rows, width), dtype="f4", chunks=(chunk, width)), []
for start in range(0, rows, chunk):
    x[start : start + chunk] = block = rng.standard_normal((min(chunk, rows - start), width), "f4")
    y.append(np.tanh(((block @ hidden) ** 2 - 1) @ strengths / 3))
y = np.concatenate(y)
group.create_array("y", data=(y - y.mean()).astype("f4"), chunks=(min(rows, 2**17),))
draft.rename(path)
