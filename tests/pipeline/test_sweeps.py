import csv
import json
import os
import time
from itertools import pairwise

import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from matplotlib.figure import Figure
from samples import quadratic_rows, write_store

import lofistream
from lofistream import InputError, LofiWarning
from lofistream.cli.main import main
from lofistream.data.places import place
from lofistream.engine.execution import Execution
from lofistream.lofi.layers import task as layer_task

STORED = """
data = { train = "train.zarr", test = "test.zarr" }
layers = [{ rank = 2, width = 30 }, { rank = 2, width = 20 }]
"""
RANKS = STORED + '[sweep.grid]\nlayers.0.rank = [1, 3]\n"layers.1.rank" = [1, 2, 4]\n'
GENERATED = """
[data]
train = { generator = "hierarchy", dimension = 4, rows = "= 100 * d" }
test_rows = 200
[[layers]]
lift = "hermite"
[[layers]]
rank = "= d1"
width = "= 2 * d"
[sweep]
seeds = 2
zip.d = { data.train.dimension = [4, 9], data.train.noise = [0.1, 0.2] }
[sweep.cases.kind.plain]
[sweep.cases.kind.whitened]
layers.1.whiten = "full"
"""


@pytest.fixture
def file(tmp_path):
    write_store(tmp_path / "train.zarr", *quadratic_rows(600))
    write_store(tmp_path / "test.zarr", *quadratic_rows(200, seed=1))

    def write(text):
        (tmp_path / "p.toml").write_text(text)
        return tmp_path / "p.toml"

    return write


@pytest.fixture
def _no_figure(monkeypatch):
    """Drawing it takes longer than these sweeps do, and other tests look at it."""
    monkeypatch.setattr("lofistream.pipeline.sweeps.plots.plot_results", lambda *_: None)


@pytest.fixture
def solves(monkeypatch):
    subjects, find = [], layer_task.find_filter
    monkeypatch.setattr(layer_task, "find_filter", lambda *a: subjects.append(a[-1]) or find(*a))
    return subjects


@pytest.mark.usefixtures("_no_figure")
def test_a_grid_of_two_ranks_solves_the_first_layer_once(file, solves, tmp_path):
    results = lofistream.sweep(file(RANKS), tmp_path / "out")
    assert sorted(solves) == ["layer 0", "layer 1", "layer 1"]
    assert dict(results["test.mse"].sizes) == {"layers.0.rank": 2, "layers.1.rank": 3}
    assert not (tmp_path / "out/features").exists()

    ranks = {"layers.0.rank": 1, "layers.1.rank": 2}
    alone, point = lofistream.run(file(RANKS), tmp_path / "alone", set=ranks), results.sel(ranks)
    assert point["test.mse"] == pytest.approx(alone.result["test"]["mse"], rel=1e-6)
    np.testing.assert_allclose(
        point["layers.1.eigenvalues"].dropna("direction"), alone.layers[1].eigenvalues
    )
    model, x = lofistream.load(tmp_path / "out" / point.folder.item()), quadratic_rows(5)[0]
    np.testing.assert_allclose(model.predict(x), alone.predict(x), rtol=1e-5)


@pytest.mark.usefixtures("_no_figure")
def test_a_rerun_computes_only_the_points_that_are_missing_or_changed(file, solves, tmp_path):
    ranks = STORED + "[sweep.grid]\nlayers.1.rank = [1, 2]\n"
    first = lofistream.sweep(file(ranks), out := tmp_path / "out")
    files = [out / folder / "result.json" for folder in first.folder.values.flat]
    files.pop().unlink()
    times, _ = [f.stat().st_mtime_ns for f in files], solves.clear()
    again = lofistream.sweep(file(ranks), out)
    assert (solves, [f.stat().st_mtime_ns for f in files]) == ([], times)
    xarray.testing.assert_equal(first.drop_vars("seconds"), again.drop_vars("seconds"))

    write_store(tmp_path / "test.zarr", *quadratic_rows(200, seed=2))
    rescored = lofistream.sweep(file(ranks), out)
    assert not solves
    assert (rescored["test.mse"] != first["test.mse"]).all()


