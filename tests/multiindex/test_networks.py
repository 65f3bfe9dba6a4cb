"""The network estimators, against their plain twins and the theory."""

import numpy as np
import pytest
import samples
import twin_networks as twin

import lofistream
from lofistream import multiindex as mi
from lofistream.data.selection import Subset
from lofistream.engine.inputs import open_data
from lofistream.errors import InputError, LofiWarning, Stopped
from lofistream.features.single_steps import SingleSteps
from lofistream.naming import split_seed

X, Y = samples.quadratic_rows(900, 12)
IN_ORDER = {"shuffle": False, "readout": "none"}
no_verdict = pytest.mark.filterwarnings("ignore:Not tested")


def weights(model):
    return model.recovery.maps[0].matrix


def drawn(width, **options):
    return weights(mi.random_features((X, Y), width, readout="none", **options))


def test_random_features_are_plain_ridge(device):
    model = mi.random_features((X, Y), 40, penalty=0.3)
    assert weights(model).var() == pytest.approx(1 / 12, rel=0.2)
    expected = twin.ridge(X, Y, weights(model), "relu", 0.3)
    np.testing.assert_allclose(model.predict(X[:50]), expected(X[:50]), atol=1e-8)


def test_the_giant_step_and_its_readout_use_different_rows(device):
    model = mi.giant_step((X, Y), 30, 2.0, rows=400, penalty=0.1, second_layer="signs")
    used = Subset(open_data((X, Y)), 400, split_seed(0, "rows", "steps")).holds(0, len(X))
    a, centred = np.resize([1.0, -1.0], 30), Y[used] - Y[used].mean()
    stepped = twin.descend(X[used], centred, drawn(30), a, 2.0, "relu", 400)
    np.testing.assert_allclose(weights(model), stepped, atol=1e-10)
    expected = twin.ridge(X[~used], Y[~used], stepped, "relu", 0.1)
    np.testing.assert_allclose(model.predict(X[:50]), expected(X[:50]), atol=1e-7)
    assert (model.facts["passes"], model.facts["recovered"]) == (1, True)


@pytest.mark.parametrize(("train", "rate"), [(mi.giant_step, 8), (mi.sgd, 0.05)])
def test_rows_sorted_by_label_train_as_well(train, rate):
    rows = mi.synthetic("perceptron", 20, 1500)
    x, y = rows.arrays()
    order = np.argsort(y)
    model = train((x[order], y[order]), 20, rate, activation="tanh", truth=rows.basis, penalty=1)
    assert model.facts["recovered"]
    assert model.facts["overlap"] > 0.9
    assert np.mean(model.predict(x) != y) < 0.1


def test_directions_are_tested_without_a_readout_or_else_said_to_be_untested():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((1000, 12)), rng.standard_normal(1000)
    with pytest.warns(LofiWarning, match="Not recovered"):
        assert mi.giant_step((x, y), 4, 1.0, readout="none").facts["rows"] == 800
    with pytest.warns(LofiWarning, match="Not tested"):
        mi.giant_step((x, y), 4, 1.0, rows=1000, readout="none")


def test_a_direction_is_confirmed_among_correlated_columns():
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.1
    x = rng.standard_normal((2000, 60)) + 2.0 * y[:, None]  # random directions follow y too
    assert mi.giant_step((x, y), 10, 1.0, readout="none").facts["recovered"]


@no_verdict
@pytest.mark.parametrize(
    ("batch", "repeats", "sphere", "loss", "activation", "rate"),
    [
        (1, 1, True, "correlation", "tanh", 0.003),
        (1, 2, True, "squared", "tanh", 0.003),
        (1, 2, False, "correlation", "relu", 0.003),
        (1, 3, False, "squared", "relu", 0.003),
        (1, 1, True, "correlation", "relu", 0.2),  # too strong to be settled a block at a time
        (7, 2, True, "correlation", "tanh", 0.05),
        (150, 2, False, "squared", "tanh", 0.3),
    ],
)
def test_sgd_takes_the_steps_of_a_plain_loop(batch, repeats, sphere, loss, activation, rate):
    how = {"batch": batch, "repeats": repeats, "sphere": sphere}
    x, y = X[:301], Y[:301]
    ours = {"loss": loss, "activation": activation, "center": False, "records": 3, **IN_ORDER}
    model = mi.sgd((x, y), 5, rate, **ours, **how)
    start, squared = drawn(5, sphere=sphere), loss == "squared"
    expected = twin.descend(x, y, start, np.ones(5), rate, activation, squared=squared, **how)
    np.testing.assert_allclose(weights(model), expected, atol=1e-7)
    assert model.history["step"][-1] == 301 // batch * repeats


