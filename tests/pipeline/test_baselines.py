"""A model's twins by gradient descent, their alignment with it, and the table of baselines."""

import warnings

import numpy as np
import pytest
from samples import fit, quadratic_rows, write_store
from scipy.linalg import subspace_angles

import lofistream
from lofistream import Execution, InputError, LoFiRegressor, LofiWarning
from lofistream.arrays.tile import Tile
from lofistream.diagnostics import alignment
from lofistream.diagnostics.aligning import leading_vectors
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.lofi.training import task as training
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.lofi.training.twins import train_layerwise
from lofistream.sums.backpropagation import NetworkGradient

TRAIN, TEST = quadratic_rows(800), quadratic_rows(300, seed=1)
LAYERS = [{"rank": 2, "width": 24}, {"rank": 2, "width": 20}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fit(path := tmp_path_factory.mktemp("baselines"), TRAIN, TEST, LAYERS)
    return path / "out"


def small_network(size, width=200):
    rng = np.random.default_rng(1)
    matrix = rng.standard_normal((20, width))
    matrix *= size / np.linalg.norm(matrix, axis=0)
    top = rng.choice([-1, 1], (width, 1)) * size**2 / width
    return Network(
        (RandomLift(matrix, None, "softplus", 1.0), RandomLift(top, None, "identity", 1.0))
    )


def test_a_small_layer_drifts_along_u_and_iterates_with_c():
    x, y = quadratic_rows(1000, 20)
    y, errors = y - y.mean(), []
    for size in (0.1, 0.01):
        statistic = NetworkGradient(network := small_network(size), frozen=(1,))
        _, ((gradient,),) = statistic.finish(statistic.add(None, Tile(0, {"x": x, "y": y})), 1000)
        matrix, top = (layer.matrix for layer in network.layers)
        second = top.T * ((x.T * y) @ x @ matrix) / 4000
        rest = -gradient - second - top.T * (y @ x)[:, None] / 2000
        errors.append(np.linalg.norm(rest) / np.linalg.norm(second))
    assert errors[0] < 1e-2
    assert errors[1] < 1e-4


def test_layerwise_descent_finds_the_leading_eigenvectors():
    half = np.random.default_rng(0).standard_normal((500, 20))
    x = np.concatenate([half, -half])
    y = x[:, :3] ** 2 @ [1, -0.7, 0.4]
    y = (y - y.mean()) / y.std()
    values, vectors = np.linalg.eigh((x.T * y) @ x)
    top = vectors[:, np.argsort(-abs(values))[:3]]

    def overlap(network):
        return ((leading_vectors(network.layers[0].matrix, 20, 3).T @ top) ** 2).sum() / 3

    settings = TrainingSettings(steps=20, rate=0.2, snapshots=[0, 1, 20])
    with Execution().runner() as runner:
        how = (Features(open_data((x, y))), settings, runner)
        seen = train_layerwise(small_network(1e-3, 100), *how, lambda network: network).snapshots
    assert overlap(seen[0]) < 0.4
    assert overlap(seen[20]) > 0.97
    before, after = (top[:, 0] @ seen[step].layers[0].matrix for step in (0, 1))
    np.testing.assert_allclose(abs(after / before - 1), 0.2, rtol=0.02)


def test_each_layer_rises_in_its_own_turn(folder):
    found = alignment(folder, "layer-wise GD", steps=10, rate=0.5)
    assert found.step.values.tolist() == list(range(0, 21, 2))
    assert found.training.values.tolist() == [[0] + [1] * 5 + [0] * 5, [0] * 6 + [1] * 5]
    (first, second), canonical = found.overlap.values, found.canonical.values[0]
    assert (first[0] < 0.4, first[5] > 0.85, np.ptp(first[5:])) == (True, True, 0)
    assert (np.ptp(second[:6]), second[-1] > second[0] + 0.25) == (0, True)
    assert canonical[0] < 0.4 < 0.85 < canonical[5]


def pearson_norm(a, b):
    a, b = (each[:, each.std(axis=0) > 0] for each in (a, b))
    return np.linalg.norm(np.corrcoef(a.T, b.T)[: a.shape[1], a.shape[1] :])


def canonical(a, b):
    return (np.cos(subspace_angles(a - a.mean(axis=0), b - b.mean(axis=0))) ** 2).mean()


def test_alignment_matches_its_formulas(folder, device):
    model, (x, _) = lofistream.load(folder), TRAIN
    twin = lofistream.train(model, TRAIN, start="random", steps=4, rate=0.1, snapshots=[0, 4])
    found = alignment(model, twin, TRAIN).sel(layer=1)
    norms = [pearson_norm(model.transform(x), s.transform(x)) for s in twin.snapshots.values()]
    np.testing.assert_allclose(found.frobenius, norms)
    np.testing.assert_allclose(found.gain, [0, norms[1] / norms[0] - 1], atol=1e-9)
    leading = twin.transform(x, 0) @ np.linalg.svd(twin.weights()["1.weight"])[2][:3].T
    assert found.canonical[1] == pytest.approx(
        canonical(model.transform(x, 1, "filtered"), leading)
    )


@pytest.mark.usefixtures("_many_lanes")
def test_an_outside_networks_stored_features_are_compared_with_each_layer(folder, tmp_path, client):
    model, (x, y) = lofistream.load(folder), TRAIN
    outside = 1e4 + np.abs(x @ np.random.default_rng(0).standard_normal((12, 7)))
    noise = np.random.default_rng(1).standard_normal((800, 40))
    steps = {9: write_store(tmp_path / "f.zarr", outside, y, chunks=(64, 7)), 0: noise}
    found = alignment(folder, steps, stage="filtered", client=client)
    for layer in (0, 1):
        g, last = model.transform(x, layer, "filtered"), found.sel(layer=layer, step=9)
        assert last.frobenius == pytest.approx(pearson_norm(g, outside))
        assert last.canonical == pytest.approx(canonical(g, outside))
    np.testing.assert_allclose(found.canonical[:, 0], found.chance[:, 0], rtol=0.3)
    with pytest.raises(InputError, match="have 799 rows"):
        alignment(model, outside[1:], TRAIN)


def test_the_table_has_each_methods_own_score_and_keeps_it(folder, tmp_path, monkeypatch):
    options = {"rows": [200, 800], "out": tmp_path / "kept", "layerwise": {"steps": 5}}
    options["sgd"] = {"steps": 150, "batch": 128, "rate": 0.1}
    table = lofistream.baselines(folder, **options)
    assert table.mse.sel(learner="LoFi")[1] == lofistream.load(folder).result["test"]["mse"]
    unfiltered = [{"width": 24}, {"width": 20}]
    with warnings.catch_warnings(action="ignore", category=LofiWarning):
        for method, layers in (("ridge", []), ("random features", unfiltered)):
            expected = fit(tmp_path, TRAIN, TEST, layers, data={"rows": 200}).result["test"]["mse"]
            assert table.mse.sel(learner=method, rows=200) == pytest.approx(expected)
    assert table.mse.sel(learner="SGD")[1] < 0.5 * table.mse.sel(learner="ridge")[1]
    assert (table.curve_mse[:, -1] == table.mse.sel(learner="SGD")).all()
    assert (table.seconds > 0).all()
    assert (table.curve_seconds.diff("snapshot") > 0).all()
    monkeypatch.delattr(training.TrainingTask, "fit")
    monkeypatch.delattr("lofistream.pipeline.studies.baselines.run_job")
    assert lofistream.baselines(folder, **options).identical(table)


def test_convolutional_baselines_and_those_that_do_not_apply(tmp_path):
    x = np.random.default_rng(0).standard_normal((200, 4, 4, 1), np.float32)
    store = write_store(tmp_path / "d.zarr", x, (x[:, 1:] * x[:, :-1]).sum(axis=(1, 2, 3)) > 0)
    data, options = {"train": store, "test_fraction": 0.25}, {"steps": 3, "rate": 0.1}
    layers = [{"lift": "conv", "width": 6}, {"rank": 2, "filter_pool": 2}, {"width": 8}]
    pipeline = lofistream.Pipeline(data=data, layers=layers)
    methods = ["random features", "layer-wise GD", "sgd"]
    table = lofistream.baselines(pipeline, methods, sgd=options, layerwise=options)
    assert np.isfinite(table.error).all()
    table = lofistream.baselines(pipeline, "SGD", set={"layers": [{"lift": "hermite"}]})
    assert np.isnan(table.mse).all()
    assert "no weights to train" in table.note.item()


def test_the_rate_that_is_found_suits_the_labels_unit():
    x, y = TRAIN[0][:200], TRAIN[1][:200]
    model = LoFiRegressor(layers=LAYERS[:1]).fit(x, 1e4 * y).model_
    options = {"start": "random", "steps": 40, "batch": None, "test": (x, 1e4 * y)}
    found = lofistream.train(model, (x, 1e4 * y), **options).result
    slower = lofistream.train(model, (x, 1e4 * y), **options, rate=found["training"]["rate"] / 8)
    assert found["test"]["mse"] < min(0.4, slower.result["test"]["mse"])


def test_an_estimators_baselines_take_its_arrays():
    estimator = LoFiRegressor(layers=LAYERS[:1]).fit(*TRAIN)
    table = lofistream.baselines(estimator, "LoFi", data=TRAIN, test=TEST)
    assert table.mse.item() == pytest.approx(1 - estimator.score(*TEST))
    with pytest.raises(InputError, match="as data="):
        lofistream.baselines(estimator)


def test_training_with_the_users_activation_resumes(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("def bend(t):\n    return t / (1 + t * t) ** 0.5\n")
    monkeypatch.chdir(tmp_path)
    model = LoFiRegressor(layers=[LAYERS[0] | {"activation": "own:bend"}]).fit(*TRAIN).model_
    options = {"steps": 6, "batch": 50, "rate": 1e-3, "snapshots": [3], "checkpoints": "saved"}
    monkeypatch.setattr("lofistream.engine.checkpoints.SAVE_SECONDS", 0)
    monkeypatch.setattr("lofistream.engine.checkpoints.MOST_SHARE", 1e9)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):  # noqa: PT012
        patch.delattr(training.TrainingTask, "_refuse_blown_up")
        lofistream.train(model, TRAIN, **options)
    with monkeypatch.context() as patch:
        patch.delattr("lofistream.sums.stepping._Loop")
        resumed = lofistream.train(model, TRAIN, **options)
    assert not list((tmp_path / "saved").iterdir())
    straight = lofistream.train(model, TRAIN, **options)
    assert (resumed.snapshots[3].scores(TEST[0]) == straight.snapshots[3].scores(TEST[0])).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: lofistream.train(run, step=3), "Did you mean 'steps'"),
        (lambda run: lofistream.train(run, start="cold"), "start = 'cold' is not available"),
        (lambda run: lofistream.train(run, loss="logistic"), "needs classes"),
        (lambda run: lofistream.train(run, steps=3, rate=30), "diverged"),
        (lambda run: lofistream.train(run, steps=3, snapshots=[4]), "no step 4"),
        (lambda run: lofistream.baselines(run, "forest"), "no method 'forest'"),
        (lambda run: lofistream.baselines(run, 3), "no method 3"),
        (lambda run: alignment(run, "layerwise GD"), "Did you mean 'layer-wise GD'"),
        (lambda run: lofistream.load(run).with_weights({"7.bias": 0}), "has no '7.bias'"),
        (lambda run: lofistream.baselines(run, rows=801), "there are 800 training rows"),
        (lambda run: lofistream.baselines(run, sgd={"rat": 1}), "sgd: .*'rate'"),
        (lambda run: alignment(run, TRAIN[0], steps=3), "for training a twin"),
    ],
)
def test_bad_requests_name_their_fix(folder, call, message):
    with pytest.raises(InputError, match=message):
        call(folder)


def test_a_model_from_before_splits_by_class_is_compared_on_its_own_split(tmp_path):
    x, y = TRAIN
    data = {"test_fraction": 0.3, "stratify": False}
    model = fit(tmp_path, (x, y > 2), layers=LAYERS[:1], data=data)
    del model.result["settings"]["data"]["stratify"]
    table = lofistream.baselines(model, "LoFi")
    assert table.mse.item() == pytest.approx(model.result["test"]["mse"], rel=1e-9)
