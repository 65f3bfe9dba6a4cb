"""What the report of a run says, and what it still says when something is missing."""

import html
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from samples import fit, quadratic_rows, write_store

import lofistream
from lofistream import InputError, plots
from lofistream.cli.main import main
from lofistream.diagnostics.emerging.refits import measure_emergence
from lofistream.engine.execution import Execution
from lofistream.engine.meter import Meter
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.pipeline.folders.folder import existing_folder
from lofistream.pipeline.reporting.writing import for_report

ROWS, TEST = quadratic_rows(1500, 8), quadratic_rows(500, 8, seed=1)
LAYERS = [{"rank": 5, "width": 20, "weights": "raw"}]


def written(folder, **options):
    return html.unescape(lofistream.report(folder, **options).read_text())


def measured(folder):
    return existing_folder(folder).read("run.json")["measured"]


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_a_report_reads_its_numbers_from_the_run_and_keeps_them(
    tmp_path, drawn, monkeypatch, device
):
    model = fit(tmp_path, ROWS, TEST, LAYERS)
    first = written(tmp_path / "out")
    assert "Not shown" not in first
    reading = drawn["Layer 0: leading eigenvalues"].reading
    assert reading.startswith("2 directions are significant, and the rank used is 5.")
    ax = drawn["Layer 0: spectrum"].axes[0]
    counts, bins, _ = ax.patches[0].get_data()
    x, y = (ROWS[0] - ROWS[0].mean(0)) / ROWS[0].std(0), ROWS[1] - ROWS[1].mean()
    exact = np.linalg.eigvalsh(x.T * y @ x / len(x))
    np.testing.assert_array_equal(counts, np.histogram(exact, bins)[0])
    (edge,) = {abs(line.get_xdata()[0]) for line in ax.lines if line.get_label() == "noise edge"}
    assert (abs(exact) > edge).sum() == 2
    assert f"{model.result['test']['mse']:.4g}" in first

    shutil.rmtree(tmp_path / "train.zarr")
    monkeypatch.setattr(Execution, "runner", None)
    assert plots.spectrum(tmp_path / "out").reading == drawn["Layer 0: spectrum"].reading


def test_rows_that_moved_or_changed_are_not_used(tmp_path, drawn):
    fit(tmp_path, ROWS, TEST, LAYERS)
    write_store(tmp_path / "test.zarr", *ROWS)
    with for_report(tmp_path / "out") as run:
        assert run.significance()[0].count == 2
        assert run.doubts == ["The test rows cannot be used. They have changed since the run."]
    assert not (tmp_path / "out/report").exists()
    write_store(tmp_path / "train.zarr", *TEST)
    with pytest.raises(InputError, match="has changed or been rewritten"):
        plots.spectrum(tmp_path / "out")
    shutil.rmtree(tmp_path / "train.zarr")
    assert "The training data cannot be opened" in written(tmp_path / "out")
    assert set(drawn) == {"Layer 0: leading eigenvalues", "Time", "Peak memory"}


