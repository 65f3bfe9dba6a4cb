"""Estimators in pipeline files: running, planning, resuming, loading and sweeping."""

import numpy as np
import pytest
from samples import without_times

import lofistream
from lofistream import InputError, Pipeline
from lofistream.engine.stopping import WARNED
from lofistream.engine.stream import Stream
from lofistream.errors import Stopped
from lofistream.multiindex import synthetic
from lofistream.multiindex.message_passing.row_state import StatePasses
from lofistream.pipeline.folders.status import status

RECIPE = {"generator": "multi-index", "link": "perceptron", "dimension": 100, "rows": 300}
TABLES = """
[data]
train = { generator = "multi-index", link = "perceptron", dimension = 100, rows_ratio = 2 }
[readout]
kind = "none"
[sweep]
zip.alpha.data.train.rows_ratio = [3, 4]
[sweep.cases.method]
amp = { estimator.kind = "amp" }
sir = { estimator = { kind = "sir", whiten = false } }
"""


def pipeline(kind, train=RECIPE, tables={}, **estimator):  # noqa: B006
    data = {"train": train} | ({"test_rows": 2000} if isinstance(train, dict) else {})
    return Pipeline.parse({"data": data, "estimator": {"kind": kind, **estimator}, **tables}, "")


@pytest.mark.usefixtures("_few_points")
def test_a_run_of_amp_is_scored_beside_its_theory_and_loads_again(tmp_path):
    fitted = lofistream.run(pipeline("amp", RECIPE | {"dimension": 300, "rows": 900}), tmp_path)
    result, model = fitted.result, lofistream.load(tmp_path)
    theory = result["theory"]
    assert result["estimator"]["overlap"] == pytest.approx(theory["estimator"]["overlap"], abs=0.06)
    assert result["test"]["mse_raw"] == pytest.approx(theory["test"]["mse_raw"], rel=0.25)
    # The readout saw each row's score without that row's own pull, so it does not flatter.
    assert result["train"]["mse"] == pytest.approx(result["test"]["mse"], rel=0.25)
    x, y = synthetic("perceptron", 300, 2000, test=True).arrays()
    assert (model.predict(x) != y).mean() == pytest.approx(result["test"]["error"])
    np.testing.assert_array_equal(
        model.history["overlap"], result["estimator"]["history"]["overlap"]
    )
    assert "amp, recovered 1 direction" in repr(model)
    assert status(tmp_path)["stages"] == "2 of 2 done: intake, estimator"


def test_layers_follow_an_estimator_which_is_kept_when_they_change(tmp_path, caplog):
    caplog.set_level("INFO", "lofistream")
    train = RECIPE | {"link": "monomial", "dimension": 10, "rows": 3000}
    after = {"layers": [{"width": 60, "bias": 1}], "readout": {"penalty": 1e-4}}
    stacked = pipeline("save", train, after, rank=2)
    assert list(lofistream.plan(stacked).steps)[:2] == ["estimator", "layer 0"]
    assert lofistream.run(stacked, tmp_path).result["test"]["mse"] < 0.1
    model = lofistream.run(stacked, tmp_path, set={"layers.0.width": 20})
    assert "estimator: kept from the last run" in caplog.text
    assert model.transform(np.ones((3, 10)), layer=0).shape == (3, 20)


@pytest.mark.usefixtures("_few_points")
def test_a_generated_store_brings_its_link_and_its_truth(tmp_path):
    lofistream.generate(RECIPE, store := str(tmp_path / "rows.zarr"))
    tables = {"readout": {"kind": "none"}}
    stored = lofistream.run(pipeline("amp", store, tables), tmp_path / "out")
    for data in (synthetic("perceptron", 100, 300), store):
        called = lofistream.multiindex.amp(data)
        assert called.facts["overlap"] == pytest.approx(stored.facts["overlap"], abs=1e-5)
        assert called.result["theory"] == stored.result["theory"]
    assert "theory" not in lofistream.multiindex.amp(store, "perceptron", noise=0.01).result


