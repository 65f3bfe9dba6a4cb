import logging

import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows

import lofistream

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda"}
LAYERS = [{"rank": 2, "linear": False, "width": 256}]


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.parametrize("lift", [None, "hermite"])
def test_tf32_directions_meet_the_tolerance_with_their_true_residuals(route, lift):
    x, y = quadratic_rows(8192, 16 if lift else 128, dtype=np.float32)
    matrix = twin.moments(twin.hermite(x, 2) if lift else x, y)[1]
    asked = {"route": route, "lift": lift, "tolerance": 3e-3, **ON_GPU}
    found = lofistream.directions((x, y), 2, precision="tf32", **asked)
    assert found.tensor_cores
    vectors, values = found.vectors.values, found.eigenvalues.values
    np.testing.assert_allclose(values, twin.top_pairs(matrix, 2)[0], rtol=1e-4)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    np.testing.assert_allclose(found.residuals, residuals, atol=1e-5)
    assert (residuals < 3.3e-3 * abs(values)).all()


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
def test_rows_whose_offset_tf32_would_drown_are_solved_again_in_float32(route, caplog):
    x, y = quadratic_rows(8192, 128, dtype=np.float32)
    x[:, 3:] += 100
    with caplog.at_level(logging.INFO, "lofistream"):
        asked = {"route": route, "center": True, "precision": "tf32", **ON_GPU}
        found = lofistream.directions((x, y), 3, **asked)
    assert not found.tensor_cores
    assert "using float32" in caplog.text
    expected = twin.top_pairs(twin.moments(x, y - y.mean())[1], 3)[0]
    np.testing.assert_allclose(found.eigenvalues, expected, rtol=1e-2)


def test_rounding_that_only_spoils_the_residuals_is_caught_too():
    x, y = quadratic_rows(8192, 128, dtype=np.float32)
    asked = {"route": "matrix-free", "tolerance": 1e-3, "precision": "tf32", **ON_GPU}
    assert not lofistream.directions((x + 30, y), 3, **asked).tensor_cores


@pytest.mark.parametrize(
    ("settings", "used"),
    [
        ({"precision": "tf32"}, True),
        ({"precision": "float32"}, False),
        ({"precision": "float64"}, False),
        ({"precision": "tf32", "solver": {"tolerance": 1e-5}}, False),
    ],
)
def test_a_run_says_whether_it_used_them_and_agrees_with_the_cpu(settings, used, tmp_path):
    rows = [quadratic_rows(8192, 64, seed, np.float32) for seed in (0, 1)]
    gpu, cpu = (
        fit(tmp_path / name, *rows, LAYERS, where={"device": name}, **settings).result
        for name in ("cuda", "cpu")
    )
    assert gpu["layers"][0]["tensor_cores"] == (gpu["readout"]["precision"] == "tf32") == used
    assert not cpu["layers"][0]["tensor_cores"]
    assert gpu["test"]["mse"] == pytest.approx(cpu["test"]["mse"], rel=1e-3)


def test_a_readout_that_tf32_would_mislead_is_solved_again(tmp_path):
    x = np.random.default_rng(0).standard_normal((8192, 128), np.float32)
    y = x[:, :64].sum(axis=1, dtype=float)
    asked = {"precision": "tf32", "readout": {"penalty": 1.0}}
    result = fit(tmp_path, (x, y), (x, y), [], where=ON_GPU, **asked).result
    assert result["readout"]["precision"] == "float32"
    assert result["test"]["mse"] < 1e-7


def test_asking_for_full_float32_keeps_nothing_that_tf32_fitted(tmp_path):
    rows = quadratic_rows(2000, 16, dtype=np.float32)
    for precision in ("tf32", "float32"):
        result = fit(tmp_path, rows, layers=LAYERS, where=ON_GPU, precision=precision).result
        assert result["layers"][0]["tensor_cores"] == (precision == "tf32")


def test_by_default_only_large_jobs_plan_to_use_them():
    def readout_passes(rows, width):
        train = {"generator": "planted", "dimension": 64, "strengths": [1], "rows": rows}
        pipeline = lofistream.Pipeline(data={"train": train}, layers=[{"width": width}])
        planned = lofistream.plan(pipeline, device_memory="60GB", **ON_GPU)
        return planned.steps["readout"][1].estimate.passes

    assert (readout_passes(1000, 100), readout_passes(10**6, 8192)) == (1, 2)