@pytest.mark.usefixtures("_brief")
def test_an_unfinished_run_reports_its_stages_and_a_resumed_one_keeps_their_times(
    tmp_path, drawn, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(ReadoutTask, "fit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(tmp_path, ROWS, TEST, LAYERS)
    assert "2 of 3 done" in written(tmp_path / "out")
    assert "Layer 0: spectrum" in drawn
    before = measured(tmp_path / "out")
    fit(tmp_path, ROWS, TEST, LAYERS)
    assert not (tmp_path / "out/report.html").exists()
    after = measured(tmp_path / "out")
    assert list(after) == ["standardize", "layer 0", "readout", "test"]
    assert after["layer 0"] == before["layer 0"]
    assert after["readout"]["seconds"] > before["readout"]["seconds"]
    assert "unfinished" in before["readout"].keys() - after["readout"].keys()


def test_a_meter_gives_each_step_its_own_peak():
    meter, size = Meter(), 40 * 2**20
    with meter.watching_memory():
        meter.enter("small")
        meter.enter("large")
        held = np.ones(size, np.uint8)
        meter.enter(None)
    assert meter.steps["large"].memory - meter.steps["small"].memory > 0.8 * held.nbytes


def test_a_folder_of_an_earlier_version_and_one_at_a_url(tmp_path, drawn):
    old = Path(__file__).parents[1] / "pipeline/format-1"
    assert "Not shown" not in written(shutil.copytree(old, tmp_path / "old"))
    assert drawn["Time"].reading.startswith("No time was recorded")
    data = {"train": write_store(tmp_path / "train.zarr", *ROWS)}
    url = "memory://report-tests/run"
    lofistream.run(lofistream.Pipeline(data=data), url)
    page = lofistream.report(url)
    assert (str(page), "Not shown" in page.read_text()) == (f"{url}/report.html", False)


@pytest.mark.usefixtures("_brief")
def test_the_runs_own_code_is_imported_only_when_allowed(tmp_path, drawn):
    code = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\nweigh = lambda y: y\n"
    (tmp_path / "own.py").write_text(code)
    write_store(tmp_path / "train.zarr", *ROWS)
    text = 'data.train = "train.zarr"\nlayers = [{ rank = 2, weights = "own:weigh" }]\n'
    (file := tmp_path / "p.toml").write_text(text)
    refused = command("run", file, "--out", tmp_path / "out", "--set", "report.emergense=true")
    assert (refused.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert "Did you mean 'emergence'" in refused.output
    lofistream.run(file, tmp_path / "out")
    (tmp_path / "ran").unlink()
    assert "--allow-code" in command("report", tmp_path / "out").stderr
    assert not (tmp_path / "ran").exists()
    file.write_text(f"{text}[report]\nspectra = [100]")
    assert "Not shown" not in command("run", file, "--out", tmp_path / "out").output
    assert "Layer 0: spectrum on 100 rows" in drawn


@pytest.mark.filterwarnings("ignore::lofistream.LofiWarning")
@pytest.mark.parametrize(
    ("shape", "classes", "settings", "titles"),
    [
        (
            (6, 5, 3),
            3,
            {"layers": [{"lift": "conv", "width": 4}, {"rank": 2, "filter_pool": 2}]},
            {"Filters of 3 × 3 patches", "Activation maps", "Layer 1: spectrum"},
        ),
        (
            (4, 3, 1),
            2,
            {"layers": [{"rank": 4, "width": 12}] * 2, "correction": {"rounds": 1}},
            {"The first filter's directions", "Pixel importance", "Backward correction"},
        ),
        (
            (4,),
            2,
            {
                "layers": [
                    {"lift": "hermite"},
                    {"rank": 2, "lift": "kernel", "width": 9},
                    {"rank": 2},
                ]
            },
            {"Layer 1: spectrum", "Layer 2: spectrum", "Higher-order decay"},
        ),
    ],
    ids=["convolution", "corrected", "hermite and kernel"],
)
@pytest.mark.usefixtures("_no_usage")
def test_each_kind_of_model_gets_its_plots(shape, classes, settings, titles, tmp_path, drawn):
    rng = np.random.default_rng(0)
    y = np.arange(240) % classes
    x = (rng.standard_normal((*shape, len(y))) * (1 + y)).transpose(-1, *range(len(shape)))
    fit(tmp_path, (x, y), (1.1 * x[:99], y[:99]), **settings)
    assert "Not shown" not in written(tmp_path / "out")
    assert titles <= set(drawn)


@pytest.mark.usefixtures("_no_usage")
def test_baselines_refits_and_alignment_are_added_on_request(tmp_path, drawn, monkeypatch):
    fit(tmp_path, ROWS, TEST, LAYERS)
    quick = {"sgd": {"steps": 8, "rate": 0.05}, "methods": ["ridge", "SGD"]}
    ax = plots.baselines(tmp_path / "out", **quick).axes[0]
    bars = {
        tick.get_text(): bar.get_width()
        for tick, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
    }
    ones = np.ones((1500, 1))
    weights = np.linalg.lstsq(np.hstack([ROWS[0], ones]), ROWS[1])[0]
    misses = np.hstack([TEST[0], ones[:500]]) @ weights - TEST[1]
    assert bars["ridge"] == pytest.approx((misses**2).mean() / TEST[1].var(), rel=0.02)
    assert bars["this model"] == lofistream.load(tmp_path / "out").result["test"]["mse"]
    monkeypatch.setitem(measure_emergence.__kwdefaults__, "draws", 2)
    monkeypatch.setitem(measure_emergence.__kwdefaults__, "sizes", [8, 300])
    asked = {"baselines": True, "emergence": True, "alignment": True, "layerwise": {"steps": 4}}
    assert "Not shown" not in written(tmp_path / "out", **asked, **quick)
    wanted = {"Error against training time", "Layer 0: overlap against n", "Alignment with SGD"}
    assert wanted <= set(drawn)


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        lofistream.report(tmp_path)
    fit(tmp_path, ROWS, None, LAYERS)
    out = tmp_path / "out"
    for call, message in (
        (lambda: lofistream.report(out, out=out / "result.json"), "end it with .html"),
        (lambda: lofistream.report(out, baseline=True), "Did you mean 'baselines'"),
        (lambda: lofistream.report(out, cluster=tmp_path / "absent.json"), "absent.json"),
        (lambda: plots.spectrum(lofistream.load(out)), "need a run's folder, not a Model"),
        (lambda: plots.spectrum(out, layer=3), "Choose from 0"),
        (lambda: plots.filters(out), "height × width"),
        (lambda: plots.baselines(out), "data.test"),
        (lambda: plots.heat_map(out), "single run"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert not (out / "report.html").exists()