@no_verdict
def test_one_row_steps_are_settled_in_blocks_whatever_the_chunks(tmp_path, monkeypatch, device):
    settled, take = [], SingleSteps.take
    monkeypatch.setattr(SingleSteps, "take", lambda *a: settled.append(take(*a)) or settled[-1])
    store = samples.write_store(tmp_path / "rows.zarr", X, Y, chunks=(37, 12))
    how = {"sphere": True, "repeats": 2, "readout": "none", "records": 1}
    stored, held = (weights(mi.sgd(data, 4, 0.002, **how)) for data in (store, (X, Y)))
    np.testing.assert_allclose(stored, held, atol=1e-10)
    assert sum(len(outputs) for outputs in settled if outputs is not None) == 2 * 2 * len(X)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(
    "how", [{"batch": 1, "rate": 0.003}, {"batch": 220, "route": "passes", "rate": 1}]
)
def test_workers_give_the_same_network(client, how):
    here, there = (
        mi.sgd((X, Y), 8, penalty=0.1, repeats=2, records=2, client=c, **how)
        for c in (None, client)
    )
    np.testing.assert_allclose(there.predict(X[:20]), here.predict(X[:20]), atol=1e-7)


def test_random_features_have_the_predicted_error():
    link, d = mi.Link("linear", noise=0.5), 150
    measured = []
    for seed in range(4):
        model = mi.random_features(
            mi.synthetic(link, d, 4 * d, seed=seed), 2 * d, penalty=0.02, seed=seed
        )
        x, y = mi.synthetic(link, d, 3000, seed=seed, test=True).arrays()
        measured.append(np.mean((model.predict(x) - y) ** 2))
    assert np.mean(measured) == pytest.approx(0.8038, rel=0.08)
    assert 1.25 * model.result["theory"]["test"]["mse"] == pytest.approx(0.8038, rel=0.03)


def test_the_giant_step_has_the_predicted_spike():
    how = {"activation": "tanh", "readout": "none"}
    runs = [
        mi.giant_step(mi.synthetic("sine", 400, 1600, seed=s), 150, 3, seed=s, **how)
        for s in range(3)
    ]
    for key, expected in (("spike", 0.773), ("alignment", 0.456)):
        assert np.mean([run.facts[key] for run in runs]) == pytest.approx(expected, abs=0.03)
        assert runs[0].result["theory"]["estimator"][key] == pytest.approx(expected, abs=0.005)


def test_a_giant_step_on_d_squared_rows_finds_both_directions_of_a_product():
    rows = mi.synthetic("monomial", 16, 40 * 16**2)
    model = mi.giant_step(rows, 100, 20.0, rows=30 * 16**2, readout="none")
    assert model.facts["overlap"] > 0.95
    assert model.facts["recovered_rank"] == 2
    assert model.facts["alignment"] == pytest.approx(
        model.result["theory"]["estimator"]["alignment"], abs=0.06
    )


def test_a_spike_of_noise_is_not_called_recovered():
    with pytest.warns(LofiWarning, match="Not recovered"):
        model = mi.giant_step(
            mi.synthetic("hermite-3", 200, 3000), 50, 3.0, rows=400, readout="none"
        )
    assert model.facts["singular_values"][0] > 1 > 10 * model.facts["overlap"]
    assert not model.facts["recovered"]


def test_only_the_directions_that_matter_are_counted():
    model = mi.giant_step(
        mi.synthetic("linear", 100, 6000), 50, 1.0, rows=3000, rank=3, readout="none"
    )
    assert (model.basis.shape[1], model.facts["recovered_rank"]) == (3, 1)


def test_online_sgd_follows_its_theory():
    rows = mi.synthetic("sine", 200, 2400)
    model = mi.sgd(rows, 64, 0.003, activation="tanh", sphere=True, readout="none", records=4)
    predicted = model.result["theory"]["estimator"]["history"]["alignment"]
    assert predicted[0] < 0.01 < 0.8 < predicted[-1]
    np.testing.assert_allclose(model.history["alignment"], predicted, atol=0.06)


@no_verdict
def test_training_starts_from_a_given_layer():
    start = np.eye(12)[:, :2] * 3
    model = mi.giant_step((X, Y), 2, 0.5, start=start, sphere=True, center=False, readout="none")
    expected = twin.descend(X, Y, start / 3, np.ones(2), 0.5, "relu", len(X), sphere=True)
    np.testing.assert_allclose(weights(model), expected, atol=1e-10)


