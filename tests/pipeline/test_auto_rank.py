"""rank = "auto", and the significance of a finished model."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from samples import fit, quadratic_rows, without_times, write_store

import lofistream
from lofistream import InputError, LoFiRegressor, LoFiTransformer
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.engine.stopping import WARNED
from lofistream.errors import Stopped
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.rank.noise import NoiseTask
from lofistream.lofi.rank.rehearsal import chosen_rank
from lofistream.lofi.rank.trials import PENALTIES, Trials
from lofistream.lofi.settings import LayerSettings, SolverSettings

pytestmark = pytest.mark.filterwarnings("ignore:The best ridge penalty")
AUTO, NO_READOUT = {"rank": "auto", "width": 40}, {"kind": "none"}
TRAIN, TEST = quadratic_rows(1200, 16), quadratic_rows(500, 16, seed=1)


def test_trials_match_ridge_on_each_leading_set_of_columns():
    settings = LayerSettings(rank="auto", width=30)
    task = LayerTask(0, settings, SolverSettings(), "raw", "relu", lift_seed=7, solver_seed=0)
    with Execution().runner() as runner:
        rows = (Features(open_data(pair)) for pair in (TRAIN, TEST))
        losses = Trials(task, (2, 5)).losses(*rows, runner).mean(axis=1)
    for count, found in zip((2, 5), losses, strict=True):
        lift = np.random.default_rng(7).standard_normal((count, 30), np.float32)
        z, held = (np.maximum(x[:, :count] @ lift, 0) for x in (TRAIN[0], TEST[0]))
        z, held = z - z.mean(axis=0), held - z.mean(axis=0)
        gram, errors = z.T @ z, []
        for penalty in PENALTIES * gram.trace() / 30:
            coefficients = np.linalg.solve(gram + penalty * np.eye(30), z.T @ TRAIN[1])
            errors.append((held @ coefficients + TRAIN[1].mean() - TEST[1]) ** 2)
        assert found == pytest.approx(np.mean(errors, axis=1).min(), rel=1e-6)


def test_the_highest_rank_that_is_nearly_best_is_chosen():
    def chosen(means, scatter=0.0, examples=10_000):
        losses = np.array(means)[:, None] + scatter * np.random.default_rng(0).normal(size=(4, 100))
        losses += (means - losses.mean(axis=1))[:, None]
        return chosen_rank([8, 16, 32, 64], losses, examples)

    assert chosen([2, 1, 1.01, 1.04]) == 32
    # Where the label is mostly noise, a percent of the loss is much of what there is to gain.
    assert chosen([1.03, 1, 1.01, 1.02]) == 16
    assert chosen([2, 1, 1.01, 1.04], scatter=1) == 64
    assert chosen([2, 1.1, 1.05, 1], scatter=1, examples=500) == 32
    assert chosen([2, 1.8, 1.5, 1], scatter=1, examples=500) == 64


def test_a_trial_has_the_linear_direction_even_where_the_top_rank_is_the_width():
    x, _ = quadratic_rows(600, 4)
    fitted = LoFiTransformer(layers=[AUTO]).fit(x, x[:, 0] + x[:, 1] ** 2)
    assert fitted.model_.result["layers"][0]["rank_losses"]["losses"][0] < 0.5


@pytest.mark.usefixtures("device")
def test_it_finds_a_planted_rank_and_fits_that_rank_on_all_rows(tmp_path):
    model = fit(tmp_path, TRAIN, None, [AUTO])
    (layer,) = model.result["layers"]
    assert layer["significant"] == 2 <= layer["rank"] <= 4
    assert layer["rank_losses"]["ranks"] == [1, 2, 4, 8, 16]
    assert model.result["settings"]["layers"][0]["rank"] == "auto"
    given = LoFiRegressor(layers=[AUTO | {"rank": layer["rank"]}]).fit(*TRAIN)
    np.testing.assert_allclose(model.predict(TEST[0]), given.predict(TEST[0]), atol=1e-6)
    assert "2 significant" in repr(lofistream.load(tmp_path / "out"))


def test_it_goes_past_the_significant_count_where_prediction_gains():
    # Each feature's square says too little for its eigenvalue to stand out.
    rng = np.random.default_rng(0)
    x = rng.standard_normal((600, 8))
    y = (x**2).sum(axis=1) / 4 + np.sin(2 * x).sum(axis=1) / 8
    layers = [{"rank": "auto", "width": 150}]
    fitted = LoFiRegressor(layers=layers).fit(x, y).model_.result["layers"][0]
    assert fitted["significant"] < 4 < fitted["rank"]


def test_it_keeps_no_direction_that_the_data_lacks():
    x, y = quadratic_rows(200, 3)
    fitted = LoFiTransformer(layers=[{"rank": "auto"}]).fit(np.tile(x, 3), y)
    assert fitted.model_.result["layers"][0]["rank_losses"]["ranks"][-1] == 3


def test_with_too_few_rows_to_hold_out_it_takes_half_as_many_directions():
    first, second = LoFiTransformer(layers=[AUTO] * 2).fit(*quadratic_rows(30, 4)).model_.layers
    assert (len(first.eigenvalues), len(second.eigenvalues)) == (4, 15)
    assert second.filter.significant is None


def test_a_huge_row_that_the_sample_misses_is_no_direction(monkeypatch):
    monkeypatch.setattr(NoiseTask, "within", lambda task, *_: replace(task, rows=100))
    x, y = quadratic_rows(2000, 6)
    x[7, 5], y[7] = 20, 3
    fitted = LoFiTransformer(layers=[{"rank": 4}], standardize=False).fit(x, y)
    found = lofistream.diagnostics.significance(fitted, (x, y), quick=True)
    assert found.strengths[2] > 1.2 * found.edges[3]
    assert (found.rows, found.significant) == (100, 2)
    assert found.noise_edge > found.strengths[2]

    # A square that is large in every row is no outlier, however little it varies.
    x, y = 5 + x[8:, :1] / 100, x[8:, 0]
    fitted = LoFiTransformer(layers=[{"rank": 1}], standardize=False).fit(x, y)
    assert lofistream.diagnostics.significance(fitted, (x, y), quick=True).significant == 1


def test_workers_choose_as_threads_do(client):
    fitted = LoFiTransformer(layers=[AUTO | {"solve_rank": 2}], client=client).fit(*TRAIN)
    result = fitted.model_.result["layers"][0]
    assert (result["rank"], result["rank_losses"]["ranks"]) == (2, [1, 2])


def test_convolutions_mirror_images_and_many_classes(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((150, 4, 6, 5), np.float32), np.arange(150) % 3
    x[..., 0] *= 1 + y[:, None, None]
    first = {"rank": "auto", "linear": False, "lift": "conv", "width": 8, "solve_rank": 2}
    layers = [first, {"rank": "auto", "solve_rank": 1, "width": 8}]
    result = fit(tmp_path, (x, y), None, layers, {"flip": True}, readout=NO_READOUT).result
    assert result["layers"][0]["significant"] == 1
    assert result["layers"][1]["significant"] >= 1


def test_a_stopped_run_resumes_with_the_same_bits(tmp_path, monkeypatch):
    layers = [AUTO | {"solve_rank": 2}, {"rank": "auto", "solve_rank": 1, "width": 4}]
    run = partial(fit, tmp_path, TRAIN, None, layers, {"standardize": False}, readout=NO_READOUT)
    unbroken = run()
    (tmp_path / "out").rename(tmp_path / "unbroken")
    losses, calls = Trials.losses, []

    def counted(trials, *arguments):
        calls.append(trials.task.index)
        found = losses(trials, *arguments)
        if calls == [0, 1]:
            WARNED.set()
        return found

    monkeypatch.setattr(Trials, "losses", counted)
    try:
        with pytest.raises(Stopped):
            run()
    finally:
        WARNED.clear()
    resumed = run()
    assert calls.count(0) == 1
    assert without_times(resumed.result) == without_times(unbroken.result)
    assert len(list((tmp_path / "out/model").iterdir())) == len(resumed.result["stages"])


def test_the_plan_allows_for_the_top_rank(tmp_path):
    data = {"train": write_store(tmp_path / "train.zarr", *quadratic_rows(400, 300))}

    def plan(rank):
        return lofistream.plan(lofistream.Pipeline(data=data, layers=[AUTO | {"rank": rank}]))

    auto, top = plan("auto"), plan(64)
    assert auto.steps["layer 0"][1].estimate.disk == top.steps["layer 0"][1].estimate.disk
    assert auto.total.memory >= top.total.memory
    assert {"layer 0 rehearsal", "layer 0 ranks", "layer 0 noise"} <= auto.steps.keys()


def test_bad_ranks_name_the_fix():
    with pytest.raises(InputError, match='a valid integer or "auto"'):
        LayerSettings.parse({"rank": "best"}, "layer")
    with pytest.raises(InputError, match="null_draws=19 to count"):
        lofistream.directions(TRAIN, "auto")


def test_a_finished_model_is_tested_as_its_fit_would_have_been(tmp_path):
    layers = [{"rank": 3, "width": 30}, {"rank": 2}]
    test = lofistream.diagnostics.significance
    model = fit(tmp_path, TRAIN, TEST, layers, readout=NO_READOUT)
    asked = [layer | {"null_draws": 19} for layer in layers]
    during = LoFiTransformer(layers=asked, standardize=True).fit(*TRAIN).model_.result["layers"]
    for index, facts in enumerate(during):
        after = test(model, TRAIN, layer=index)
        np.testing.assert_allclose(after.edges, facts["edges"], rtol=1e-6)
        assert after.significant == facts["significant"] == 2
    assert "refit" in after.note
    assert "never saw" in test(tmp_path / "out", layer=1, quick=True).note
    shuffled = TEST[0], np.random.default_rng(0).permutation(TEST[1])
    assert test(model, TRAIN, layer=1, unseen=shuffled).significant == 0
    with pytest.raises(InputError, match="not fitted on these rows"):
        test(model, TEST)
