import pytest

import lofistream
from lofistream.pipeline.sweeps.running import sweep_part

GRID = {"sweep.seeds": 2, "sweep.grid.layers.0.rank": [1, 2]}


@pytest.fixture(autouse=True)
def _no_figure(monkeypatch):
    """Drawing it would take longer than the sweeps do."""
    monkeypatch.setattr("lofistream.pipeline.sweeps.plots.plot_results", lambda *_: None)


@pytest.mark.parametrize(("count", "finished"), [(2, [2, 4]), (3, [1, 2, 4])])
def test_parts_cover_a_sweep_once_and_the_last_writes_its_results(count, finished, project):
    for number, points in zip(range(count, 0, -1), finished, strict=True):
        assert not (project / "out/results.csv").exists()
        found = sweep_part("p.toml", "out", f"{number}/{count}", set=GRID)
        assert len(list(project.glob("out/points/*/result.json"))) == points
        assert (found is None) == (number > 1)
    alone = lofistream.run("p.toml", "alone", set={"seed": 1}).result["test"]["mse"]
    assert float(found["test.mse"][1, 1]) == pytest.approx(alone, rel=1e-3)
    assert (project / "out/results.csv").exists()
    assert not list(project.glob("out/features/*"))


@pytest.mark.parametrize("part", ["0/2", "3/2", "2", "/2", ""])
def test_a_part_that_does_not_exist_is_refused(part, cli):
    refused = cli("sweep", "p.toml", "--out", "out", "--part", part)
    assert (refused.exit_code, "--part needs I/N" in refused.stderr) == (2, True)