def network_pipeline(**estimator):
    train = {"generator": "multi-index", "link": "sine", "dimension": 20, "rows": 2000}
    estimator = {"kind": "sgd", "width": 30, "rate": 0.02, "activation": "tanh", **estimator}
    data = {"train": train, "test_rows": 500}
    return lofistream.Pipeline(data=data, estimator=estimator, readout={"penalty": 0.01})


def test_a_pipeline_is_planned_run_and_loaded(tmp_path):
    pipeline = network_pipeline(kind="giant-step", rate=3.0)
    assert {"estimator", "readout"} <= set(lofistream.plan(pipeline).steps)
    result = lofistream.run(pipeline, tmp_path).result
    x, y = mi.synthetic("sine", 20, 500, test=True).arrays()
    error = np.mean((lofistream.load(tmp_path).predict(x) - y) ** 2) / y.var()
    assert error == pytest.approx(result["test"]["mse"], rel=1e-4)
    assert error < 0.149  # that of the best linear predictor
    assert result["estimator"]["overlap"] == pytest.approx(
        result["estimator"]["history"]["overlap"][-1]
    )


def test_a_buffer_that_does_not_fit_is_named():
    rows = mi.synthetic("sine", 200, 10**6)
    with pytest.raises(InputError, match="set shuffle_rows"):
        mi.sgd(rows, 4, 0.1, batch=64, shuffle=True, memory="250MB")


def test_a_stopped_run_resumes_from_its_last_steps(tmp_path, monkeypatch):
    pipeline = network_pipeline(sphere=True, records=2)
    whole = lofistream.run(pipeline, tmp_path / "whole")
    monkeypatch.setattr("lofistream.engine.checkpoints.SAVE_SECONDS", 0)
    monkeypatch.setattr("lofistream.engine.checkpoints.MOST_SHARE", 1e9)
    rows, take = [], SingleSteps.take

    def counting(self, x, targets):
        if sum(rows) == 500:
            rows.append(1)
            raise Stopped("enough")
        rows.append(len(x))
        return take(self, x, targets)

    monkeypatch.setattr(SingleSteps, "take", counting)
    with pytest.raises(Stopped):
        lofistream.run(pipeline, tmp_path / "cut")
    resumed = lofistream.run(pipeline, tmp_path / "cut")
    assert sum(rows) == 1001
    np.testing.assert_array_equal(weights(resumed), weights(whole))
    assert resumed.result["estimator"] == whole.result["estimator"]


SWEEP = """
variables.alpha = 2
data.train = { generator = "multi-index", link = "sine", dimension = 20, rows = "= alpha * d" }
data.test_rows = 200
estimator = { kind = "random-features", width = "= 2 * d" }
readout.penalty = 1e-4
sweep.grid.variables.alpha = [2, 10]
"""


def test_a_variable_moves_a_sweep_past_the_peak(tmp_path):
    (path := tmp_path / "descent.toml").write_text(SWEEP)
    results = lofistream.sweep(path, out=tmp_path / "out")
    assert results["train.rows"].values.tolist() == [40, 200]
    for peak, after in (results["test.mse"], results["theory.test.mse"]):
        assert peak > 3 * after
    for change, message in [
        ({"variables.alpah": 3}, "Did you mean 'alpha'"),
        ({"variables.alpha": "two"}, "needs a number"),
    ]:
        with pytest.raises(InputError, match=message):
            lofistream.plan(path, set=change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 901, "readout": "none"}, "need 901 rows, but there are 900"),
        ({"rows": 900}, "leaves the readout no fresh ones"),
        ({"rows": 10, "batch": 20}, "batch is 20, but rows is 10"),
        ({"start": np.ones((12, 3))}, "start needs 4 column"),
        ({"data": (X, 1.0 * (np.arange(900) > 500)), "shuffle": False}, "shuffle = true"),
        ({"rank": 5}, "has only 4 direction"),
        ({"activation": "step"}, "no gradient"),
        ({"activation": "hermite3", "rate": 7.0}, "diverged at rate = 7"),
        ({"penalty": 1, "readout": "ridge"}, "not both"),
        ({"repeat": 2}, "Did you mean 'repeats'"),
        ({"data": (X, np.stack([Y, -Y], 1))}, "one output"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        mi.sgd(**{"data": (X, Y), "width": 4, "rate": 0.01, **options})
