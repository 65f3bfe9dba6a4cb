"""Operations and bytes are counted as the passes really took them."""

import numpy as np
import pytest
from samples import quadratic_rows

from lofistream import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.features.affine import Project
from lofistream.sums.spread import Spread


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_rows_that_a_cache_holds_are_mapped_once(share, monkeypatch):
    rows, mapped, project = 2**18, [], Project.__call__
    monkeypatch.setattr(Project, "__call__", lambda *a: mapped.append(len(a[1])) or project(*a))
    x, y = quadratic_rows(rows, 32)
    features = Features(open_data((x, y)), (Project(np.eye(32, 4)),))
    work = Pass((Spread(),))
    with Execution().runner() as runner:
        plan = plan_passes(features, [(work, 100)], runner.resources).with_caches(share)
        with Stream(features, plan, runner) as stream:
            for _ in range(3):
                stream.run(work)
        effort = runner.progress.effort
    assert sum(mapped) == pytest.approx(rows * (3 - 2 * share), rel=0.15)
    summing = 3 * rows * work.cost(features.fields).operations
    assert effort.operations - summing == pytest.approx(2 * 32 * 4 * sum(mapped), rel=0.15)
    assert effort.work == 2 * effort.operations
    assert effort.bytes_read == pytest.approx(33 * 8 * sum(mapped), rel=0.15)
