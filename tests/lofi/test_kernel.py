"""Kernel lifts against the dual form of the method, and against very wide random lifts."""

import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows

import lofistream
from lofistream import InputError
from lofistream.arrays.tile import Tile
from lofistream.features.activations import ACTIVATIONS
from lofistream.features.nystrom import KernelLift, Landmarks

TRAIN, TEST = quadratic_rows(150, 5), quadratic_rows(40, 5, seed=1)
PLAIN = {"standardize": False}


@pytest.fixture(autouse=True)
def _several_bands(monkeypatch):
    monkeypatch.setattr("lofistream.features.nystrom.BAND", 64)


def lifted(rows, activation, bias=0.0):
    lift = KernelLift(Landmarks.of(rows, activation, 1.0, bias))
    while lift.width < len(rows):
        lift = lift.extended()
    return lift(Tile(0, {"x": rows}))["x"].astype(float)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_kernel_is_the_limit_of_its_lift(activation):
    rng = np.random.default_rng(0)
    g = rng.standard_normal((12, 4)) / 2
    g[0], g[1], g[2] = 0, -g[3], g[3]
    wide = twin.ACTIVATIONS[activation](g @ rng.standard_normal((4, 100_000)))
    gram, z = wide @ wide.T / 100_000, lifted(g, activation)
    if activation not in ("hermite3", "hermite4"):  # whose tails are too heavy to sample
        assert np.linalg.norm(z @ z.T - gram) < 0.025 * np.linalg.norm(gram)
    if activation not in ("relu01", "step"):  # the twin's quadrature cannot follow their kinks
        np.testing.assert_allclose(z @ z.T, twin.kernel(g, g, activation), atol=2e-5)


@pytest.mark.parametrize("activation", ["relu", "sine", "step", "square"])
def test_repeated_rows_and_a_kernel_of_low_rank_stay_accurate_in_float32(activation):
    g = np.sort(np.random.default_rng(0).standard_normal((300, 1)), axis=0).repeat(2, axis=0)
    z, exact = lifted(g.astype(np.float32), activation, 0.5), lifted(g, activation, 0.5)
    gram = exact @ exact.T
    assert abs(z @ z.T - gram).max() < (2e-2 if activation == "step" else 1e-4) * gram.max()
    if activation in ("relu", "sine"):
        biased = np.column_stack([g, 0 * g + 0.5])
        np.testing.assert_allclose(gram, twin.kernel(biased, biased, activation), atol=1e-9)


@pytest.mark.usefixtures("device", "_many_lanes")
def test_the_exact_network_matches_the_dual_form_on_new_rows(tmp_path):
    layers = [{"lift": "kernel"}, {"rank": 4, "linear": False, "weights": "raw", "lift": "kernel"}]
    options = {"solver": {"tolerance": 1e-11}, "readout": {"penalty": 0.01}}
    fit(tmp_path, TRAIN, TEST, layers, PLAIN, **options)
    model, (x, y), w = lofistream.load(tmp_path / "out"), TRAIN, TRAIN[1] - TRAIN[1].mean()

    def kernels(g, new):
        scale = np.sqrt((g**2).sum(1).mean())
        return [twin.kernel(rows / scale, g / scale, "relu") for rows in (g, new)]

    gram, across = kernels(x, TEST[0])
    values, dual = twin.dual_filter(gram, w, 4)
    np.testing.assert_allclose(dual.T @ gram @ dual, np.eye(4), atol=1e-8)
    features, new, facts = gram @ dual, across @ dual, model.result["layers"][1]
    np.testing.assert_allclose(facts["eigenvalues"], values, rtol=1e-7)
    np.testing.assert_allclose(abs(model.transform(TEST[0], 1, "filtered")), abs(new), atol=1e-7)
    squares = (features**2).mean(0)
    np.testing.assert_allclose(facts["complexity"], 1 / squares, rtol=1e-7)
    np.testing.assert_allclose(facts["relevance"], abs(w @ features**2) / 150 / squares, rtol=1e-7)
    gram, across = kernels(features, new)
    coefficients, intercept = twin.kernel_ridge(gram, y, 0.01)
    np.testing.assert_allclose(model.predict(TEST[0]), across @ coefficients + intercept, atol=1e-5)


def test_nystrom_filters_the_features_of_a_sample_of_landmarks(tmp_path):
    x, classes = TRAIN[0], np.digitize(TRAIN[1], [0, 1])
    layers = [{"lift": "kernel", "width": 70, "activation": "sine"}, {"rank": 3}]
    options = {"solver": {"tolerance": 1e-10}, "readout": {"penalty": 1}}
    model = fit(tmp_path, (x, classes), None, layers, PLAIN, **options)
    g, marks = x / np.sqrt((x**2).sum(1).mean()), model.layers[0].lift.landmarks
    marks = marks.directions * marks.lengths[:, None]
    chosen = np.flatnonzero(np.isclose(g[:, None], marks).all(2).any(1))
    assert len(chosen) == 70 < chosen[-1]
    z = twin.kernel(g, marks, "sine") @ np.linalg.cholesky(
        np.linalg.inv(twin.kernel(marks, marks, "sine"))
    )
    _, strengths, vectors = twin.vector_filter(z, np.eye(3)[classes], 3)
    np.testing.assert_allclose(model.layers[1].eigenvalues, strengths, rtol=1e-6)
    np.testing.assert_allclose(model.layers[1].complexity, 1 / ((z @ vectors) ** 2).mean(0), 1e-5)


def test_what_a_kernel_lift_cannot_do_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"layers.0.activation is too rough"):
        fit(tmp_path, TRAIN, layers=[{"lift": "kernel", "activation": "numpy:sign"}])
    train = {"generator": "planted", "dimension": 5, "rows": 200_000, "strengths": [1.0]}
    with pytest.raises(InputError, match=r"200,000 landmarks.*Set layers.0.width"):
        lofistream.plan(lofistream.Pipeline(data={"train": train}, layers=[{"lift": "kernel"}]))
    with pytest.raises(ValueError, match="rows belongs to a random lift"):
        lofistream.Pipeline(data={"train": train}, layers=[{"lift": "kernel", "rows": "sphere"}])


def test_a_kernel_lift_takes_all_positions_of_a_filtered_convolution(tmp_path):
    x, y = quadratic_rows(100, 32)
    top = {"rank": 2, "filter_pool": 2, "whiten": "std", "lift": "kernel"}
    x, layers = x.reshape(-1, 4, 4, 2), [{"lift": "conv", "width": 8}, top]
    model = fit(tmp_path, (x, y), None, layers, readout={"penalty": 1})
    g, z = model.transform(x, 1, "filtered").reshape(100, -1), model.transform(x)
    g /= np.sqrt((g**2).sum(1).mean())
    np.testing.assert_allclose(z @ z.T, twin.kernel(g, g, "relu"), atol=1e-8)
