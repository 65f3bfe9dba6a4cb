"""Processes that are killed, retired, cut off or blind."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import kills
import numpy as np
import pytest
from distributed import Client, LocalCluster
from measure import PROGRAMS
from samples import fit, quadratic_rows

import lofistream
from lofistream import Execution, InputError
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.errors import ClusterError
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Product

TRAIN = quadratic_rows(12_000, 40, dtype=np.float32)


def test_parameters_that_are_relayed_reach_every_lane_and_outlive_a_holder(rounds):
    x, y = quadratic_rows(200, 300)
    features, block = Features(open_data((x, y)), (Weigh(),)), np.ones((300, 256))
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=5, threads_per_worker=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as own,
        Execution(client=own).runner() as runner,
    ):
        plan = plan_passes(features, [(work := Pass((Product(block),)), 1)], runner.resources)
        second = sorted(cluster.workers.values(), key=lambda worker: worker.address)[1]
        rounds.after = lambda: rounds.count == 1 and own.sync(second.close)
        with Stream(features, replace(plan, lane_rows=40, round_rows=20), runner) as stream:
            np.testing.assert_allclose(stream.run(work)[0], (x.T * y) @ x @ block / 200, atol=1e-10)
        assert any("relay" in name for name in cluster.scheduler.task_prefixes)


def test_the_short_form_of_the_kill_harness():
    victims, same = kills.trial(
        "threads", 3, 0, "--set=data.train.rows=4000", "--set=data.test_rows=2000"
    )
    assert (victims["client"], set(same)) == (3, {True})


def test_workers_that_retire_one_by_one_are_counted_once_and_the_rest_is_saved(
    tmp_path, rounds, monkeypatch, caplog
):
    monkeypatch.setattr("lofistream.engine.workers.WAIT_SECONDS", 0.5)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as own,
    ):
        unbroken = fit(tmp_path, TRAIN, where={"client": own}, layers=[{"width": 200}])
        shutil.rmtree(tmp_path / "out")
        needed, rounds.rows = rounds.rows, 0
        caplog.clear()

        def retire():
            if "Gram" in caplog.text:
                leaving = next(w for w in cluster.workers.values() if w.address in own.nthreads())
                own.sync(leaving.close_gracefully)  # what --lifetime does

        rounds.after = retire
        with pytest.raises(ClusterError, match=r"No worker joined within 0\.5 s"):
            fit(tmp_path, TRAIN, where={"client": own}, layers=[{"width": 200}])
    rounds.after = lambda: None
    resumed = fit(tmp_path, TRAIN, layers=[{"width": 200}])
    assert "resuming a pass after" in caplog.text
    assert rounds.rows == needed
    np.testing.assert_allclose(resumed.predict(TRAIN[0]), unbroken.predict(TRAIN[0]), atol=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_a_worker_that_cannot_see_the_data_is_named_before_any_pass(tmp_path, client):
    fit(tmp_path, TRAIN)
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        with pytest.raises(
            InputError, match=r"train\.zarr/x cannot be seen from the workers tcp://"
        ):
            lofistream.moments(f"/proc/self/fd/{folder}/train.zarr", client=client)
    finally:
        os.close(folder)


def test_a_host_that_is_cut_off_in_a_pass_changes_no_bit():
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    impatient = {
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s",
        "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "4s",
    }
    command = ["unshare", "--net", sys.executable, PROGRAMS / "cut_off.py"]
    finished = subprocess.run(command, capture_output=True, env=os.environ | impatient, timeout=200)
    assert finished.returncode == 0, finished.stderr.decode()
    found = json.loads(finished.stdout)
    assert (found["same"], found["left"]) == (True, 2)
