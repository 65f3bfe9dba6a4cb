"""Logistic and softmax readouts, and ridge without its Gram matrix."""

import numpy as np
import pytest
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import fit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import lofistream
from lofistream import Execution, InputError
from lofistream.arrays.tile import Tile
from lofistream.data.labels import Encoded, Labels
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.errors import BudgetError
from lofistream.features.draws import HoldOut
from lofistream.linalg.operator import BelowRounding
from lofistream.lofi.readouts.few_rows import FewRows
from lofistream.lofi.readouts.pilot import Pilot
from lofistream.lofi.readouts.solving import Solving
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.settings import ReadoutSettings

ROUTES = ["dense", "matrix-free"]


def problem(rows, width, classes, sharpness=2.0, seed=0):
    """Features whose scales fall a hundredfold along hidden axes, and classes drawn from them."""
    rng = np.random.default_rng(seed)
    hidden = rng.standard_normal((rows, width))
    axes = np.linalg.qr(rng.standard_normal((width, width)))[0]
    scores = hidden[:, :8] @ rng.standard_normal((min(width, 8), classes)) * sharpness / 8**0.5
    y = (scores + np.arange(classes) / 3 + rng.gumbel(size=scores.shape)).argmax(1)
    return 1 + (hidden * np.logspace(0, -2, width)) @ axes, y


def readout_of(z, y, labels=None, **keys):
    labels = labels or Labels((), tuple(range(y.max() + 1)))
    task = ReadoutTask(ReadoutSettings(**{"kind": "logistic", **keys}), labels, 0)
    with Execution().runner() as runner:
        return task.fit(Features(Encoded(open_data((z, y)), labels)), runner)


def on_few_rows(z, y, **keys):
    labels = Labels((), tuple(range(y.max() + 1)))
    method = FewRows(ReadoutSettings(kind="logistic", **keys), labels, 0, 1)
    features = Features(Encoded(open_data((z, y)), labels))
    with Execution().runner() as runner:
        return method.fit(features, method.plan(features, runner.resources), runner)


def parameters(readout):
    origin, coefficients, intercept = (a.astype(float) for a in vars(readout.scores).values())
    return coefficients, intercept - origin @ coefficients


def excess(readout, z, y):
    """Of its objective over the least, as a share."""
    best = LogisticRegression(C=1 / readout.penalty, solver="newton-cholesky", tol=1e-10).fit(z, y)
    least = twin.softmax_objective(z, y, best.coef_.T, best.intercept_, readout.penalty)
    return twin.softmax_objective(z, y, *parameters(readout), readout.penalty) / least - 1


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("classes", [2, 4])
def test_a_fixed_penalty_matches_scikit_learn(route, classes):
    z, y = problem(500, 12, classes)
    readout = readout_of(z, y, penalty=0.05, route=route, tolerance=1e-12)
    best = LogisticRegression(C=20, solver="newton-cholesky", tol=1e-12).fit(z, y)
    np.testing.assert_allclose(parameters(readout)[0], best.coef_.T, atol=1e-4)
    assert (readout.route, readout.converged) == (route, True)


@settings(max_examples=8)
@given(st.integers(2, 5), st.integers(60, 400), st.integers(1, 40), st.sampled_from([0, 2, 30]))
def test_the_fit_at_the_chosen_penalty_is_of_all_rows(classes, rows, width, sharpness):
    z, y = problem(rows, width, classes, sharpness, seed=rows)
    y[:classes] = range(classes)
    readout = readout_of(z.astype("f4"), y)
    assert readout.converged
    assert excess(readout, z, y) < 2e-3


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(("classes", "most"), [(2, 12), (5, 25)])
def test_the_gram_matrix_keeps_passes_few_however_badly_features_are_scaled(classes, most):
    z, y = problem(1500, 30, classes)
    readout = readout_of(z.astype("f4"), y, penalty=1e-4)
    assert readout.passes <= most
    assert excess(readout, z, y) < 5e-4


def test_a_sample_of_the_rows_preconditions_as_well_even_with_rare_features(monkeypatch):
    z, y = problem(6000, 10, 2)
    z = np.hstack([z, 100 * (np.arange(6000)[:, None] % 600 == np.arange(20))]).astype("f4")
    whole = readout_of(z, y, penalty=1e-4)
    monkeypatch.setattr("lofistream.lofi.readouts.preconditioning._LEAST_SAMPLE", 600)
    sampled = readout_of(z, y, penalty=1e-4)
    assert (sampled.scores.coefficients != whole.scores.coefficients).any()
    assert sampled.passes <= whole.passes + 3
    assert excess(sampled, z.astype(float), y) < 5e-4
    assert readout_of(0 * z, y).converged


