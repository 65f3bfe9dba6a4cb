"""Many classes, and several numeric labels."""

from dataclasses import replace

import numpy as np
import pytest
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import fit

import lofistream
from lofistream import Execution, InputError
from lofistream.data.labels import Encoded, Labels
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.features.affine import Cast
from lofistream.features.hermite import HermiteLift
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.settings import LayerSettings, SolverSettings

ROUTES = ["dense", "matrix-free"]


def layer_of(x, y, labels, route, lift=(), tolerance=1e-8, **keys):
    solver = SolverSettings(route=route, tolerance=tolerance, max_passes=1000)
    weights = keys.pop("weights", "raw")
    task = LayerTask(0, LayerSettings(**keys), solver, weights, "relu", 0, 0, labels=labels)
    features = Features(Encoded(open_data((x, y)), labels), (Cast(x.dtype.name), *lift))
    with Execution().runner() as runner:
        return task.fit(features, runner)


def classes(count):
    return Labels((), tuple(range(count)))


def uneven_classes(rows, width, count, seed=0):
    rng = np.random.default_rng(seed)
    y = np.r_[np.arange(count), rng.choice(count, rows - count, p=rng.dirichlet([3] * count))]
    means, scales = rng.standard_normal((count, width)), rng.uniform(0.5, 2, (count, width))
    return 1 + means[y] + scales[y] * rng.standard_normal((rows, width)), y


def assert_twin(layer, z, labels, **keys):
    linear, strengths, vectors = twin.vector_filter(z, labels, len(layer.eigenvalues), **keys)
    np.testing.assert_allclose(abs(layer.linear.T @ linear), np.eye(linear.shape[1]), atol=1e-6)
    np.testing.assert_allclose(layer.eigenvalues, strengths, rtol=1e-7)
    np.testing.assert_allclose(layer.vectors, vectors, atol=1e-5)
    np.testing.assert_allclose(layer.basis.T @ layer.basis, np.eye(layer.basis.shape[1]), atol=1e-9)


@pytest.mark.usefixtures("device", "_many_lanes")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("keys", [{}, {"deflate": True}, {"center": False}], ids=str)
def test_classes_and_columns_match_the_twin(route, keys):
    x, y = uneven_classes(400, 20, 5)
    assert_twin(layer_of(x, y, classes(5), route, rank=4, **keys), x, np.eye(5)[y], **keys)
    columns = np.column_stack([x[:, 0] * x[:, 1], 1e3 * x[:, 2] ** 2, x[:, 3]])
    layer = layer_of(x, columns, Labels((3,)), route, rank=4, weights="tanh", **keys)
    assert_twin(layer, x, np.tanh((columns - columns.mean(0)) / columns.std(0)), **keys)


@settings(max_examples=12)
@given(st.integers(3, 9), st.integers(30, 300), st.sampled_from(ROUTES), st.booleans())
def test_any_class_sizes_and_row_order_match_the_twin(count, rows, route, by_class):
    x, y = uneven_classes(rows, 12, count, seed=rows)
    order = np.argsort(y) if by_class else np.arange(rows)
    # One more class has no training row, as a subset can leave it.
    layer = layer_of(x[order], y[order], classes(count + 1), route, rank=2)
    assert_twin(layer, x, np.eye(count)[y])


@pytest.mark.parametrize("route", ROUTES)
def test_rows_gathered_over_many_small_tiles_are_all_counted_once(route, monkeypatch):
    monkeypatch.setattr("lofistream.engine.planner.TILE_ROWS", {"cpu": 23})
    x, y = uneven_classes(500, 12, 6)
    assert_twin(layer_of(x, y, classes(6), route, rank=2), x, np.eye(6)[y])


@pytest.mark.usefixtures("device")
def test_a_hermite_lift_is_filtered_without_being_formed():
    x, y = uneven_classes(300, 6, 4)
    lift, z = (HermiteLift(6, 2),), twin.hermite(x, 2)
    assert_twin(layer_of(x, y, classes(4), "matrix-free", lift, rank=3), z, np.eye(4)[y])
    assert_twin(layer_of(x, x[:, :2], Labels((2,)), "matrix-free", lift, rank=3), z, x[:, :2])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("rows", "least"), [(3000, 0.91), (12_000, 0.975)])
