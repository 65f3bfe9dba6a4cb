import logging
from types import SimpleNamespace

import pytest

from lofistream.engine.lanes import Lanes
from lofistream.engine.stopping import WARNED


@pytest.fixture
def rounds(monkeypatch, caplog):
    """Makes passes of many rounds out of little data, and counts the rounds and their rows.

    `rounds.after` is called after each of them, in the place of a signal or a fault.
    """
    caplog.set_level(logging.INFO, "lofistream")
    monkeypatch.setattr("lofistream.engine.planner.ROUND_SECONDS", 2e-4)
    monkeypatch.setattr("lofistream.engine.rates.TASK_SECONDS", {"threads": 0, "cluster": 0})
    monkeypatch.setattr("lofistream.engine.planner._Job._gather_seconds", lambda *_: 0)
    seen, run = SimpleNamespace(count=0, rows=0, after=lambda: None), Lanes.round

    def counted(lanes, work, shared, ranges, on_rows):
        partials = run(lanes, work, shared, ranges, on_rows)
        if lanes._plan.rounds > 1:  # not the quick looks at the labels
            seen.count += 1
            seen.rows += sum(stop - start for start, stop in ranges)
            seen.after()
        return partials

    monkeypatch.setattr(Lanes, "round", counted)
    yield seen
    WARNED.clear()
