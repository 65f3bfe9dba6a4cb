"""The report and the plots of sweeps, and of multi-index runs."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import write_store

import lofistream
from lofistream import plots
from lofistream.multiindex.theory import evolution
from lofistream.multiindex.theory.channel import Denoising
from lofistream.pipeline.drafts import read_pipeline
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.folders.folder import existing_folder
from lofistream.pipeline.reporting.settings import report_table
from lofistream.pipeline.sweeps.grid import read_grid

FIGURES = Path(__file__).parents[2] / "pipelines/figures"
PLANTED = """
data.train = { generator = "planted", dimension = 6, rows = 600, strengths = [0.6, -0.5] }
data.test_rows = 200
"""
RANKS = """
layers = [{ rank = 1, linear = false, width = 12, bias = 1.0 }, { rank = 1, width = 8 }]
sweep.grid = { layers.0.rank = [2, 1], layers.1.rank = [1, 4] }
"""
SIZES = """
layers = [{ rank = 2, width = 12, bias = 1.0 }]
sweep.grid.data.rows = [600, 100]
"""
AMP = """
data.train = { generator = "multi-index", dimension = 24, link = "phase-retrieval", noise = 0.3 }
estimator = { kind = "amp", max_passes = 4 }
readout.kind = "none"
sweep.grid.data.train.rows_ratio = [2, 4]
"""


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    """plot.png is drawn, but not rendered."""
    monkeypatch.setattr(Plot, "savefig", lambda *_, **__: None)


def swept(text, folder):
    (folder / "p.toml").write_text(text)
    return lofistream.sweep(folder / "p.toml", folder / "out")


def written(folder, **options):
    return html.unescape(lofistream.report(folder, **options).read_text())


def test_the_heat_map_shows_each_point_even_of_an_old_or_unfinished_sweep(tmp_path, drawn):
    results, out = swept(PLANTED + RANKS, tmp_path), tmp_path / "out"
    errors = results["test.mse"].sortby("layers.0.rank")
    assert "Not shown" not in written(out)
    plot = drawn["Test MSE / Var y over two settings"]
    np.testing.assert_array_equal(plot.axes[0].images[0].get_array(), errors.T)
    best = errors.isel(errors.argmin(...))
    where = ", ".join(f"{axis} = {best[axis].item()}" for axis in errors.dims)
    assert f"{best.item():.3g}, at {where}" in plot.reading
    leading = lofistream.load(out / results["folder"].sel(best.coords).item()).layers[1].eigenvalues
    assert f"{leading[0]:+.3g}" in drawn["Layer 1: spectrum"].reading

    record = (folder := existing_folder(out)).read("sweep.json")
    folder.write("sweep.json", {"points": record["points"]})
    shutil.rmtree(out / results["folder"].values[0, 0])
    assert plots.heat_map(out).axes[0].images[0].get_array().mask.tolist() == [[0, 1], [0, 0]]
    shutil.rmtree(out / "results.zarr")
    assert "Only 3 of 4 points" in written(out)


@pytest.mark.usefixtures("_brief")
def test_a_sweep_over_n_draws_the_baselines_against_n(tmp_path, drawn):
    errors = swept(PLANTED + SIZES, tmp_path)["test.mse"].sortby("data.rows")
    ours, ridge = plots.baselines(tmp_path / "out", methods=["ridge"]).axes[0].lines
    np.testing.assert_array_equal(ours.get_xydata().T, [[100, 600], errors])
    assert min(ridge.get_ydata()) > 0.9  # the label has no linear part


@pytest.mark.filterwarnings("ignore::lofistream.LofiWarning")
@pytest.mark.usefixtures("_brief")
def test_overlap_is_drawn_beside_its_theory_by_alpha_and_by_iteration(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(evolution, "channel_for", lambda link, _: Denoising(link, 2**10))
    results = swept(AMP, tmp_path)
    assert "Not shown" not in written(tmp_path / "out")
    lines = drawn["Overlap"].axes[0].lines
    (theory,) = (line for line in lines if line.get_gid() == "theory")
    np.testing.assert_array_equal(theory.get_ydata(), results["theory.estimator.overlap"])
    np.testing.assert_array_equal(lines[0].get_ydata(), results["estimator.overlap"])
    (threshold,) = (line for line in lines if line.get_label() == "threshold")
    assert threshold.get_xdata()[0] == pytest.approx(
        results["theory.threshold"][0].item(), abs=1e-3
    )
    point = tmp_path / "out" / results["folder"].values[1]
    history = json.loads((point / "result.json").read_text())["estimator"]["history"]["overlap"]
    assert plots.trajectory(point).axes[0].lines[0].get_ydata().tolist() == history
    assert {"Overlap so far", "Overlap by iteration"} <= set(drawn)


def test_the_pipelines_of_the_figures_are_valid_and_ask_for_a_report(tmp_path):
    store = write_store(tmp_path / "d.zarr", np.ones((2, 32, 32, 3), "u1"), np.arange(2))
    files = sorted(FIGURES.glob("*.toml"))
    assert files
    for draft in map(read_pipeline, files):
        assert report_table(draft.values, {}, draft.origin) is not None
        points = [("", {})]
        if "sweep" in draft.values:
            points = read_grid(draft.values["sweep"], {}, draft.origin).points()
        assert draft.settings({"data.train": store}, next(iter(points))[1]).layers
