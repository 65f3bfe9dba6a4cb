import ipaddress
import json
import os
import socket
from dataclasses import dataclass, replace

import numpy as np
import psutil
import pytest
import twin
from distributed import Client, LocalCluster, Security
from forking import forked_workers
from samples import python, quadratic_rows
from threadpoolctl import threadpool_info, threadpool_limits

import lofistream
from lofistream import InputError
from lofistream.arrays.cost import Cost
from lofistream.engine.clusters import connect
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.errors import ClusterError
from lofistream.sums.spread import Spread

X, Y = quadratic_rows(400)
FEATURES = Features(open_data((X, Y)))


def probe(function):
    """A statistic that lists `function(tile)` for every tile. Local, so that it travels as code."""

    @dataclass(frozen=True)
    class Probe(Statistic):
        def add(self, accumulator, tile):
            return [*(accumulator or []), function(tile)]

        def finish(self, total, rows):
            return total

        def cost(self, fields):
            return Cost()

    return Probe()


def four_lanes(runner):
    plan = plan_passes(FEATURES, [(Pass((Spread(),)), 1)], runner.resources)
    return Stream(FEATURES, replace(plan, lane_rows=100, round_rows=100, blas_threads=1), runner)


def listeners(process):
    family = [process, *process.children(recursive=True)]
    return {c.laddr for member in family for c in member.net_connections() if c.status == "LISTEN"}


def test_a_cluster_by_address_and_by_scheduler_file(client, tmp_path):
    identity = client.scheduler_info(n_workers=0)  # what `dask scheduler --scheduler-file` writes
    (tmp_path / "scheduler.json").write_text(json.dumps(identity))
    for cluster in (client.scheduler.address, str(tmp_path / "scheduler.json")):
        found = lofistream.moments((X, Y), cluster=cluster)
        np.testing.assert_allclose(found.quadratic, twin.moments(X, Y)[1], atol=1e-12)
    assert client.status == "running"


def test_lanes_stay_on_their_workers_and_leave_nothing_behind(client):
    with Execution(client=client).runner() as runner, four_lanes(runner) as stream:
        passes = [stream.sum(probe(lambda _: os.getpid())) for _ in range(8)]
        placed = [lane.key for lane in stream._lanes._placed]
    assert len(set(passes[0])) == 2
    assert all(later == passes[0] for later in passes)
    client.submit(int, pure=False).result()
    assert not any(client.who_has().get(key) for key in placed)


def test_lanes_run_with_one_blas_thread_and_the_limit_is_restored(client):
    def threads(_=None):
        return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}

    with threadpool_limits(2):
        for execution in (Execution(), Execution(client=client)):
            with execution.runner() as runner, four_lanes(runner) as stream:
                assert stream.sum(probe(threads)) == [{1}] * 4
        assert threads() == {2}


def test_the_default_opens_no_port_and_imports_no_cluster_or_gpu_code():
    code = """
import sys, numpy, lofistream
binds = []
sys.addaudithook(lambda event, arguments: event == "socket.bind" and binds.append(arguments))
lofistream.directions((numpy.eye(5), numpy.arange(5.0)), 2)
unwanted = {"distributed", "dask.array", "dask_cuda", "cupy_backends.cuda.libs.cublas"}
print(binds, unwanted & set(sys.modules))
"""
    # Zarr imports CuPy itself wherever it is installed.
    assert python("-c", code).stdout == "[] set()\n"


def test_our_own_workers_need_the_key_and_listen_on_loopback_only():
    environment, before = dict(os.environ), listeners(psutil.Process())
    with forked_workers(), connect("local", None) as own:
        opened = listeners(psutil.Process()) - before
        assert opened
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in opened)
        assert all(
            address.startswith("tls://") for address in [own.scheduler.address, *own.nthreads()]
        )
        with pytest.raises(OSError, match=r"(?i)certificate|timed out|handshake"):
            Client(
                own.scheduler.address,
                security=Security.temporary(),
                timeout=1,
                set_as_default=False,
            )
    assert dict(os.environ) == environment


def test_a_killed_worker_costs_a_round_and_a_deadly_tile_gets_limited_retries(tmp_path):
    def die_once(tile):
        if tile.start == 100 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return len(tile)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        forked_workers(),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as own,
        Execution(client=own).runner() as runner,
        four_lanes(runner) as stream,
    ):
        assert stream.sum(probe(die_once)) == [100] * 4
        assert (tmp_path / "died").exists()
        with pytest.raises(ClusterError, match="died 3 times on the 100 rows from x, row 100"):
            stream.sum(probe(lambda tile: tile.start == 100 and os._exit(1)))


def test_a_cluster_that_is_not_there_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.engine.clusters.CONNECT_SECONDS", 0.3)
    (tmp_path / "other.json").write_text(json.dumps({"a": 1}))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        cases = {
            f"tcp://127.0.0.1:{closed.getsockname()[1]}": "Cannot reach a Dask scheduler",
            "locl": "Did you mean 'local'",
            str(tmp_path / "other.json"): "not a scheduler file",
            str(tmp_path / "others.json"): "does not exist",
        }
        for cluster, message in cases.items():
            with pytest.raises(InputError, match=message):
                lofistream.moments((X, Y), cluster=cluster)


def test_a_client_that_is_closed_during_a_run_is_named(client):
    own = Client(client.scheduler.address, set_as_default=False)
    with Execution(client=own).runner() as runner:
        stream = four_lanes(runner)
        assert stream.sum(probe(len)) == [100] * 4
        own.close()
        with pytest.raises(ClusterError, match="client was closed during the run"), stream:
            stream.sum(probe(len))
    with pytest.raises(InputError, match="client is closed"):
        lofistream.moments((X, Y), client=own)


def test_a_worker_with_another_version_is_named(client, monkeypatch):
    monkeypatch.setattr("lofistream.engine.workers.VERSION", "0.0")
    with pytest.raises(InputError, match=r"Install lofistream 0\.0 on every worker: tcp://"):
        lofistream.moments((X, Y), client=client)