@pytest.mark.usefixtures("_no_figure")
def test_zipped_axes_cases_seeds_and_formulas_agree_on_threads_and_workers(file, tmp_path, client):
    results = lofistream.sweep(file(GENERATED), tmp_path / "out")
    assert results["test.mse"].dims == ("kind", "d", "seed")
    assert results["data.train.noise"].values.tolist() == [0.1, 0.2]
    first = results.isel(kind=0, seed=0)
    derived = [
        first[key].values.tolist() for key in ("train.rows", "layers.1.rank", "layers.1.width")
    ]
    assert derived == [[400, 900], [2, 3], [8, 18]]
    assert len(np.unique(results["test.mse"])) == 8

    xarray.testing.assert_equal(
        xarray.open_zarr(tmp_path / "out/results.zarr", consolidated=False), results
    )
    with (tmp_path / "out/results.csv").open() as table:
        errors = [float(row["test.mse"]) for row in csv.DictReader(table)]
    np.testing.assert_allclose(errors, results["test.mse"].values.ravel(), rtol=1e-8)
    spread = lofistream.sweep(
        file(GENERATED), tmp_path / "spread", set={"sweep.seeds": [1]}, client=client
    )
    np.testing.assert_allclose(spread["test.mse"], results["test.mse"][..., 1:], rtol=1e-3)


def test_jobs_side_by_side_get_a_worker_each_and_outlive_a_lost_one(tmp_path):
    from distributed import Client, LocalCluster

    def job(runner):
        started = time.time()
        try:
            (tmp_path / "died").touch(exist_ok=False)
            os._exit(1)
        except FileExistsError:
            time.sleep(0.3)
        return os.getpid(), started, time.time()

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with (
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        Execution(client=client).runner() as runner,
    ):
        done = dict(runner.side_by_side([job] * 6))
    assert sorted(done) == list(range(6))
    spans = sorted(done.values())
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))


