"""Real worker processes: Dask-CUDA's with --gpu, and otherwise plain ones marked as having one."""

import copy
import logging
import os
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import dask.array
import numpy as np
import pytest
import twin
from distributed import Client, LocalCluster
from forking import forked_workers
from samples import fit, python, quadratic_rows

import lofistream
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import single_pass
from lofistream.engine.workers import gpu_workers
from lofistream.errors import ClusterError
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Quadratic

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpus")]  # one cluster serves them all
DEMO = Path(__file__).parents[2] / "pipelines/demo.toml"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
LAYERS = [
    {"lift": "hermite"},
    {"rank": 2, "null_draws": 2, "refine": 12, "whiten": "full", "width": 40},
]


@contextmanager
def gpu_cluster(real):
    """Two GPU workers, which share the card if there is only one, and a worker without a GPU."""
    if real:
        from dask_cuda import LocalCUDACluster

        cluster = LocalCUDACluster(n_workers=1, **LOOPBACK)
    else:
        cluster = LocalCluster(n_workers=1, resources={"GPU": 1}, **LOOPBACK)
    with cluster, Client(cluster, set_as_default=False) as client:
        (first,) = cluster.worker_spec.values()
        several = real and len(cluster.cuda_visible_devices) > 1
        cluster.worker_spec |= cluster.new_worker_spec() if several else {"twin": copy.copy(first)}
        options = {"host": "127.0.0.1", "nthreads": 1, "dashboard_address": "127.0.0.1:0"}
        cluster.worker_spec["plain"] = {"cls": first["cls"], "options": options}
        cluster.scale(3)
        client.wait_for_workers(3, timeout=120)
        yield client


@pytest.fixture(scope="module")
def gpus(request):
    real = request.config.getoption("gpu")
    with nullcontext() if real else forked_workers(), gpu_cluster(real) as client:
        yield client


@pytest.fixture
def _spread(gpus, monkeypatch):
    """Make scheduling look free here and on the workers, so that small jobs use both."""

    def make_free():
        from lofistream.engine import rates

        rates.TASK_SECONDS, rates.NETWORK = {"threads": 0, "cluster": 0}, 1e18

    monkeypatch.setattr("lofistream.engine.rates.TASK_SECONDS", {"threads": 0, "cluster": 0})
    monkeypatch.setattr("lofistream.engine.rates.NETWORK", 1e18)
    gpus.run(make_free)


