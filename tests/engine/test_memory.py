"""Memory is planned, then kept. Peaks are measured in fresh processes."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas
import pytest
import zarr
from samples import fit, python, quadratic_rows

import lofistream
from lofistream import InputError
from lofistream.data.source import ARROW_BYTES
from lofistream.engine.footprint import CLIENT_BYTES, PROCESS_BYTES
from lofistream.engine.inputs import open_data
from lofistream.engine.pace import Pace
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.resources import Resources, _cgroup_limits, allocated_cores, default_memory
from lofistream.sums.spread import Spread

# VmHWM, unlike ru_maxrss, does not start from the parent's peak.
PEAK = """
import json, os, re, sys, lofistream
from dask.utils import parse_bytes
from lofistream.engine.footprint import CUPY_BYTES
pipeline, out = lofistream.Pipeline(**json.loads(sys.argv[1])), sys.argv[2]
memory = parse_bytes(sys.argv[3]) + CUPY_BYTES
lofistream.run(pipeline, out, memory=memory)
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
steps = json.load(open(f"{out}/run.json"))["plan"].values()
planned = max(step["estimate"]["memory"] for step in steps)
assert planned <= memory
print(json.dumps([peak, planned]), flush=True)
os._exit(0)  # Python's own ending is slow
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def planted(rows, dimension):
    recipe = {"dimension": dimension, "rows": rows, "strengths": [0.5, -0.4], "noise": 0.3}
    return {"train": {"generator": "planted", **recipe}}


def peak_and_plan(out, memory, **pipeline):
    finished = python("-c", PEAK, json.dumps(pipeline), out, memory)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def repeated_store(path, chunks, rows=2000, width=1000):
    """8 MB chunks that are all links to one file: a large store that takes no room."""
    x, y = quadratic_rows(rows, width, dtype=np.float32)
    group = zarr.open_group(path, mode="w")
    layout = {"shape": (chunks * rows, width), "chunks": x.shape, "compressors": None}
    group.create_array("x", dtype="f4", **layout)[:rows] = x
    group.create_array("y", data=np.tile(y, chunks))
    for index in range(1, chunks):
        (path / f"x/c/{index}").mkdir()
        (path / f"x/c/{index}/0").hardlink_to(path / "x/c/0/0")
    return str(path)


@on_linux
def test_the_peak_is_the_same_for_stores_2_and_20_times_the_budget(tmp_path):
    peaks = []
    for times in (2, 20):
        data = {
            "train": repeated_store(tmp_path / f"{times}.zarr", times * 30),
            "standardize": False,
        }
        job = {"layers": [{"rank": 2}], "solver": {"route": "matrix-free", "max_passes": 1}}
        peak, planned = peak_and_plan(tmp_path / f"out{times}", "240MB", data=data, **job)
        assert peak <= planned
        peaks.append(peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.1)


GRAMMAR = {"vocabulary": 8, "synonyms": 4, "depth": 3}
JOBS = {
    "dense route": {
        "data": planted(2500, 2500),
        "layers": [{"rank": 8}],
        "solver": {"route": "dense", "tolerance": 0.1},
    },
    "partly cached matrix-free route": {
        "data": planted(30_000, 20),
        "layers": [{"width": 3000, "activation": "tanh", "store": "filtered"}, {"rank": 8}],
        "solver": {"route": "matrix-free", "max_passes": 2},
    },
    "readout": {"data": planted(5000, 20), "layers": [{"width": 3400}]},
    "readout with few rows": {"data": planted(1000, 20), "layers": [{"width": 2000}]},
    "readout too wide for its Gram matrix": {
        "data": planted(600, 20),
        "layers": [{"width": 6000}],
        "readout": {"route": "matrix-free", "max_passes": 8},
    },
    "logistic readout": {
        "data": {"train": {"generator": "random-hierarchy", "rows": 1500, **GRAMMAR}},
        "layers": [{"width": 2000}],
        "readout": {"kind": "logistic", "max_passes": 14},
    },
    "kernel lift and backward correction": {
        "data": planted(10_000, 20),
        "layers": [{"lift": "kernel", "width": 1500}, *[{"rank": 8, "width": 800}] * 2],
        "correction": {"rounds": 1, "first_layer": 1, "guard": False},
    },
    "convolutions, whose wide maps would take 1 GB": {
        "data": {"train": {"generator": "random-hierarchy", "rows": 16, **GRAMMAR, "depth": 11}},
        "layers": [
            {"lift": "conv", "width": 8192, "kernel_size": 1},
            {"rank": 0, "positions": 9, "filter_pool": 2, "lift": "conv", "width": 8, "pool": 256},
        ],
    },
    "write-back": {
        "data": planted(30_000, 20),
        "layers": [{"rank": 3, "width": 2000, "store": "lifted"}, {"rank": 0}],
    },
}


@on_linux
@pytest.mark.parametrize("name", JOBS)
def test_measured_memory_is_within_the_plan(name, tmp_path):
    peak, planned = peak_and_plan(tmp_path / "out", "420MB", **JOBS[name])
    assert planned / 2 < peak <= planned


def test_a_job_that_cannot_fit_is_refused_before_x_is_read(tmp_path):
    x, y = quadratic_rows(20_000, 3)
    x[:] = np.nan  # reading it would raise another error
    layers, readout = [{"width": 20_000}], {"route": "dense"}
    with pytest.raises(
        InputError, match=r"readout step needs at least \S+ GB.*budget is 500 MB.*--memory"
    ):
        fit(tmp_path, (x, y), layers=layers, readout=readout, where={"memory": "500MB"})
    assert not (tmp_path / "out").exists()