def test_the_plot_has_standard_errors_and_marks_unconverged_points(file, tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    solver = 'solver = { route = "matrix-free", tolerance = 1e-6, block = 2 }\n'
    text = STORED + solver + "[sweep]\nseeds = 3\ngrid.solver.max_passes = [2, 100]"
    with pytest.warns(LofiWarning, match="3 of 6 points did not converge"):
        errors = lofistream.sweep(file(text), tmp_path / "out")["test.mse"].values
    ax = figures[0].axes[0]
    bars = np.array(ax.containers[0][2][0].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars.mean(1), errors.mean(1))
    np.testing.assert_allclose(np.ptp(bars, axis=1) / 2, errors.std(1, ddof=1) / np.sqrt(3))
    assert [
        line.get_xdata().tolist() for line in ax.lines if line.get_label() == "not converged"
    ] == [[2]]


def test_a_sweep_keeps_its_points_and_results_at_a_url(file, solves, tmp_path):
    ranks, out = STORED + "sweep.grid.layers.1.rank = [1, 2]", f"memory://{tmp_path.name}/out"
    results = lofistream.sweep(file(ranks), out)
    assert sorted(solves) == ["layer 0", "layer 1"]
    assert (place(out) / "plot.png").read_bytes()[1:4] == b"PNG"
    assert len((place(out) / "results.csv").read_text().splitlines()) == 3
    assert lofistream.load(f"{out}/{results.folder[1].item()}").layers[1].vectors.shape == (30, 2)


def test_the_command_keeps_labels_as_text_and_a_failed_point_loses_no_other(file, tmp_path):
    (tmp_path / "own.py").write_text("def broken(t): raise ValueError('no')")
    grid = (
        '[sweep.grid]\nlayers.0.width = ["= 2 * d"]\nlayers.1.activation = ["relu", "own:broken"]'
    )
    words = ["sweep", str(file(STORED + grid)), "--out", str(tmp_path / "out")]
    finished = CliRunner().invoke(main, words)
    assert finished.exit_code == 2
    assert "1 of 2 points failed" in finished.stderr
    with (tmp_path / "out/results.csv").open() as table:
        good, failed = csv.DictReader(table)
    assert (good["layers.0.width"], failed["test.mse"]) == ("'= 2 * d", "")
    result = json.loads((tmp_path / "out" / good["folder"] / "result.json").read_text())
    assert result["layers"][0]["width"] == 24


@pytest.mark.usefixtures("_no_figure")
def test_kept_features_outlive_a_sweep_that_does_not_keep_its_own(file, tmp_path):
    one, out = file(STORED + "[sweep]\nseeds = 1"), tmp_path / "out"
    lofistream.sweep(one, out, set={"keep_features": True})
    lofistream.sweep(one, out)
    assert len(list((out / "features").iterdir())) == 2


@pytest.mark.usefixtures("_no_figure")
def test_a_case_replaces_a_recipe_and_results_keep_warnings_and_chosen_values(file, tmp_path):
    text = """
        data.train = { generator = "planted", dimension = 9, rows = 900, strengths = [1.0] }
        layers = [{ lift = "hermite" }, { rank = 1, linear = false, null_draws = 19 }]
        sweep.grid.readout.penalty = ["gcv", 2.0]
        [sweep.cases.data."noise 99.5"]
        data.train = { generator = "hierarchy", dimension = 9, rows = 300, noise = 99.5 }
    """
    results = lofistream.sweep(file(text), tmp_path / "out").sel(data="noise 99.5")
    assert results["readout.penalty.value"][1] == 2 != results["readout.penalty.value"][0]
    assert all("found nothing" in texts for texts in results["warnings"].values)


@pytest.mark.usefixtures("_no_figure")
def test_a_run_and_a_sweep_never_share_a_folder(file, tmp_path):
    one = file(STORED + "[sweep]\nseeds = 1")
    lofistream.run(one, tmp_path / "run")
    lofistream.sweep(one, tmp_path / "sweep")
    for call, folder in ((lofistream.sweep, "run"), (lofistream.run, "sweep")):
        with pytest.raises(InputError, match="something else"):
            call(one, tmp_path / folder)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "nothing to sweep"),
        ("[sweep]\ngird.seed = [1]", "Did you mean 'grid'"),
        ("[sweep.grid]\nlayers.0.rnak = [1]", "Did you mean 'rank'"),
        ("[sweep.grid]\nlayers.0.rank = 3", "list of values"),
        ("[sweep.grid]\nlayers.0.rank = [1, 1]", "twice"),
        ("[sweep.grid]\nlayers.0.rank = [1, 99]", "At layers.0.rank = 99.*above the 12"),
        ("[sweep.zip.a]\nseed = [1]\nlayers.0.rank = [1, 2]", "equally long"),
        ("[sweep]\nseeds = 2\ngrid.seed = [4]", "twice"),
        ("[sweep]\nseeds = 9000\ngrid.layers.0.rank = [1, 2]", "limit is 10,000"),
        ("[sweep.zip.a]", "is empty"),
        ("[sweep.cases.a]", "is empty"),
        ("[sweep.zip.converged]\nseed = [1]", "Rename"),
        ("[sweep.grid]\nlayers.0.rank = [1]\nlayers.0.name = ['a']\na.rank = [2]", "would undo"),
        ("[sweep]\ncases.a.b.layers.0.rank = 1\ngrid.layers = [[]]", "would undo"),
        ("[sweep]\nseeds = 2\nplot.x = 'sead'", "Did you mean 'seed'"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(table, message, file, tmp_path):
    with pytest.raises(InputError, match=message):
        lofistream.sweep(file(STORED + table), tmp_path / "out")
    assert not (tmp_path / "out").exists()
