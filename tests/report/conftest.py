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
def _brief(monkeypatch):
    """Leaves out what is the same for every run: the plots of its usage, and keeping results."""
    monkeypatch.setattr(run_page, "usage_section", lambda *_, **__: Section("Time"))
    monkeypatch.setattr(run, "save_snapshot", lambda *_: None)
