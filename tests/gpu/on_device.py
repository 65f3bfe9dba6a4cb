"""Compares the device path with the CPU's. A script, so that CuPy or its stand-in stays out of the
other tests' process. Argument: "cupy" or "stand-in"."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import strict_device

sys.path.insert(0, str(Path(__file__).parents[1]))
if sys.argv[1] == "stand-in":
    strict_device.install()

import cupy
import samples
import twin

import lofistream
from lofistream.features.activations import ACTIVATIONS
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.linalg.ridge import Ridge

x, y = samples.quadratic_rows(2000, 30, dtype=np.float32)
pair, matrix = (cupy.asarray(x), cupy.asarray(y)), twin.moments(x, y)[1]
np.testing.assert_allclose(lofistream.moments(pair).quadratic, matrix, atol=1e-5)
for route in ("dense", "matrix-free"):
    found = lofistream.directions(pair, 2, route=route, tolerance=1e-5)
    assert twin.overlap(found.vectors, twin.top_pairs(matrix, 2)[1]) > 1 - 1e-6

for degree in (2, 3):
    lifted = {
        "lift": {"lift": "hermite", "degree": degree},
        "route": "matrix-free",
        "tolerance": 1e-4,
    }
    found = lofistream.directions((pair[0][:, :8], pair[1]), 2, **lifted)
    expected = twin.top_pairs(twin.moments(twin.hermite(x[:, :8], degree), y)[1], 2)[0]
    np.testing.assert_allclose(found.eigenvalues, expected, rtol=1e-4)

t = np.linspace(-3, 3, 50)
for name, activation in ACTIVATIONS.items():
    np.testing.assert_allclose(
        activation(cupy.asarray(t)).get(), twin.ACTIVATIONS[name](t), atol=1e-12
    )

# The solvers follow their operator to the device.
lanczos, operator = (
    Lanczos(Goal(2, "magnitude", 1e-9, None, 1e-13), 30, 2, 20, 0),
    cupy.asarray(matrix),
)
pairs = lanczos.solve(operator, lanczos.start(operator), 200)
np.testing.assert_allclose(pairs.vectors, twin.top_pairs(matrix, 2)[1], atol=1e-7)
for rows, width in ((100, 20), (200, 1030), (1600, 1030)):
    z, target = samples.quadratic_rows(rows, width)
    sums, grid = (z.T @ z, z.T @ target[:, None]), np.logspace(-2, 5, 15)
    host, device = (
        Ridge(*map(place, sums), target @ target, rows, np.dtype("f4"), 1e-3).fit(grid, 0)
        for place in (np.asarray, cupy.asarray)
    )
    assert host.penalty == device.penalty
    np.testing.assert_allclose(device.coefficients.get(), host.coefficients, atol=1e-7)

# Whole pipelines from stores on the host, with every pass on the device.
filtered = [
    {"rank": 3, "whiten": "full", "width": 40, "bias": 1, "activation": "gelu", "store": "lifted"},
    {"rank": 2, "whiten": "rms", "width": 30},
]
jobs = [
    (y, filtered, {"rows": 1500, "bad_rows": "drop"}),
    (np.where(y > 0.5, "high", "low"), filtered, {}),
    (y, [{"lift": "hermite"}, {"rank": 2, "refine": 20, "null_draws": 3, "lift": "hermite"}], {}),
    (y, [{"rank": 3, "lift": "hermite", "degree": 3}, {"rank": 0, "refine": 12}], {}),
    (np.digitize(y, [0, 1]), [{"width": 30}], {}),
]
local_resources = lofistream.Execution.local_resources
for labels, layers, data in jobs:
    with tempfile.TemporaryDirectory() as folder:
        job = {"train": (x, labels), "test": (x, labels), "layers": layers, "data": data}
        on_cpu = samples.fit(Path(folder, "cpu"), **job)
        with mock.patch.object(
            lofistream.Execution, "local_resources", lambda self, _: local_resources(self, "cuda")
        ):
            on_gpu = samples.fit(Path(folder, "gpu"), **job)
        assert '"device": "cuda"' in Path(folder, "gpu/out/run.json").read_text()
    np.testing.assert_allclose(
        on_gpu.result["test"]["mse"], on_cpu.result["test"]["mse"], rtol=1e-3
    )
    np.testing.assert_allclose(on_gpu.transform(pair[0]), on_cpu.transform(x), atol=1e-3)
    assert on_gpu.predict(pair[0]).dtype == on_cpu.predict(x).dtype
print("agreed")
