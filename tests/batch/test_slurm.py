"""Under the real Slurm of .ci/with-slurm: two nodes, and the network interface `fabric`."""

import ipaddress
import json
import logging
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray
from distributed import Client, Security

import lofistream
from lofistream import Execution
from lofistream.errors import ClusterError
from lofistream.pipeline.batch.state import job_state

pytestmark = pytest.mark.usefixtures("_slurm")
AWKWARD = "a b'c\"d $(touch ran) %j\n#SBATCH --hold"
TWO_NODES = {"nodes": 2, "interface": "fabric"}
# An activation that holds the run for as long as the file `hold` exists.
GATE = """
import pathlib, time
HERE = pathlib.Path(__file__).parent

def relu(z):
    if (HERE / "hold").exists():
        (HERE / "held").touch()
    while (HERE / "hold").exists():
        time.sleep(0.05)
    return z * (z > 0)
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, [p.read_text() for p in Path().rglob("*.log")]
        time.sleep(0.1)
    return found


def record(out):
    return json.loads(Path(out, "job.json").read_text())


def outcome(out):
    """What the job's state is, once it has ended."""
    until(lambda: not re.search("queued|running|leaving", job_state(record(out))))
    return job_state(record(out)).partition(": ")[2]


def warn(job):
    """Send what Slurm sends before the time limit, and let the held run go on."""
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)
    time.sleep(1.5)  # for the script to pass it on
    Path("hold").unlink()


def listeners(jobs):
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            environment = process.environ()
            ours = environment.get("SLURM_CONF") == os.environ["SLURM_CONF"]
            if ours and environment.get("SLURM_JOB_ID") in jobs and process.name() != "srun":
                found |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    return found


def assert_only_key_holders_get_in(addresses, servers):
    """Beyond loopback there are just Dask's `servers`, on one interface, and each wants the key."""
    exposed = [a for a in addresses if not ipaddress.ip_address(a.ip).is_loopback]
    assert [address.ip for address in exposed] == ["10.77.0.1"] * servers
    # A stranger who accepts any certificate, so that the refusal is the server's own.
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for address in exposed:
        with (
            socket.create_connection(address, timeout=20) as plain,
            context.wrap_socket(plain) as stranger,
            suppress(ConnectionError, ssl.SSLError),
        ):
            assert stranger.recv(1) == b""  # a client with the key is greeted here


def keys_in(folder):
    return [p for p in Path(folder).rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]


def test_a_job_on_two_nodes_is_requeued_twice_and_finishes_by_itself(
    site, cli, project, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    (project / "gate.py").write_text(GATE)
    settings = {"layers.0.activation": "gate:relu"}
    expected = lofistream.run("p.toml", "unbroken", set=settings).result
    (project / "hold").touch()
    where = site(**TWO_NODES, node_scratch="$PWD/local", warning="2min")
    command = ("submit", "p.toml", "--site", where, "--out", AWKWARD)
    assert cli(*command, "--set", "layers.0.activation=gate:relu").exit_code == 0
    job, log = record(AWKWARD)["id"], project / AWKWARD / "batch/job.log"

    again = cli(*command)
    assert (again.exit_code, f"scancel {job}" in again.stderr) == (2, True)

    until((project / "held").exists)
    assert job_state(record(AWKWARD)).startswith(f"Slurm job {job}: running")
    assert_only_key_holders_get_in(listeners({job}), servers=5)  # a scheduler, workers, nannies
    assert not keys_in(project)
    warn(job)
    until(lambda: "(1 of at most 10)" in log.read_text())
    (project / "held").unlink()
    (project / "hold").touch()
    until((project / "held").exists)
    warn(job)

    assert outcome(AWKWARD) == "completed"
    text, found = log.read_text(), lofistream.load(AWKWARD, allow_code=True).result
    assert found["test"]["mse"] == pytest.approx(expected["test"]["mse"], rel=1e-4)
    assert text.count("Stopped on the warning signal") == text.count("Queuing the job again") == 2
    assert "kept from the last run" in text
    assert text.count("n2: 1 worker(s) x 1 thread(s), BLAS included, on 1 core(s)") == 3
    assert "Traceback" not in text
    assert not [*(project / "shared").iterdir(), *project.rglob("ran")]
    assert not [p for p in project.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_workers_come_through_dask_jobqueue_and_keep_to_their_allocation(site, project):
    def blas_threads():
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return {info["num_threads"] for info in threadpool_info()}

    def scratch(dask_worker):
        return dask_worker.local_directory

    def own():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    expected, before = lofistream.run("p.toml", "here").result, own()
    level = logging.getLogger("distributed.batched").level
    where = site(**TWO_NODES, shared_folder=AWKWARD, node_scratch=str(project / "local"))
    with Execution(cluster=where).runner() as runner:
        client = runner._client
        assert (runner.resources.workers, runner.resources.threads) == (2, 1)
        assert runner.resources.worker_memory == 3e9
        assert list(client.run(blas_threads).values()) == [{1}, {1}]
        assert all(Path(p).is_relative_to(project / "local") for p in client.run(scratch).values())
        jobs = set(client.run(os.getenv, "SLURM_JOB_ID").values())
        assert_only_key_holders_get_in(listeners(jobs) | (own() - before), servers=5)
        with pytest.raises(OSError, match=r"(?i)certificate|timed out|handshake"):
            Client(client.scheduler.address, security=Security.temporary(), timeout=1)
        found = lofistream.run("p.toml", "there", client=client).result
    assert found["test"]["mse"] == pytest.approx(expected["test"]["mse"], rel=1e-4)
    assert logging.getLogger("distributed.batched").level == level
    until(lambda: not listeners(jobs) and not list((project / "local").iterdir()))
    assert not [*keys_in(project), *project.rglob("ran")]
    assert len(list((project / AWKWARD).glob("*/node-*.log"))) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"directives": ["--hold"], "queue_wait": "1s"}, r"still in the queue.*JobHeld"),
        ({"setup": ["sleep 60"], "connect_wait": "1s"}, "running, but did not connect within 1 s"),
        ({"setup": ["false"]}, "ended before they connected"),
    ],
    ids=["queued", "silent", "lost"],
)
def test_the_wait_for_workers_is_bounded_and_says_why(changes, message, site, project):
    with pytest.raises(ClusterError, match=f"{message}.*The logs are in {project}/shared") as error:
        lofistream.run("p.toml", "out", cluster=site(interface="fabric", **changes))
    assert not keys_in(project)
    until(lambda: not jobs_of(str(error.value)))