def test_every_classes_own_directions_are_found(route, rows, least):
    rng = np.random.default_rng(1)
    planted = np.linalg.qr(rng.standard_normal((60, 12)))[0]
    y, x = rng.integers(0, 6, rows), rng.standard_normal((rows, 60))
    x += (np.sqrt(3) - 1) * ((x @ planted) * np.repeat(np.eye(6), 2, axis=1)[y]) @ planted.T
    layer = layer_of(x.astype("f4"), y, classes(6), route, tolerance=None, rank=12, linear=False)
    assert twin.overlap(layer.vectors, planted) > least
    assert layer.doubt("", null_draws=0) is None


def test_repeated_and_constant_columns_add_nothing_to_one_label():
    x, _ = uneven_classes(300, 8, 3)
    y = x[:, 0] * x[:, 1]
    layer = layer_of(x, np.column_stack([y, 5 - 2 * y, 0 * y + 7]), Labels((3,)), "dense", rank=3)
    values, basis = twin.filter_basis(x, (y - y.mean()) / y.std(), 3)
    np.testing.assert_allclose(layer.eigenvalues, abs(values))
    np.testing.assert_allclose(abs(layer.basis), abs(basis), atol=1e-8)


def test_one_more_eigenvector_stands_in_when_all_class_means_are_equal():
    x, y = uneven_classes(100, 8, 3)
    layer = layer_of(np.r_[x, -x], np.r_[y, y], classes(3), "matrix-free", rank=2)
    assert (layer.linear.shape[1], layer.basis.shape[1]) == (0, 3)


def test_more_classes_than_features_keep_the_whole_space():
    x, y = uneven_classes(200, 4, 9)
    assert layer_of(x, y, classes(9), "dense", rank=2).basis.shape == (4, 4)


@pytest.mark.parametrize("route", ROUTES)
def test_weak_directions_beside_a_large_mean_are_resolved_in_float32(route):
    x, y = uneven_classes(2000, 20, 3)
    x[:, 0] += 300 + 20 * y
    layer = layer_of(x.astype("f4"), y, classes(3), route, tolerance=None, rank=8)
    np.testing.assert_allclose(layer.eigenvalues, twin.vector_filter(x, np.eye(3)[y], 8)[1], 2e-2)
    assert layer.eigenvalues[-1] < 3e-4 * layer.eigenvalues[0]
    assert layer.doubt("", null_draws=0) is None


def test_directions_takes_vector_labels_as_given_and_counts_both_passes_of_a_product():
    x, _ = uneven_classes(300, 60, 3)
    y = x[:, :2] ** 2
    squares = sum(np.linalg.matrix_power(twin.moments(x, w)[1], 2) for w in y.T)
    found = lofistream.directions((x, y), 3, route="matrix-free", tolerance=1e-6)
    np.testing.assert_allclose(found.eigenvalues**2, twin.top_pairs(squares, 3)[0])
    with pytest.warns(lofistream.LofiWarning, match="did not converge in 4 passes"):
        early = lofistream.directions((x, y), 3, route="matrix-free", tolerance=1e-6, max_passes=5)
    assert (abs(early.eigenvalues - found.eigenvalues) <= early.residuals)[0]


def test_a_pipeline_of_many_classes_is_planned_fitted_and_loaded(tmp_path):
    x, y = uneven_classes(900, 16, 4)
    names = np.array(["ant", "bee", "cat", "dog"])[y]
    layers = [{"rank": 3, "width": 60}, {"rank": 2, "width": 50}]
    model = fit(tmp_path, (x[:700], names[:700]), (x[700:], names[700:]), layers=layers)
    assert [layer["linear"] for layer in model.result["layers"]] == [3, 3]
    predicted = lofistream.load(tmp_path / "out").predict(x[700:])
    assert model.result["test"]["error"] == np.mean(predicted != names[700:]) < 0.1
    pipeline = lofistream.Pipeline(data={"train": tmp_path / "train.zarr"}, layers=layers)
    assert lofistream.plan(pipeline).steps["layer 0"][1].estimate.disk == 700 * 8 * (6 + 1)


@pytest.mark.parametrize(
    "keys", [{"refine": 20}, {"order": "largest"}, {"weights": "tanh"}], ids=str
)
def test_settings_of_one_label_are_refused_by_name(keys):
    layer = LayerSettings(rank=2, **{"weights": "raw", **keys})
    task = LayerTask(1, layer, SolverSettings(), layer.weights, "relu", 0, 0, labels=classes(2))
    with pytest.raises(InputError, match=f"layers.1.{next(iter(keys))} .* 3 classes"):
        replace(task, labels=classes(3))