@on_linux
def test_1000_sorted_classes_fit_a_filter_and_a_readout_within_the_plan(tmp_path):
    y = np.repeat(np.arange(1000), 4)
    rng = np.random.default_rng(0)
    train = (rng.standard_normal((1000, 500))[y] + rng.standard_normal((4000, 500))).astype("f4"), y
    layers = [{"rank": 5}]
    with pytest.raises(InputError, match=r"Layer 0 needs at least \S+ GB"):
        fit(tmp_path, train, layers=layers, solver={"route": "dense"}, where={"memory": "400MB"})
    job = {"data": {"train": str(tmp_path / "train.zarr")}, "solver": {"max_passes": 2}}
    peak, planned = peak_and_plan(tmp_path / "out", "400MB", layers=layers, **job)
    assert peak <= planned


def test_the_route_follows_cost_and_memory():
    def route(dimension, memory):
        pipeline = lofistream.Pipeline(data=planted(10**6, dimension), layers=[{"rank": 8}])
        return lofistream.plan(pipeline, memory=memory).steps["layer 0"][0]

    assert route(200, "8GB") == "dense"
    assert route(3000, "1GB") == "dense"  # rows that cannot be cached are dear to make again
    assert route(3000, "220MB") == "matrix-free"
    assert route(100_000, "8GB") == "matrix-free"


def test_a_billion_rows_are_planned_as_shards_and_short_rounds():
    pipeline = lofistream.Pipeline(data=planted(10**9, 1000), layers=[{"rank": 128, "width": 2000}])
    plan = lofistream.plan(pipeline, memory="8GB").steps["layer 0"][1]
    assert plan.estimate.disk == 10**9 * (129 * 4 + 8)
    assert plan.estimate.files < 10_000
    assert plan.layout.object_rows > plan.layout.chunk_rows
    assert (
        plan.lane_rows % plan.layout.object_rows == plan.round_rows % plan.layout.object_rows == 0
    )
    assert plan.estimate.seconds / plan.estimate.passes / plan.rounds < 60


def test_arrow_counts_once_in_a_process_and_buffers_only_where_a_lane_runs(tmp_path):
    x, y = quadratic_rows(200_000, 12)
    pandas.DataFrame(x).rename(columns=str).assign(y=y).to_parquet(path := tmp_path / "t.parquet")
    features, passes = Features(open_data(path)), [(Pass((Spread(),)), 1)]
    processes = 3 * (PROCESS_BYTES + ARROW_BYTES) + CLIENT_BYTES
    workers = Resources(2, 1, processes + 110 * 10**6, in_process=False)  # a read takes 70 MB
    plan = plan_passes(features, passes, workers)
    assert len(plan.lanes) == 1
    assert plan.estimate.memory > processes + x.nbytes


def test_defaults_come_from_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "400")
    assert (allocated_cores(), default_memory()) == (1, 300 * 2**20)
    plans = lofistream.plan(lofistream.Pipeline(data=planted(10**6, 100))).steps.values()
    assert {len(plan.lanes) * plan.blas_threads for _, plan in plans} == {1}


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_parent_cgroups_limit_counts(line, file, tmp_path):
    (tmp_path / "membership").write_text(f"3:cpuset:/\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("5000\n")
    assert _cgroup_limits(tmp_path / "membership", tmp_path) == [5000]


def test_a_plan_made_during_a_run_keeps_its_caches_under_the_forecast():
    planned = lofistream.plan(lofistream.Pipeline(data=planted(10**5, 1000)), memory="8GB")
    features = Features(open_data((np.broadcast_to(np.float32(1), (10**5, 1000)), np.ones(10**5))))
    passes, peak = [(Pass((Spread(),)), 50)], planned.total.memory
    free = plan_passes(features, passes, replace(planned.resources, ceilings={}))
    assert plan_passes(features, passes, planned.resources).estimate.memory <= 1.02 * peak
    assert free.estimate.memory > 1.5 * peak


def test_the_machines_pace_scales_the_time_and_changes_no_plan(monkeypatch):
    def plan(pace):
        monkeypatch.setattr("lofistream.pipeline.run.measured_pace", lambda _: pace)
        return lofistream.plan(lofistream.Pipeline(data=planted(10**7, 5000)), memory="8GB")

    usual, slow = plan(Pace(1, 1)), plan(Pace(3, 1))
    assert slow.steps == usual.steps
    assert slow.total.product_seconds == pytest.approx(3 * usual.total.product_seconds)
    assert slow.total.seconds > 2 * usual.total.seconds


def test_a_chunk_of_all_rows_is_read_once_by_each_lane(tmp_path):
    group = zarr.open_group(tmp_path / "columns.zarr", mode="w")
    group.create_array("x", shape=(10**6, 400), dtype="f4", chunks=(10**6, 4))
    group.create_array("y", data=np.arange(10**6, dtype="f4"))
    pipeline = lofistream.Pipeline(data={"train": tmp_path / "columns.zarr", "absent": "fill"})
    plan = lofistream.plan(pipeline, memory="1TB").steps["standardize"][1]
    assert plan.read_rows >= plan.lane_rows
