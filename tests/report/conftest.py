import pytest

from lofistream.pipeline.figures.canvas import Plot


@pytest.fixture
def drawn(monkeypatch):
    """The plots of the pages written, by title. They are not rendered, which is the slow part."""
    plots = {}
    monkeypatch.setattr(Plot, "svg", lambda plot: plots.update({plot.title: plot}) or b"")
    monkeypatch.setattr(Plot, "findobj", lambda *_: [])  # which would make every tick
    return plots