@pytest.mark.parametrize(("sharpness", "side"), [(0, 1), (8, -1)])
def test_the_walk_goes_either_way_to_the_least_held_out_loss(sharpness, side):
    z, y = problem(1500, 30, 3, sharpness)
    held, penalties = HoldOut(0, 0.2)(Tile(0, {"y": y}))["held"], np.logspace(-3, 4, 8)
    solver = {"solver": "newton-cholesky"}
    fits = [LogisticRegression(C=1 / a, **solver).fit(z[~held], y[~held]) for a in penalties]
    best = penalties[np.argmin([log_loss(y[held], f.predict_proba(z[held])) for f in fits])]
    assert readout_of(z, y, penalty=penalties.tolist()).penalty == best
    assert np.sign(best - 10) == side  # where it starts
    assert readout_of(z, y).penalty / best > 0.1


@pytest.mark.parametrize("route", ROUTES)
def test_a_large_offset_costs_float32_nothing(route):
    z, y = problem(600, 10, 3)
    z = (z * 100 + 1e6).astype("f4")
    readout = readout_of(z, y, penalty=10.0, route=route, tolerance=1e-7)
    shifted = z.astype(float) - 1e6
    expected = LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-10).fit(shifted, y)
    np.testing.assert_allclose(parameters(readout)[0], expected.coef_.T, atol=2e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_constant_features_an_absent_class_and_few_rows_give_the_class_shares(route):
    y = np.array([0, 0, 0, 2] * 3)
    readout = readout_of(np.ones((12, 3), "f4"), y, route=route)
    chances = np.exp(readout.scores.intercept)
    np.testing.assert_allclose(chances / chances.sum(), [0.75, 0, 0.25], atol=1e-3)


def test_separable_classes_end_with_finite_scores():
    z = np.r_[-2:-1:100j, 1:2:100j].astype("f4")[:, None]
    readout = readout_of(z, (z[:, 0] > 0) * 1)
    assert readout.converged
    assert "lowest" in readout.doubt()
    assert 5 < readout.scores.coefficients[0, 0] < 100


def test_running_out_of_passes_is_reported():
    readout = readout_of(*problem(500, 30, 4), max_passes=8)
    assert readout.passes <= 8
    assert "did not converge" in readout.doubt()


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("rank", [8, 512])
def test_ridge_without_the_gram_matrix_matches_the_twin(rank, monkeypatch):
    monkeypatch.setattr("lofistream.lofi.readouts.task._SKETCH_RANKS", (rank,))
    z, _ = problem(300, 30, 2)
    y = np.column_stack([np.sin(3 * z[:, 0]), 5 + z[:, 1] * z[:, 2]])
    keys = {"kind": "ridge", "route": "matrix-free", "penalty": 0.3, "tolerance": 1e-13}
    readout, expected = readout_of(z, y, Labels((2,)), **keys), twin.ridge(z, y, 0.3)[0](z)
    coefficients, intercept = parameters(readout)
    np.testing.assert_allclose(z @ coefficients + intercept, expected, atol=1e-5)
    assert readout.train_mse == pytest.approx(((y - expected) ** 2).mean() / y.var(0).mean(), 1e-4)
    assert (readout.passes <= 6) == (rank == 512)  # a whole sketch makes it Newton's method


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("penalty", ["gcv", 0.3, 0])
def test_ridge_on_fewer_rows_than_features_needs_no_gram_matrix(penalty):
    z, _ = problem(40, 30, 2)
    z = z @ np.random.default_rng(1).standard_normal((30, 1500))
    z[1], y = z[0], np.column_stack([np.sin(3 * z[:, 0]), 5 + z[:, 1] * z[:, 2]])
    task = ReadoutTask(ReadoutSettings(penalty=penalty), Labels((2,)), 0)
    with Execution().runner() as runner:
        features = Features(open_data((z, y)))
        assert task.plan(features, runner.resources).plan.estimate.operations < 1500**2
        readout = task.fit(features, runner)
    centred, targets = z - z.mean(0), y - y.mean(0)
    if penalty == "gcv":
        grid = np.logspace(-6, 6, 50) * z.var(0).sum()
        narrow = centred @ np.linalg.qr(centred.T)[0]
        penalty = grid[twin.gcv_curve(narrow, targets, grid).argmin()]
    duals = np.linalg.pinv(centred @ centred.T + penalty * np.eye(40), 1e-12) @ targets
    coefficients, intercept = parameters(readout)
    assert readout.penalty == pytest.approx(penalty)
    np.testing.assert_allclose(coefficients, centred.T @ duals, atol=1e-8)
    errors = z @ coefficients + intercept - y
    np.testing.assert_allclose(errors.mean(0), 0, atol=1e-8)
    assert readout.train_mse == pytest.approx((errors**2).mean() / y.var(0).mean())


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("classes", [2, 3])
def test_a_logistic_readout_on_few_wide_rows_matches_scikit_learn(classes):
    z, y = problem(60, 20, classes)
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((1100, 20)))[0]
    readout = on_few_rows(3 + z @ axes.T, y, penalty=0.05, tolerance=1e-12)
    best = LogisticRegression(C=20, solver="newton-cholesky", tol=1e-12).fit(z, y)
    coefficients, intercept = parameters(readout)
    np.testing.assert_allclose(coefficients, axes @ best.coef_.T, atol=1e-5)
    missed = 3 * coefficients.sum(0) + intercept - best.intercept_
    np.testing.assert_allclose(missed - missed.mean() * (classes > 2), 0, atol=1e-4)
    constant = on_few_rows(np.ones((12, 40), "f4"), np.arange(12) % classes)
    np.testing.assert_allclose(constant.scores.coefficients, 0)


