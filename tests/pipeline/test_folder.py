"""Saved models, resuming, and what a run may and may not overwrite."""

import json
import logging
import signal
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from samples import fit, python, quadratic_rows, write_store

import lofistream
from lofistream import InputError, LofiWarning
from lofistream.engine.checkpoints import Checkpoints
from lofistream.pipeline.folders.folder import CHECKPOINTS
from lofistream.sums.quotients import Quotients

TRAIN, TEST = quadratic_rows(900, dtype=np.float32), quadratic_rows(100, seed=1, dtype=np.float32)
LAYERS = [{"rank": 3, "width": 40, "whiten": "full"}, {"rank": 3, "width": 30, "bias": 1}]


@pytest.fixture
def kept(caplog):
    """The stages that the runs since the last call reused."""
    caplog.set_level(logging.INFO, "lofistream")

    def stages():
        found = [line.split(":")[0] for line in caplog.messages if "kept from" in line]
        caplog.clear()
        return found

    return stages


def test_a_model_loaded_in_a_new_process_predicts_the_same(tmp_path):
    model = fit(tmp_path, TRAIN, TEST, LAYERS)
    (tmp_path / "out").rename(tmp_path / "moved")
    code = "import lofistream as l; print(l.load('moved').predict('test.zarr').tolist())"
    assert json.loads(python("-c", code, cwd=tmp_path).stdout) == model.predict(TEST[0]).tolist()
    assert lofistream.load(tmp_path / "moved").result == model.result
    with pytest.raises(InputError, match=r"has 11 features.*has 12"):
        model.predict(TEST[0][:, 1:])


def test_a_run_folder_of_format_1_still_opens():
    folder = Path(__file__).with_name("format-1")
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(
        lofistream.load(folder).predict(expected["x"]), expected["y"], atol=1e-5
    )


def test_a_damaged_model_is_never_used(tmp_path):
    fit(tmp_path, TRAIN, layers=LAYERS)
    record = next((tmp_path / "out/model").glob("layer1*"))
    chunk = record / "lift-matrix/c/0/0"
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(InputError, match="damaged"):
        lofistream.load(tmp_path / "out")
    metadata = record / "zarr.json"
    metadata.write_text(metadata.read_text().replace('"gain": 1.0', '"gain": 2.0'))
    with pytest.raises(InputError, match=r"zarr is damaged"):
        lofistream.load(tmp_path / "out")


def test_a_rerun_keeps_only_the_stages_that_match_and_says_what_differs(tmp_path, kept, caplog):
    fit(tmp_path, TRAIN, TEST, LAYERS)
    assert kept() == []
    fit(tmp_path, TRAIN, TEST, LAYERS)
    assert kept() == ["standardize", "layer 0", "layer 1", "readout"]
    fit(tmp_path, TRAIN, TEST, LAYERS, readout={"penalty": 1})
    assert kept() == ["standardize", "layer 0", "layer 1"]
    changed = [LAYERS[0], {**LAYERS[1], "rank": 2}]
    resumed = fit(tmp_path, TRAIN, TEST, changed)
    assert "layers.1.rank (3 -> 2)" in caplog.text
    assert kept() == ["standardize", "layer 0"]
    fresh = fit(tmp_path / "fresh", TRAIN, TEST, changed)
    np.testing.assert_allclose(resumed.predict(TEST[0]), fresh.predict(TEST[0]), atol=1e-4)
    fit(tmp_path, TRAIN, TEST, changed, seed=1)
    assert kept() == ["standardize"]
    zarr.open_array(tmp_path / "train.zarr/x", mode="r+")[7, 7] = 0
    fit(tmp_path, TRAIN, TEST, changed, seed=1)
    assert "the training data" in caplog.text
    assert kept() == []
    assert len(list((tmp_path / "out/model").iterdir())) == 4


