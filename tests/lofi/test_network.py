"""Whole models against the dense twin, and the oracles of the method."""

import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows

import lofistream
from lofistream import LofiWarning
from lofistream.features.activations import ACTIVATIONS

on_each_route = pytest.mark.parametrize(
    ("route", "device"),
    [("dense", "cpu"), pytest.param("matrix-free", "cuda", marks=pytest.mark.gpu)],
    indirect=["device"],
)

TRAIN, TEST = quadratic_rows(1500), quadratic_rows(200, seed=1)
NETWORKS = {
    "filter first": [{"rank": 3, "width": 60}, {"rank": 4, "width": 50}, {"rank": 2, "width": 20}],
    "lift first": [
        {"width": 80, "rows": "sphere", "activation": "relu01"},
        {"rank": 5, "linear": False, "width": 40, "store": "lifted"},
        {"rank": 6, "linear": False},
    ],
    "options": [
        {"rank": 3, "deflate": True, "weights": "raw", "whiten": "full", "width": 50, "bias": 0.5},
        {"rank": 3, "order": "largest", "center": False, "whiten": "centred", "width": 30},
        {"rank": 0, "whiten": "rms", "width": 6, "bias": 1.0, "activation": "gelu"},
    ],
    "std": [{"rank": 2, "whiten": "std", "width": 30, "activation": "sine"}],
    "no layers": [],
}


def assert_matches_twin(model, layers, accuracy):
    seeds = [
        lofistream.Pipeline(data={"train": ""}).stream_seed("lift", i) for i in range(len(layers))
    ]
    eigenvalues, outputs, predictions = twin.network(*TRAIN, TEST[0], layers, seeds)
    for index, (values, output) in enumerate(zip(eigenvalues, outputs, strict=True)):
        if values is not None:
            np.testing.assert_allclose(model.layers[index].eigenvalues, values, rtol=accuracy)
        np.testing.assert_allclose(model.transform(TEST[0], layer=index), output, atol=accuracy)
    np.testing.assert_allclose(model.predict(TEST[0]), predictions, atol=30 * accuracy)
    squared = ((predictions - TEST[1]) ** 2).mean()
    assert model.result["test"]["mse_raw"] == pytest.approx(squared, rel=accuracy)
    assert model.result["test"]["mse"] == pytest.approx(squared / TEST[1].var(), rel=accuracy)


@pytest.mark.usefixtures("_many_lanes")
@on_each_route
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_its_twin(name, route, device, tmp_path):
    model = fit(tmp_path, TRAIN, TEST, NETWORKS[name], solver={"route": route, "tolerance": 1e-11})
    assert_matches_twin(model, NETWORKS[name], 1e-7)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("name", ["filter first", "lift first"])
def test_a_float32_network_on_workers_matches_its_twin(name, tmp_path, client):
    options = {"precision": "float32", "solver": {"tolerance": 1e-7}, "where": {"client": client}}
    assert_matches_twin(fit(tmp_path, TRAIN, TEST, NETWORKS[name], **options), NETWORKS[name], 1e-3)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_their_formulas(name):
    t = np.linspace(-30, 30, 1201)
    for dtype, error in ((np.float32, 1e-5), (np.float64, 1e-13)):
        found = ACTIVATIONS[name](t.astype(dtype))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, twin.ACTIVATIONS[name](t), rtol=error, atol=error)


def test_deflation_loses_a_staircase_and_so_is_not_the_default(tmp_path):
    x = np.random.default_rng(0).standard_normal((100_000, 50), np.float32)
    y, captured = x[:, 0] + x[:, 0] * x[:, 1], {}
    for name, options in {"default": {}, "deflated": {"deflate": True}}.items():
        layers = [{"rank": 2, "weights": "raw", **options}]
        basis = fit(tmp_path, (x, y), layers=layers, readout={"kind": "none"}).layers[0].basis
        np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-6)
        captured[name] = (basis[1] ** 2).sum()
    assert captured["default"] > 0.99
    assert captured["deflated"] < 0.3


def test_deflated_features_have_their_eigenvalues_as_moments(tmp_path):
    model = fit(tmp_path, TRAIN, layers=[{"rank": 3, "deflate": True, "weights": "raw"}])
    g, w = model.transform(TRAIN[0], 0, "filtered"), TRAIN[1] - TRAIN[1].mean()
    np.testing.assert_allclose(w @ g[:, 1:] ** 2 / len(w), model.layers[0].eigenvalues, rtol=1e-9)


