"""Every statistic against its dense twin, for any lanes, rounds, tiles and caches."""

from dataclasses import replace

import numpy as np
import pytest
import twin
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lofistream
from lofistream.data.memory import MemoryArray
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream, run_once
from lofistream.features.affine import Project
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Linear, MeanSquare, Product, Quadratic
from lofistream.sums.quotients import Quotients
from lofistream.sums.rows import Collect, Distinct
from lofistream.sums.spread import Covariance, Spread

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((211, 5)) + 3, RNG.integers(-2, 3, 211) * 1.0
MIX, BLOCK = RNG.standard_normal((5, 7)), RNG.standard_normal((7, 2))
FEATURES = Features(open_data((X, Y)), (Project(MIX), Weigh()))
WORK = Pass(
    (
        Linear(),
        Quadratic(),
        Product(BLOCK),
        MeanSquare("x"),
        Quotients(BLOCK, np.zeros(1)),
        Spread(),
        Covariance(("x", "w"), "float64"),
        Collect("x"),
        Distinct(9),
    )
)
SHAPES = st.fixed_dictionaries(
    {
        "lane_rows": st.integers(20, 211),
        "round_rows": st.integers(15, 211),
        "read_rows": st.integers(3, 100),
        "tile_rows": st.integers(3, 100),
        "decoded_cache": st.integers(0, 5000),
        "mapped_cache": st.integers(0, 9000),
    }
)


def check_twice(shape, runner):
    plan = replace(plan_passes(FEATURES, [(WORK, 2)], runner.resources), **shape)
    with Stream(FEATURES, plan, runner) as stream:
        first, cached = stream.run(WORK), stream.run(WORK)
    linear, quadratic, product, square, quotients, columns, scatter, rows, distinct = first
    z = X @ MIX
    u, matrix = twin.moments(z, Y)
    both = np.column_stack([z, Y])
    pairs = [
        (linear[0], u),
        (quadratic, matrix),
        (product, matrix @ BLOCK),
        (square, (z**2).sum(1).mean()),
        (quotients[0], [*(BLOCK.T @ matrix @ BLOCK).diagonal(), matrix.trace()]),
        (columns.mean, z.mean(0)),
        (columns.variance, z.var(0)),
        (scatter.mean, both.mean(0)),
        (scatter.matrix, np.cov(both.T, bias=True) * len(z)),
        (rows, z),
        (distinct, np.unique(Y)),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11)
    for index in range(4):
        np.testing.assert_array_equal(first[index], cached[index])
    return quadratic


@settings(max_examples=16)
@given(SHAPES)
@example(dict.fromkeys(("read_rows", "tile_rows"), 1))
def test_sums_match_their_twins_on_threads(shape):
    with Execution().runner() as runner:
        check_twice(shape, runner)


@pytest.mark.parametrize("lane_rows", [211, 106, 71, 30])
def test_one_plan_gives_the_same_bits_on_threads_and_on_workers(lane_rows, client):
    shape = {"lane_rows": lane_rows, "round_rows": 50, "tile_rows": 16, "mapped_cache": 3000}
    with Execution().runner() as threads, Execution(client=client).runner() as workers:
        np.testing.assert_array_equal(check_twice(shape, threads), check_twice(shape, workers))


def test_a_pass_leaves_numpys_settings_as_they_were():
    before = np.getbufsize(), np.geterr()
    lofistream.moments((X, Y))
    assert (np.getbufsize(), np.geterr()) == before


def test_a_full_cache_reads_each_row_once_and_a_partial_one_still_saves():
    rows_read = []

    class Counting(MemoryArray):
        def reader(self):
            read = super().reader()
            return lambda start, stop: rows_read.append(stop - start) or read(start, stop)

    features, work = Features(Counting("x", X)), Pass((Spread(),))
    for room, expected in (
        (X.nbytes + 500, 211),
        (X[:100].nbytes + 200, 211 + 2 * 111),
        (0, 3 * 211),
    ):
        rows_read.clear()
        with Execution().runner() as runner:
            plan = plan_passes(features, [(work, 3)], runner.resources)
            plan = replace(plan, lane_rows=211, round_rows=211, read_rows=50, decoded_cache=room)
            with Stream(features, plan, runner) as stream:
                for _ in range(3):
                    stream.run(work)
        assert sum(rows_read) == expected


@pytest.mark.usefixtures("device")
def test_33_million_float32_ones_keep_their_mean():
    ones = np.ones(2**25, np.float32)
    found = lofistream.moments((ones[:, None], ones))
    assert (found.linear.item(), found.quadratic.item()) == (1, 1)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.usefixtures("device")
def test_columns_of_a_million_plus_unit_noise_keep_their_variance():
    x = (1e6 + np.random.default_rng(0).standard_normal((100_000, 3))).astype(np.float32)
    x[:, 2] = 0.1
    work = Pass((Spread(), Covariance(("x",), "float32")))
    with Execution().runner() as runner:
        columns, scatter = run_once(Features(open_data(x, y=None)), work, runner)
    exact = x.astype(float)
    np.testing.assert_allclose(columns.mean, exact.mean(0), rtol=1e-12)
    np.testing.assert_allclose(columns.variance[:2], exact.var(0)[:2], rtol=1e-9)
    np.testing.assert_allclose(scatter.matrix / len(x), np.cov(exact.T, bias=True), atol=1e-5)
    assert columns.variance[2] == scatter.matrix[2, 2] == 0


@pytest.mark.usefixtures("device")
def test_an_overflow_names_the_fix():
    x = np.full((10, 2), 1e30, np.float32)
    with pytest.raises(lofistream.InputError, match="float64"):
        lofistream.moments((x, np.ones(10)))
    assert lofistream.moments((x, np.ones(10)), precision="float64").quadratic[0, 0] > 1e59
