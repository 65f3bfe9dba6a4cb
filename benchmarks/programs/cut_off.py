"""Three workers on hosts of their own; one loses its network in the middle of a pass.

Run it as root under `unshare --net`, so that the hosts are network namespaces with no way out.
"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import lofistream
from lofistream.engine import planner, rates
from lofistream.engine.lanes import Lanes


def ip(arguments, *inside):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


def host(number, stack):
    """The command prefix that runs a program on a new host, 10.9.N.2."""
    holder = stack.enter_context(
        subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
    )
    holder.stdout.readline()
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    ip(f"link add wire{number} type veth peer name eth0 netns {holder.pid}")
    ip(f"address add 10.9.{number}.1/24 dev wire{number}")
    ip(f"link set wire{number} up")
    for step in ("link set lo up", f"address add 10.9.{number}.2/24 dev eth0", "link set eth0 up"):
        ip(step, *inside)
    ip(f"route add default via 10.9.{number}.1", *inside)
    return inside


def fit(out, client):
    recipe = {"generator": "planted", "dimension": 64, "rows": 30_000, "strengths": [1.0, -0.7]}
    pipeline = lofistream.Pipeline(
        data={"train": recipe, "test_rows": 1000}, layers=[{"rank": 2, "width": 64}]
    )
    model = lofistream.run(pipeline, out, client=client)
    return model.predict(np.random.default_rng(0).standard_normal((100, 64)))


def cut_in_the_readout(run_round):
    """The wire goes dead as the second round of its pass begins. Nobody is told."""
    rounds = []

    def round_(lanes, work, *arguments):
        if any(type(statistic).__name__ == "Covariance" for statistic in work.statistics):
            rounds.append(work)
            if len(rounds) == 2:
                ip("address flush dev wire2")
        return run_round(lanes, work, *arguments)

    return round_


if __name__ == "__main__":
    planner.ROUND_SECONDS, rates.NETWORK = 1e-3, 1e18
    rates.TASK_SECONDS = {"threads": 0, "cluster": 0}
    ip("link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with ExitStack() as stack:
        hosts = [host(number, stack) for number in (1, 2, 3)]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="10.9.1.1", **options))
        client = stack.enter_context(Client(cluster))
        for inside in hosts:
            command = [
                sys.executable,
                "-m",
                "distributed.cli.dask_worker",
                cluster.scheduler_address,
            ]
            command += ["--nthreads=1", "--no-nanny", "--interface=eth0", "--memory-limit=2GB"]
            worker = subprocess.Popen([*inside, *command], stderr=subprocess.DEVNULL)
            stack.callback(worker.kill)
        client.wait_for_workers(3, timeout=120)
        unbroken = fit(folder / "unbroken", client)
        Lanes.round, started = cut_in_the_readout(Lanes.round), time.monotonic()
        same = bool(np.array_equal(fit(folder / "broken", client), unbroken))
        facts = {
            "same": same,
            "seconds": time.monotonic() - started,
            "left": len(client.nthreads()),
        }
        print(json.dumps(facts), flush=True)
