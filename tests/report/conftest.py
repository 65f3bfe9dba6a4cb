import pytest

from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.reporting import run, run_page
from lofistream.pipeline.reporting.page import Section


@pytest.fixture
def drawn(monkeypatch):
    """The plots of the pages written, by title. They are not rendered, which is the slow part."""
    plots = {}
    monkeypatch.setattr(Plot, "svg", lambda plot: plots.update({plot.title: plot}) or b"")
    monkeypatch.setattr(Plot, "findobj", lambda *_: [])  # which would make every tick
    return plots


@pytest.fixture
def _no_usage(monkeypatch):
    """Leaves out the plots of time and memory, which are the same for every run."""
    monkeypatch.setattr(run_page, "usage_section", lambda *_, **__: Section("Time"))


@pytest.fixture
def _brief(monkeypatch, _no_usage):
    """Nor are results kept."""
    monkeypatch.setattr(run, "save_snapshot", lambda *_: None)