@pytest.mark.usefixtures("device")
def test_full_whitening_gives_zero_mean_and_unit_covariance(tmp_path):
    layers = [{"width": 30}, {"rank": 4, "whiten": True, "width": 9, "activation": "identity"}]
    model = fit(tmp_path, TRAIN, layers=layers)
    g = model.transform(TRAIN[0], layer=1, stage="filtered")
    np.testing.assert_allclose(g.mean(0), 0, atol=1e-10)
    np.testing.assert_allclose(g.T @ g / len(g), np.eye(5), atol=1e-9)


@on_each_route
@pytest.mark.parametrize("rank", [0, 2])
def test_a_vanishing_linear_direction_gives_way_to_an_eigenvector(rank, route, device, tmp_path):
    x = np.concatenate([TRAIN[0], -TRAIN[0]]).astype(np.float32)
    train, options = (x, x[:, 1] ** 2), {"solver": {"route": route}, "readout": {"kind": "none"}}
    layer = fit(tmp_path, train, layers=[{"rank": rank}], **options).layers[0]
    assert layer.linear.shape == (12, 0)
    assert layer.basis.shape == (12, rank + 1)
    assert abs(layer.vectors[1, 0]) > 0.98


@pytest.mark.usefixtures("device")
def test_a_direction_that_adds_nothing_is_dropped(tmp_path):
    x = np.array([[1.0, 0, 0], [3, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])
    options = {"data": {"standardize": False}, "readout": {"kind": "none"}}
    layers = [{"rank": 2, "weights": "raw", "center": False}]
    model = fit(tmp_path, (x, np.array([1, 2, 0.5, 0.5, 0.1, 0.1])), layers=layers, **options)
    np.testing.assert_allclose(model.layers[0].basis, np.eye(3)[:, :2], atol=1e-12)


@pytest.mark.usefixtures("device")
def test_images_are_standardized_by_channel(tmp_path):
    x = (
        np.random.default_rng(0).random((300, 4, 5, 3)) * [50, 200, 0]
        + np.arange(5)[:, None] * [9, 1, 0]
    ).astype("u1")
    model = fit(tmp_path, (x, TRAIN[1][:300]), layers=[{"width": 5}], readout={"kind": "none"})
    expected = (x - x.mean((0, 1, 2))) / np.r_[x.std((0, 1, 2))[:2], 1]
    np.testing.assert_allclose(
        model.transform(x, 0, "filtered").reshape(x.shape), expected, atol=1e-5
    )


@pytest.mark.usefixtures("device")
def test_a_large_offset_in_float32_changes_nothing(tmp_path):
    x = (TRAIN[0] + 1e6).astype(np.float32)
    model = fit(tmp_path, (x, TRAIN[1]), layers=[{"width": 5}], readout={"kind": "none"})
    z = model.transform(x, 0, "filtered").astype(float)
    np.testing.assert_allclose(z.mean(0), 0, atol=1e-6)
    np.testing.assert_allclose(z.std(0), 1, atol=1e-6)


@pytest.mark.filterwarnings("ignore::lofistream.errors.LofiWarning")
@pytest.mark.parametrize(
    ("noise", "device"),
    [(0, "cpu"), pytest.param(0.01, "cuda", marks=pytest.mark.gpu)],
    indirect=["device"],
)
def test_300_relu_features_of_one_input_get_the_test_error_of_float64(noise, device, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (24_000, 1)).astype(np.float32)
    y = np.sin(5 * x[:, 0]) + noise * rng.standard_normal(len(x))
    train, test, layers = (x[4000:], y[4000:]), (x[:4000], y[:4000]), [{"width": 300, "bias": 1.0}]
    single, double = (
        fit(tmp_path, train, test, layers, precision=p).result for p in ("auto", "float64")
    )
    assert (single["settings"]["precision"], single["readout"]["precision"]) == (
        "float32",
        "float64",
    )
    assert single["test"]["mse"] == pytest.approx(double["test"]["mse"], rel=0.02)


def test_a_penalty_at_the_end_of_its_list_is_reported(tmp_path):
    with pytest.warns(LofiWarning, match="1e\\+03, is the lowest"):
        model = fit(tmp_path, TRAIN, readout={"penalty": [1e5, 1e3]})
    assert model.result["readout"]["penalty"] == 1e3
    residual = ((model.predict(TRAIN[0]) - TRAIN[1]) ** 2).mean() / TRAIN[1].var()
    assert model.result["train"]["mse"] == pytest.approx(residual)