def jobs_of(folder):
    command = ["squeue", "--noheader", f"--name=lofistream-{folder[-8:]}"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def test_a_client_that_is_ended_cancels_its_jobs_and_removes_its_key(site, project):
    where = site(interface="fabric", directives=["--hold"])
    command = [
        sys.executable,
        "-m",
        "lofistream",
        "run",
        "p.toml",
        "--out",
        "o",
        "--cluster",
        where,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        try:
            assert "submitted 1 job(s)" in client.stderr.readline()
            (key,) = keys_in(project)
            assert (key.stat().st_mode & 0o77, key.parent.stat().st_mode & 0o77) == (0, 0)
            assert jobs_of(key.parent.name)
        finally:
            client.send_signal(signal.SIGTERM)
    assert not keys_in(project)
    assert not jobs_of(key.parent.name)


def test_slurms_refusal_is_passed_on(site, cli):
    where = site(queue="nowhere", interface="fabric")
    for command in (("submit", "--site"), ("run", "--cluster")):
        refused = cli(*command, where, "p.toml", "--out", command[0])
        assert refused.exit_code == 2
        assert re.search("Slurm refused the job: .*invalid partition.*nowhere", refused.stderr)
    assert job_state(record("submit")) == "No job was submitted"


def test_a_job_on_one_node_can_write_to_a_url(site, cli, project):
    out = f"file://{project}/out"
    submitted = cli("submit", "p.toml", "--site", site(), "--out", out)
    assert f"Log: {project}/shared/" in submitted.stdout
    assert outcome("out") == "completed"
    log = Path(record("out")["log"]).read_text()
    assert "running on this process with 1 thread(s); memory budget 3 GB" in log
    assert lofistream.load(out).result["test"]["mse"] < 1


def test_gpu_nodes_without_a_usable_gpu_say_so_and_never_use_the_cpu(site, cli, project):
    # Slurm's GPUs here are /dev/null. The variable also hides any real one.
    gpus = {
        "gpus": 1,
        "gpu_memory": "16GB",
        "python": ["env", "CUDA_VISIBLE_DEVICES=", sys.executable],
    }
    where = site(**TWO_NODES, **gpus)
    assert cli("submit", "p.toml", "--site", where, "--out", "out").exit_code == 0
    assert outcome("out") == "failed"
    log = (project / "out/batch/job.log").read_text()
    assert re.search(r"No worker joined\. 2 node\(s\) failed\. n1: .*GPU", log)
    assert not (project / "out/result.json").exists()
    assert f"job.log, which ends: {log.splitlines()[-1]}" in cli("status", "out").stdout


def test_a_sweep_goes_as_a_job_array_in_which_one_task_is_requeued(site, cli, project):
    (project / "gate.py").write_text(GATE)
    pipeline = project / "p.toml"
    text = pipeline.read_text().replace("bias = 1.0", 'bias = 1.0, activation = "gate:relu"')
    pipeline.write_text(text + "sweep.grid.layers.0.rank = [1, 2]\n")  # they share one solve
    expected = lofistream.sweep("p.toml", "whole")
    (project / "hold").touch()
    out, where = "o%a\\ut", site(nodes=2, warning="2min")
    submitted = cli("submit", "p.toml", "--site", where, "--out", out, "--array", 5)
    assert "an array of 2 tasks" in submitted.stdout
    logs = [project / out / f"batch/task-{task}.log" for task in (1, 2)]
    until(lambda: all(log.exists() and "1 points:" in log.read_text() for log in logs))
    assert job_state(record(out)).endswith(": 2 running")
    assert not listeners({record(out)["id"]})
    warn(f"{record(out)['id']}_2")  # the task that has the array's own id
    assert outcome(out) == "2 completed"
    assert ["Queuing the job again" in log.read_text() for log in logs] == [False, True]
    assert logs[0].read_text().count("1 points:") == 1
    found = xarray.open_zarr(project / out / "results.zarr", consolidated=False)
    np.testing.assert_allclose(found["test.mse"], expected["test.mse"], rtol=1e-4)
    assert (project / out / "plot.png").exists()