def tasks_run(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


@pytest.mark.usefixtures("_spread")
def test_gpu_workers_are_recognised_and_the_client_needs_no_gpu(
    gpus, tmp_path, caplog, monkeypatch
):
    rows = [quadratic_rows(3000, 8, seed) for seed in (0, 1)]
    job = {"layers": LAYERS, "solver": {"route": "matrix-free", "tolerance": 1e-9}}
    expected, before = fit(tmp_path / "cpu", *rows, **job), tasks_run(gpus)
    for name in ("asarray", "empty", "zeros"):
        monkeypatch.setattr(f"cupy.{name}", None)
    with caplog.at_level(logging.INFO, "lofistream"):
        model = fit(tmp_path / "gpu", *rows, where={"client": gpus}, **job)
    assert model.result["test"]["mse"] == pytest.approx(expected.result["test"]["mse"], rel=1e-6)
    predicted = model.predict(rows[1][0], client=gpus)
    np.testing.assert_allclose(predicted, expected.predict(rows[1][0]), atol=1e-5)
    busy = [address for address, count in tasks_run(gpus).items() if count > before[address]]
    assert sorted(busy) == gpu_workers(gpus)
    assert "running on 2 workers (" in caplog.text
    assert "layer 1: refining" in caplog.text  # relayed from the worker that drives


@pytest.mark.usefixtures("_spread")
@pytest.mark.parametrize("route", ["dense", "matrix-free"])
def test_moments_and_directions_of_arrays_in_memory(route, gpus):
    pair = quadratic_rows(4096, 64, dtype=np.float32)
    matrix = twin.moments(*pair)[1]
    np.testing.assert_allclose(lofistream.moments(pair, client=gpus).quadratic, matrix, atol=1e-5)
    found = lofistream.directions(pair, 2, route=route, precision="tf32", client=gpus)
    assert found.tensor_cores
    np.testing.assert_allclose(found.eigenvalues, twin.top_pairs(matrix, 2)[0], rtol=1e-3)


def test_workers_that_share_a_card_divide_it_and_device_cpu_uses_every_worker(gpus):
    from lofistream.arrays.cuda.card import current_card

    cards = list(gpus.run(current_card, workers=gpu_workers(gpus)).values())
    sharing = sum(card.identity == cards[0].identity for card in cards)
    with lofistream.Execution(client=gpus).runner() as runner:
        assert runner.resources.device_memory < cards[0].free / sharing
    with lofistream.Execution(client=gpus, device="cpu").runner() as runner:
        assert (runner.resources.workers, runner.resources.device) == (3, "cpu")


def test_an_error_on_the_driving_worker_arrives_as_itself(gpus):
    x, y = quadratic_rows()
    x[77, 0] = np.nan
    with pytest.raises(lofistream.InputError, match="x, row 77"):
        lofistream.directions((x, y), 2, client=gpus)


def test_a_sweep_runs_a_point_on_each_gpu_worker(gpus, tmp_path):
    swept = tmp_path / "swept.toml"
    swept.write_text(
        '[data]\ntrain = {generator = "planted", dimension = 8, strengths = [1], rows = 2000}\n'
        "test_rows = 500\n[[layers]]\nrank = 1\nwidth = 20\n[readout]\npenalty = 0.1\n"
        '[sweep]\nseeds = 2\ngrid = {"layers.0.rank" = [1, 2]}\n'
    )
    found = lofistream.sweep(swept, tmp_path / "gpu", client=gpus)
    np.testing.assert_allclose(
        found["test.mse"], lofistream.sweep(swept, tmp_path / "cpu")["test.mse"], rtol=1e-2
    )


def test_a_driver_stops_when_its_client_has_gone(gpus, tmp_path):
    def endless(runner):
        try:
            while True:
                runner.progress.step("waiting")
                (tmp_path / "started").touch()
                time.sleep(0.05)
        finally:
            (tmp_path / "stopped").touch()

    def appears(name):
        deadline = time.monotonic() + 30
        while not (tmp_path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return (tmp_path / name).exists()

    with (
        Client(gpus.scheduler.address, set_as_default=False) as leaving,
        lofistream.Execution(client=leaving).runner() as runner,
    ):
        threading.Thread(target=lambda: appears("started") and leaving.close()).start()
        with pytest.raises(ClusterError, match="client was closed"):
            runner.drive(endless)
    assert appears("stopped")


def test_a_job_whose_driver_is_killed_starts_again_on_another_worker(gpus, tmp_path):
    def dies_once(runner):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return runner.device

    with lofistream.Execution(client=gpus).runner() as runner:
        assert runner.drive(dies_once) == "cuda"
    assert (tmp_path / "died").exists()
    gpus.wait_for_workers(3, timeout=120)


def test_a_persisted_dask_array_is_read(gpus):
    x, y = quadratic_rows()
    pair = gpus.persist([dask.array.from_array(a, chunks=500) + 0 for a in (x, y)])
    found = lofistream.moments(pair, client=gpus)
    np.testing.assert_allclose(found.quadratic, twin.moments(x, y)[1], atol=1e-12)


@pytest.mark.usefixtures("_spread")
def test_a_worker_that_retires_between_passes_is_not_waited_for(gpus):
    x, y = quadratic_rows(20_000)
    features, work = Features(open_data((x, y)), (Weigh(),)), Pass((Quadratic(),))
    with (
        lofistream.Execution(client=gpus).runner() as runner,
        single_pass(features, work, runner) as stream,
    ):
        (before,) = stream.run(work)
        assert len(stream.plan.lanes) == 2
        gpus.retire_workers(gpu_workers(gpus)[1:], close_workers=True)
        np.testing.assert_array_equal(stream.run(work)[0], before)


def test_cluster_cuda_starts_its_own_workers(request, tmp_path):
    if not request.config.getoption("gpu"):
        pytest.skip("needs a GPU: make test-gpu")
    command = ("-m", "lofistream", "run", DEMO, "--out", tmp_path / "gpu", "--cluster", "cuda")
    finished = python(*command)
    assert finished.returncode == 0, finished.stderr
    assert "a GPU worker" in finished.stderr
    expected = lofistream.run(DEMO, tmp_path / "cpu").result["test"]["mse"]
    found = lofistream.load(tmp_path / "gpu").result["test"]["mse"]
    assert found == pytest.approx(expected, rel=0.05)