@pytest.mark.usefixtures("_many_lanes")
def test_ridge_on_many_classes_matches_the_twin_on_one_hot_targets():
    z, y = problem(900, 10, 70)
    z, targets = (z + 100).astype("f4"), 1.0 * (y[:, None] == np.arange(70))
    readout = readout_of(z, y, Labels((), tuple(range(70))), kind="ridge", penalty=0.3)
    expected = twin.ridge(z.astype(float), targets, 0.3)[0](z)
    coefficients, intercept = parameters(readout)
    np.testing.assert_allclose(z @ coefficients + intercept, expected, atol=1e-4)
    unexplained = ((targets - expected) ** 2).mean() / targets.var(0).mean()
    assert readout.train_mse == pytest.approx(unexplained, 1e-5)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(
    ("inputs", "noise", "precision"), [(1, 0.1, "float32"), (2, 0.1, "float32"), (1, 0, "float64")]
)
def test_a_penalty_under_float32s_rounding_is_foreseen(inputs, noise, precision, monkeypatch):
    monkeypatch.setattr("lofistream.lofi.readouts.pilot._MOST_SHARE", 100)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((9000, inputs))
    z = 5 + np.maximum(x @ rng.standard_normal((inputs, 260)) + rng.standard_normal(260), 0)
    z, y = z.astype("f4"), np.sin(3 * x[:, 0]) + noise * rng.standard_normal(9000)
    found, exact = (readout_of(z.astype(t), y, Labels(()), kind="ridge") for t in ("f4", "f8"))
    assert exact.penalty < 4 * np.finfo("f4").eps * np.linalg.norm(9000 * np.cov(z.T))
    assert (found.precision, found.penalty) == (precision, pytest.approx(exact.penalty))
    ours, theirs = (z @ a + b for a, b in map(parameters, (found, exact)))
    assert ((ours - theirs) ** 2).mean() < 1e-5 * ((theirs[:, 0] - y) ** 2).mean()


def test_a_wrong_guess_of_float64_does_not_cost_a_route_that_fits(monkeypatch):
    def guess(*_):
        raise BelowRounding

    def plan(method, *arguments, planned=Solving.plan):
        if method.dtype == np.float64:
            raise BudgetError("The readout", "It needs more.", 1)
        return planned(method, *arguments)

    monkeypatch.setattr(Pilot, "split", guess)
    z, y = problem(5000, 10, 2)
    assert readout_of(z.astype("f4"), y, kind="ridge", penalty=1.0).precision == "float64"
    monkeypatch.setattr(Solving, "plan", plan)
    readout = readout_of(z.astype("f4"), y, kind="ridge", penalty=1.0)
    assert (readout.route, readout.precision) == ("dense", "float32")


def test_a_readout_too_wide_for_memory_is_planned_without_its_gram_matrix():
    recipe = {"generator": "planted", "dimension": 20, "rows": 10**6, "strengths": [1]}

    def route(width):
        pipeline = lofistream.Pipeline(data={"train": recipe}, layers=[{"width": width}])
        planned = lofistream.plan(pipeline, memory="2GB")
        assert planned.total.memory <= 2e9
        assert f">{planned.steps['readout'][0]}</td>" in planned._repr_html_()
        return planned.steps["readout"][0]

    assert (route(5000), route(200_000)) == ("dense", "matrix-free")


@pytest.mark.parametrize(("classes", "positive"), [(3, []), (2, []), (2, ["a"]), (3, ["a"])])
def test_a_saved_model_gives_the_probabilities_that_were_scored(classes, positive, tmp_path):
    x, y = problem(900, 8, classes)
    names, readout = np.array(list("abc"))[y], {"kind": "logistic"}
    pairs = (x[:600], names[:600]), (x[600:], names[600:])
    fit(tmp_path, *pairs, layers=[], data={"positive": positive}, readout=readout)
    model = lofistream.load(tmp_path / "out")
    chances, truth = model.predict_proba(x[600:]), names[600:]
    hits = (truth == "a" if positive and classes == 3 else truth)[:, None] == model.classes
    assert model.classes[chances.argmax(1)].tolist() == model.predict(x[600:]).tolist()
    scores = model.result["test"]
    assert scores["log_loss"] == pytest.approx(log_loss(hits.argmax(1), chances))
    assert scores["mse"] == pytest.approx(((chances - hits) ** 2).mean() / hits.var(0).mean())
    assert scores["mse"] < 0.8


def test_probabilities_need_a_logistic_readout_and_that_needs_classes(tmp_path):
    x, y = problem(100, 8, 2)
    with pytest.raises(InputError, match=r'readout\.kind = "logistic"'):
        fit(tmp_path, (x, y), layers=[], readout={"penalty": 1}).predict_proba(x)
    with pytest.raises(InputError, match="taken as numbers"):
        fit(tmp_path / "numbers", (x, x[:, 0]), readout={"kind": "logistic"})
