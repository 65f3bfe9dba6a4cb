"""What crosses the bus, and what the card holds."""

import threading

import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows, write_store

import lofistream
from lofistream.arrays.device import library, to_device
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.features.affine import Cast
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Product

pytestmark = pytest.mark.gpu
ROWS, WIDTH = 40_000, 256


@pytest.fixture
def ledger(request):
    if request.config.getoption("gpu"):
        pytest.skip("only the stand-in counts transfers")
    from strict_array import LEDGER

    del LEDGER.uploads[:], LEDGER.downloads[:]
    return LEDGER


def traffic_of_three_passes(ledger, data, budget):
    """For each pass, the (dtype, bytes) that went up and that came down."""
    features = Features(open_data(data), (Cast("float32"), Weigh()))
    work, passes = Pass((Product(to_device(np.ones((WIDTH, 4), "f4"), "cuda")),)), []
    with lofistream.Execution(device="cuda", device_memory=budget).runner() as runner:
        plan = plan_passes(features, [(work, 3)], runner.resources)
        with Stream(features, plan, runner) as stream:
            for _ in range(3):
                del ledger.uploads[:], ledger.downloads[:]
                stream.run_on_device(work)
                passes.append((list(ledger.uploads), list(ledger.downloads)))
    return passes


def size(transfers):
    return sum(count for _, count in transfers)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_rows_cross_once_in_their_own_type_and_only_flags_come_back(dtype, ledger, tmp_path):
    x, y = np.ones((ROWS, WIDTH), dtype), np.ones(ROWS, "int8")
    store = write_store(tmp_path / "a.zarr", x, y, (1000, WIDTH))
    (up, down), *later = traffic_of_three_passes(ledger, store, "1GB")
    assert {kind for kind, _ in up} == {x.dtype, y.dtype}
    assert size(up) == x.nbytes + y.nbytes
    assert size(down) < 10
    assert later == [([], [(bool, 1)])] * 2  # whether the sum overflowed


def test_rows_beyond_the_budget_cross_again_and_the_rest_stay(ledger):
    x, y = quadratic_rows(4 * ROWS, WIDTH, dtype=np.float32)
    first, second, third = (size(up) for up, _ in traffic_of_three_passes(ledger, (x, y), "90MB"))
    assert first - 90e6 < second == third < first == x.nbytes + y.nbytes


def test_a_solver_keeps_its_blocks_on_the_device(ledger):
    pair = to_device(quadratic_rows(2000, 200, dtype=np.float32), "cuda")
    del ledger.uploads[:]
    found = lofistream.directions(pair, 1, lift="hermite", route="matrix-free", block=4)
    vector = found.vectors.nbytes
    assert found.passes > 5
    assert [count for _, count in ledger.downloads if count >= vector / 2] == [vector]
    assert [count for _, count in ledger.uploads if count >= vector / 2] == [4 * vector]


def test_generated_rows_never_cross(ledger, tmp_path):
    train = {"generator": "hierarchy", "dimension": 40, "rows": 50_000}
    fit(tmp_path, None, layers=[{"rank": 1}], data={"train": train}, where={"device": "cuda"})
    assert size(ledger.uploads) + size(ledger.downloads) < 50_000 * 40 * 4 / 2


@pytest.mark.parametrize("chunks", [(7, 12), (100, 5), (3000, 12)])
def test_many_reads_and_pieces_arrive_in_their_places(chunks, tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.engine.planner.READ_BYTES", 5000)
    monkeypatch.setattr("lofistream.engine.planner.TILE_ROWS", {"cuda": 300})
    monkeypatch.setattr("lofistream.engine.planner.GPU_READ_BYTES", 30_000)
    monkeypatch.setattr("lofistream.engine.planner.CHUNK_ROWS", 170)
    x, y = quadratic_rows()
    write_store(tmp_path / "train.zarr", x, y, chunks, (450,))
    asked = {"layers": [{"rank": 3}], "data": {"standardize": False}, "keep_features": True}
    model = fit(tmp_path, (x, y), where={"device": "cuda"}, **asked)
    (written,) = (tmp_path / "out/features").iterdir()
    rows = open_data(written).reader()(0, len(x))
    np.testing.assert_allclose(rows["x"], x @ model.layers[0].basis, atol=1e-12)
    np.testing.assert_array_equal(rows["y"], y)


def test_a_lost_chunk_and_a_bad_value_are_named_from_the_feeding_threads(tmp_path):
    x, y = quadratic_rows()
    x[2100, 3] = np.inf
    store = write_store(tmp_path / "a.zarr", x, y, (500, 12))
    with pytest.raises(lofistream.InputError, match="x, row 2100") as caught:
        lofistream.moments(store, device="cuda")
    assert caught.traceback  # which keeps the lane's frames alive, but not its threads
    assert not [thread for thread in threading.enumerate() if "lofistream-bus" in thread.name]
    (tmp_path / "a.zarr/x/c/1/0").unlink()
    with pytest.raises(lofistream.InputError, match="absent chunks: c/1/0"):
        lofistream.moments(store, device="cuda")


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("placed", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_either_array_may_be_on_either_device(placed, device):
    pair = quadratic_rows()
    found = lofistream.moments(tuple(map(to_device, pair, placed)), device=device)
    np.testing.assert_allclose(found.quadratic, twin.moments(*pair)[1], atol=1e-12)


@pytest.mark.parametrize(
    ("generator", "layers", "solver"),
    [
        ("planted", [{"rank": 8, "width": 1100}, {"rank": 4, "width": 300}], {"route": "dense"}),
        ("planted", [{"width": 1500, "activation": "tanh"}, {"rank": 4}], {"route": "matrix-free"}),
        ("hierarchy", [{"lift": "hermite"}, {"rank": 4, "refine": 12}], {"route": "matrix-free"}),
    ],
)
def test_the_card_never_holds_more_than_was_planned(generator, layers, solver, tmp_path):
    cupy, peaks = library("cuda"), [0]
    pool = cupy.get_default_memory_pool()

    class Watch(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **_):
            peaks.append(pool.total_bytes())

    train = {"generator": generator, "dimension": 64, "rows": 12_000}
    train |= {"strengths": [1, -1]} if generator == "planted" else {}
    pipeline = lofistream.Pipeline(
        data={"train": train}, layers=layers, solver=solver, readout={"penalty": 1.0}
    )
    where, before = {"device": "cuda", "device_memory": "100MB"}, pool.total_bytes()
    with Watch():
        lofistream.run(pipeline, tmp_path, **where)
    planned = lofistream.plan(pipeline, **where).total.device_memory
    assert planned / 8 < max(peaks) - before <= planned <= 100e6


def test_a_job_too_large_for_the_card_names_the_option():
    with pytest.raises(lofistream.InputError, match=r"GPU memory.*--device-memory"):
        lofistream.moments((np.ones((4, 3000)), np.ones(4)), device="cuda", device_memory="20MB")