@pytest.mark.usefixtures("_no_limits")
def test_stopped_amp_goes_on_from_its_stores_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.multiindex.message_passing.row_state.MOST_HELD_BYTES", 0)
    asked, written, write = pipeline("amp", tolerance=0.05), [], Stream.write
    unbroken = lofistream.run(asked, tmp_path / "unbroken").result

    def counted(stream, work, path, kind):
        written.append(path)
        assert len(list(path.parent.glob("*.zarr"))) <= 2
        if len(written) in (4, 6):
            raise Stopped("killed")
        if len(written) == 2:  # saved once, so that later passes must leave its store alone
            stream._runner.checkpoints.save()
        return write(stream, work, path, kind)

    monkeypatch.setattr(Stream, "write", counted)
    for _ in range(2):
        with pytest.raises(Stopped):
            lofistream.run(asked, tmp_path / "out")
    (written[0] / "zarr.json").unlink()  # with its store lost, the checkpoint is of no use
    resumed = lofistream.run(asked, tmp_path / "out").result
    assert [int(path.stem) for path in written[:7]] == [1, 2, 3, 4, 2, 3, 1]
    assert without_times(resumed) == without_times(unbroken)
    assert not (tmp_path / "out/features").exists()


@pytest.mark.usefixtures("_no_limits", "device")
def test_stopped_amp_goes_on_from_the_row_state_in_its_checkpoint(tmp_path, monkeypatch):
    asked, done, run = pipeline("amp", tolerance=0.05), [], StatePasses.run
    unbroken = lofistream.run(asked, tmp_path / "unbroken").result

    def stopping(passes, work, number):
        done.append(number)
        if len(done) == 3:
            passes._checkpoints.save()
            raise Stopped("killed")
        return run(passes, work, number)

    monkeypatch.setattr(StatePasses, "run", stopping)
    with pytest.raises(Stopped):
        lofistream.run(asked, tmp_path / "out")
    assert without_times(lofistream.run(asked, tmp_path / "out").result) == without_times(unbroken)
    assert done[:4] == [0, 1, 2, 2]


def test_learning_resumes_between_its_rounds(tmp_path, monkeypatch):
    train = RECIPE | {"link": "monomial", "dimension": 6, "rows": 600}
    asked, passes, run = pipeline("learned", train, rank=2, rounds=3), [], Stream._run
    monkeypatch.setattr(Stream, "_run", lambda *a: passes.append(1) or run(*a))
    unbroken, needed = lofistream.run(asked, tmp_path / "unbroken").result, len(passes)

    def warning(*arguments):
        passes.append(1)
        if len(passes) == needed + needed * 2 // 3:
            WARNED.set()
        return run(*arguments)

    monkeypatch.setattr(Stream, "_run", warning)
    try:
        with pytest.raises(Stopped):
            lofistream.run(asked, tmp_path / "out")
    finally:
        WARNED.clear()
    assert without_times(lofistream.run(asked, tmp_path / "out").result) == without_times(unbroken)
    assert len(passes) < 2.4 * needed


@pytest.mark.usefixtures("_few_points")
def test_a_sweep_puts_the_theory_beside_each_point(tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.pipeline.sweeps.plots.plot_results", lambda *_: None)
    (file := tmp_path / "sweep.toml").write_text(TABLES)
    results = lofistream.sweep(file, tmp_path / "out")
    amp, sir = (results.sel({"method": name}) for name in ("amp", "sir"))
    np.testing.assert_allclose(amp["theory.estimator.overlap"][1], 0.9, atol=0.005)
    np.testing.assert_allclose(amp["estimator.overlap"], amp["theory.estimator.overlap"], atol=0.07)
    assert (sir["estimator.overlap"] < amp["estimator.overlap"]).all()
    assert results["estimator.history.overlap"].dims == ("method", "alpha", "iteration")
    assert "theory.estimator.overlap" in (tmp_path / "out/results.csv").read_text()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"kind": "ampp"}, "Did you mean 'amp'"),
        ({"rank": 2}, "needs a table with a kind"),
        ({"kind": "sir", "damping": 1}, "no setting 'damping'"),
        ({"kind": "amp", "rank": 2}, "needs a link"),
        ({"kind": "amp", "side_information": 1}, "estimator.side_information"),
    ],
)
def test_a_bad_table_is_named(table, message):
    with pytest.raises(InputError, match=message):
        Pipeline.parse({"data": {"train": RECIPE}, "estimator": table}, "")
