"""A run that is stopped inside a pass, a solver or a write goes on from there."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import fit, quadratic_rows, without_times

import lofistream
from lofistream import InputError
from lofistream.data.sink import Layout
from lofistream.engine.inputs import open_data
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.stopping import WARNED
from lofistream.engine.tally import Tally
from lofistream.errors import Stopped

TRAIN = quadratic_rows(3000, 40, dtype=np.float32)
TEST = quadratic_rows(2000, 40, seed=1, dtype=np.float32)
EVERY_SOLVER = {
    "layers": [
        {"rank": 2, "null_draws": 1, "refine": 16, "width": 60, "store": "lifted"},
        {"rank": 2, "width": 30},
    ],
    "solver": {"route": "matrix-free"},
}


def warn_every(rounds, count):
    rounds.count = rounds.rows = 0
    rounds.after = lambda: rounds.count % count or WARNED.set()


def to_the_end(rounds, run, most=60):
    """The result, and how often it was stopped on the way."""
    for stops in range(most):
        try:
            result = run(stops)
        except Stopped:
            continue
        finally:
            WARNED.clear()
        rounds.after = lambda: None
        return result, stops
    raise AssertionError("it makes no headway")


@pytest.mark.filterwarnings("ignore::lofistream.errors.LofiWarning")
def test_stopped_again_and_again_it_repeats_little_and_gives_the_same_bits(
    tmp_path, rounds, device, caplog
):
    unbroken = fit(tmp_path, TRAIN, TEST, **EVERY_SOLVER)
    (tmp_path / "out").rename(tmp_path / "unbroken")
    needed = rounds.rows
    warn_every(rounds, rounds.count // 14 | 1)
    resumed, stops = to_the_end(rounds, lambda _: fit(tmp_path, TRAIN, TEST, **EVERY_SOLVER))
    assert stops >= 9
    assert "resuming a pass after" in caplog.text
    # Short passes outside a solver's loop are not worth saving, and may be repeated.
    assert rounds.rows <= needed + 2 * stops * len(TRAIN[0])
    assert without_times(resumed.result) == without_times(unbroken.result)
    np.testing.assert_array_equal(resumed.predict(TEST[0]), unbroken.predict(TEST[0]))
    assert {entry.name for entry in (tmp_path / "out").iterdir()} == {
        "model",
        "run.json",
        "result.json",
    }


def test_many_classes_and_a_softmax_resume_with_the_same_bits(tmp_path, monkeypatch):
    train = TRAIN[0], np.digitize(TRAIN[1], [-0.3, 1])
    job = {"layers": [{"rank": 2, "width": 20}], "readout": {"kind": "logistic"}}
    job["solver"] = {"route": "matrix-free", "tolerance": 0.1}
    unbroken = fit(tmp_path, train, **job)
    (tmp_path / "out").rename(tmp_path / "unbroken")
    last = unbroken.readout.passes
    stops, steps = ["after pass 4", "choosing the penalty, pass 9", f"all rows, pass {last}"], []

    def step(_, label, seconds=0):
        steps.append(label)
        if stops and label.endswith(stops[0]):
            del stops[0], steps[:]
            WARNED.set()

    monkeypatch.setattr("lofistream.engine.progress.Progress.step", step)
    resumed, count = to_the_end(SimpleNamespace(), lambda _: fit(tmp_path, train, **job))
    assert count == 3
    assert [s for s in steps if ", pass" in s] == [f"readout: fitting all rows, pass {last}"]
    assert without_times(resumed.result) == without_times(unbroken.result)
    np.testing.assert_array_equal(resumed.scores(TEST[0]), unbroken.scores(TEST[0]))


def test_each_resume_may_have_other_workers_and_another_budget(
    tmp_path, rounds, client, monkeypatch
):
    job = {"layers": [{"rank": 2, "width": 60, "store": "lifted"}], "precision": "float64"}
    job["solver"] = {"route": "matrix-free", "tolerance": 1e-6}
    unbroken = fit(tmp_path, TRAIN, TEST, **job)
    (tmp_path / "out").rename(tmp_path / "unbroken")
    needed, places = rounds.rows, [{}, {"client": client}, {"memory": "420MB"}]
    warn_every(rounds, rounds.count // 9)
    resumed, stops = to_the_end(
        rounds, lambda n: fit(tmp_path, TRAIN, TEST, where=places[n % 3], **job)
    )
    assert stops >= 4
    assert rounds.rows <= needed + stops * len(TRAIN[0])
    np.testing.assert_allclose(resumed.predict(TEST[0]), unbroken.predict(TEST[0]), atol=1e-5)


RECIPE = {"generator": "planted", "dimension": 200, "rows": 4000, "strengths": [1.0]}


def rows_of(store):
    return open_data(store).reader()(0, RECIPE["rows"])["x"]


def test_a_write_of_its_own_resumes_unless_its_rows_would_differ(tmp_path, rounds):
    lofistream.generate(RECIPE, tmp_path / "whole.zarr")
    for seed, rows in ((0, 4000), (1, 4000 + 1)):
        warn_every(rounds, 2)
        with pytest.raises(Stopped):
            lofistream.generate(RECIPE, tmp_path / f"{seed}.zarr", seed=seed)
        with pytest.raises(InputError, match="never finished"):
            open_data(next(tmp_path.glob("*.partial")))
        WARNED.clear()
        rounds.after = lambda: None
        lofistream.generate(RECIPE, tmp_path / f"{seed}.zarr")
        assert rounds.rows >= rows if seed else rounds.rows == rows
        np.testing.assert_array_equal(
            rows_of(tmp_path / f"{seed}.zarr"), rows_of(tmp_path / "whole.zarr")
        )
        assert not list(tmp_path.rglob("*.partial"))


def test_an_interrupt_saves_the_rounds_that_are_done(tmp_path, rounds):
    def interrupt():
        if rounds.count == 3:
            raise KeyboardInterrupt

    rounds.after = interrupt
    with pytest.raises(KeyboardInterrupt):
        lofistream.generate(RECIPE, tmp_path / "a.zarr")
    lost = rounds.rows // 3
    lofistream.generate(RECIPE, tmp_path / "a.zarr")
    assert rounds.rows == RECIPE["rows"] + lost


def plan_of(rows, lanes, objects, object_rows):
    round_rows = objects * object_rows
    lane_rows = object_rows * -(-rows // lanes // object_rows)
    layout = Layout(object_rows, object_rows)
    return Plan(rows, lane_rows, round_rows, 1, 1, 1, layout, 1, 0, "cpu", 0, 0, 0, Estimate())


@given(st.integers(1, 200), st.lists(st.tuples(*[st.integers(1, 5)] * 4), min_size=1, max_size=5))
def test_every_row_is_summed_once_in_whole_objects_whatever_the_plans(rows, shapes):
    first = plan_of(rows, *shapes[0][:3])
    tally, seen = Tally(first.lanes, first.layout), []
    for *shape, count in [*shapes, (2, 2, 2, rows)]:
        plan = plan_of(rows, *shape)
        follows = tally.follows(plan)
        for ranges in list(tally.rounds(plan))[:count]:
            assert len(ranges) <= len(plan.lanes)
            assert not any(start % first.layout.object_rows for start, _ in ranges)
            if follows:  # each lane caches reads of its own rows, cut the plan's way
                for (start, stop), (low, high) in zip(ranges, plan.lanes, strict=False):
                    assert (start - low) % plan.round_rows == 0
                    assert stop == min(start + plan.round_rows, high)
            seen += [row for start, stop in ranges for row in range(start, stop)]
            tally = tally.after(ranges, None)
    assert (sorted(seen), tally.left) == (list(range(rows)), [])


def test_a_convolutional_run_resumes_inside_its_passes(tmp_path, rounds, caplog):
    train = TRAIN[0][:300].reshape(-1, 4, 5, 2), TRAIN[1][:300]
    layers = [{"lift": "conv", "width": 16}, {"rank": 2, "positions": 9, "filter_pool": 2}]
    job = {"layers": layers, "data": {"flip": True}, "readout": {"penalty": 1.0}}
    unbroken = fit(tmp_path, train, **job)
    (tmp_path / "out").rename(tmp_path / "unbroken")
    warn_every(rounds, rounds.count // 4 | 1)
    resumed, stops = to_the_end(rounds, lambda _: fit(tmp_path, train, **job))
    assert stops >= 2
    assert "resuming a pass after" in caplog.text
    np.testing.assert_array_equal(resumed.predict(train[0]), unbroken.predict(train[0]))