KILL = """
import os, signal, sys, pathlib, lofistream.pipeline.run
rename = pathlib.Path.rename
def rename_or_die(*arguments):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(*arguments)
pathlib.Path.rename = rename_or_die
data = {"train": "train.zarr", "test": "test.zarr"}
for left in map(int, sys.argv[1:]):
    if not os.fork():
        lofistream.run(lofistream.Pipeline(data=data, layers=LAYERS), out=f"killed-{left}")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_run_killed_at_a_commit_resumes_to_the_same_bits(tmp_path):
    unbroken = fit(tmp_path, TRAIN, TEST, LAYERS).predict(TEST[0])
    commits = (0, 2, 3, 5)
    killed = python("-c", KILL.replace("LAYERS", repr(LAYERS)), *commits, cwd=tmp_path)
    assert killed.stdout.split() == [str(-signal.SIGKILL)] * len(commits), killed.stderr
    data = {role: tmp_path / f"{role}.zarr" for role in ("train", "test")}
    for out in (tmp_path / f"killed-{count}" for count in commits):
        with pytest.raises(InputError, match="has not finished"):
            lofistream.load(out)
        resumed = lofistream.run(lofistream.Pipeline(data=data, layers=LAYERS), out)
        np.testing.assert_array_equal(resumed.predict(TEST[0]), unbroken)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_folder_that_holds_something_else_is_never_touched(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("notes.txt", "result.json", "run.json"):
        (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(InputError, match="already holds something else"):
        fit(tmp_path, TRAIN)
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["{}"] * 3


def test_the_users_files_in_a_run_folder_survive_a_rerun(tmp_path):
    fit(tmp_path, TRAIN, keep_features=True)
    notes = [tmp_path / "out" / place / "notes.txt" for place in (".", "model", "features")]
    for file in notes:
        file.write_text("mine")
    fit(tmp_path, TRAIN, seed=1)
    assert all(file.exists() for file in notes)


def test_bad_input_leaves_the_finished_run_usable(tmp_path):
    before = fit(tmp_path, TRAIN).predict(TEST[0])
    with pytest.raises(InputError, match=r"layers\.0\.rank is 13, above the 12 features"):
        fit(tmp_path, TRAIN, layers=[{"rank": 13}])
    np.testing.assert_array_equal(lofistream.load(tmp_path / "out").predict(TEST[0]), before)


def test_features_are_kept_on_request_as_stores_that_xarray_opens(tmp_path):
    layers = [LAYERS[0], {**LAYERS[1], "store": "lifted"}]
    fit(tmp_path, TRAIN, layers=layers, where={"scratch": tmp_path / "scratch"})
    assert not (tmp_path / "out/features").exists()
    assert not any((tmp_path / "scratch").iterdir())
    model = fit(tmp_path, TRAIN, layers=layers, keep_features=True)
    for layer, stage in ((0, "projected"), (1, "projected"), (1, "lifted")):
        (path,) = (tmp_path / "out/features").glob(f"layer{layer}-*-{stage}.zarr")
        stored = xarray.open_zarr(path, consolidated=False)
        np.testing.assert_allclose(stored.x, model.transform(TRAIN[0], layer, stage), atol=1e-5)
        np.testing.assert_array_equal(stored.y, TRAIN[1])


def test_an_unconverged_layer_is_reported_each_time(tmp_path):
    layers = [{"width": 300}, {"rank": 20}]
    for _ in range(2):
        with pytest.warns(LofiWarning, match=r"Layer 1 did not converge.*solver\.max_passes"):
            result = fit(
                tmp_path, TRAIN, layers=layers, solver={"route": "matrix-free", "max_passes": 2}
            ).result
        layer = result["layers"][1]
        assert (layer["converged"], layer["passes"], len(layer["residuals"])) == (False, 2, 20)
        assert layer["resolved"] < 20


OWN_CODE = """
import numpy as np
SLOPE = 0.1
def leaky(t):
    return np.where(t > 0, t, SLOPE * t)
def clipped(y):
    return np.clip(y, -1, 1)
def flat(t):
    return t.ravel()
"""
OWN_PIPELINE = """
data.train = "train.zarr"
[[layers]]
rank = 2
weights = "own_code:clipped"
width = 30
activation = "own_code:leaky"
"""


@pytest.mark.usefixtures("_many_lanes")
def test_own_code_reaches_the_workers_and_loads_only_when_allowed(tmp_path, client, kept):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    (tmp_path / "p.toml").write_text(OWN_PIPELINE)
    write_store(tmp_path / "train.zarr", *TRAIN)
    model = lofistream.run(tmp_path / "p.toml", tmp_path / "out", client=client)
    t = model.transform(TEST[0], 0, "filtered") @ model.layers[0].lift.matrix
    np.testing.assert_allclose(
        model.transform(TEST[0]), np.maximum(t, 0.1 * t) / 30**0.5, atol=1e-6
    )
    with pytest.raises(InputError, match="allow_code=True"):
        lofistream.load(tmp_path / "out")
    loaded = lofistream.load(tmp_path / "out", allow_code=True)
    np.testing.assert_array_equal(loaded.predict(TEST[0]), model.predict(TEST[0]))

    (tmp_path / "own_code.py").write_text(OWN_CODE.replace("0.1", "0.25"))
    with pytest.raises(InputError, match="has changed since"):
        lofistream.load(tmp_path / "out", allow_code=True)
    kept()
    edited = lofistream.run(tmp_path / "p.toml", tmp_path / "out")
    assert kept() == ["standardize"]
    np.testing.assert_allclose(
        edited.transform(TEST[0]), np.maximum(t, 0.25 * t) / 30**0.5, atol=1e-4
    )
    for name, message in (("flat", "argument's shape"), ("leeky", "Did you mean 'leaky'")):
        with pytest.raises(InputError, match=message):
            lofistream.run(
                tmp_path / "p.toml",
                tmp_path / "out",
                set={"layers.0.activation": f"own_code:{name}"},
            )


def test_an_interrupted_test_of_significance_resumes(tmp_path, monkeypatch):
    fit(tmp_path, TRAIN, layers=LAYERS[:1])
    unbroken, keep = lofistream.diagnostics.significance(tmp_path / "out"), Checkpoints.keep

    def save_and_stop(checkpoints, *value, **how):
        keep(checkpoints, *value, **how)
        checkpoints.save()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "keep", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            lofistream.diagnostics.significance(tmp_path / "out")
    monkeypatch.setattr(Quotients, "finish", None)  # the first pass must not be made again
    assert lofistream.diagnostics.significance(tmp_path / "out").identical(unbroken)
    assert not (tmp_path / "out" / CHECKPOINTS).exists()


def test_many_generated_labels_are_stored_once_and_change_no_result(tmp_path, monkeypatch):
    recipe = {"generator": "planted", "dimension": 30, "rows": 2000, "strengths": [0.5, -0.4]}
    pipeline = lofistream.Pipeline(data={"train": recipe}, layers=[{"rank": 2}], keep_features=True)
    drawn = lofistream.run(pipeline, tmp_path / "drawn")
    monkeypatch.setattr("lofistream.pipeline.job._MANY_VALUES", 30 * 2000)
    stored = lofistream.run(pipeline, tmp_path / "stored")
    assert [path.parts[-3] for path in tmp_path.glob("*/features/*-labels.zarr")] == ["stored"]
    np.testing.assert_allclose(stored.layers[0].eigenvalues, drawn.layers[0].eigenvalues, 1e-5)
