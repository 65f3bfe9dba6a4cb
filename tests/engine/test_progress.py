"""What a job says of its progress, where there is no terminal."""

import logging
import sys
from types import ModuleType

import pytest

from lofistream.engine.progress import Progress, show_progress


def test_steps_that_differ_only_in_their_counts_share_a_line(caplog):
    caplog.set_level(logging.INFO, "lofistream")
    progress = Progress()
    for label in ("layer 0: pass 1", "layer 0: pass 2", "layer 1: pass 1", "layer 1: writing"):
        progress.step(label)
    assert caplog.messages == ["layer 0: pass 1", "layer 1: pass 1", "layer 1: writing"]


@pytest.mark.parametrize(
    ("quiet", "asked", "shown"),
    [(0, True, "\rreading\r       \r"), (60, True, ""), (0, False, "")],
)
def test_a_notebook_gets_one_line_during_a_long_job(quiet, asked, shown, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    monkeypatch.setattr("lofistream.engine.progress.QUIET_SECONDS", quiet)
    with show_progress(asked) as progress:
        progress.step("reading")
    assert capsys.readouterr().out == shown
