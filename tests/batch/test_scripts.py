"""Scripts that are read, or run by bash alone. No PBS, LSF or Grid Engine server is involved."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lofistream.engine.sites.jobqueue import make_cluster
from lofistream.engine.sites.settings import read_site
from lofistream.pipeline.batch.state import job_state

DEPLOY = Path(__file__).parents[2] / "deploy"
AWKWARD = "a b'c\"d $HOME `touch ran` $(touch ran) %j \\ é\n#$ -l x\n#SBATCH --hold"
WHOLE_JOB = {
    "slurm": "--account=lab|--partition=big|--time=26:00:00|--nodes=2|--cpus-per-task=4|"
    "--mem=8192M|--gres=gpu:2|--signal=B:USR1@300",
    "pbs": "-A lab|-q big|-l walltime=26:00:00|-l select=2:ncpus=4:mem=8192mb:ngpus=2",
    "lsf": '-P lab|-q big|-W 26:00|-n 8|-R "span[ptile=4]"|-gpu "num=2:j_exclusive=yes"|-Q "99"',
    "sge": "-P lab|-q big|-l h_rt=26:00:00|-pe smp 4|-l mem_free=2048M|-l gpu=2",
}
ONE_NODE = {
    "slurm": "-A lab|-p big|-t 26:00:00|--cpus-per-task=4|--mem=8192M|--gres=gpu:2",
    "pbs": "-A lab|-q big|-l walltime=26:00:00|-l select=1:ncpus=4:mem=8192mb:ngpus=2",
    "lsf": '-P "lab"|-q big|-W 26:00|-n 4|-gpu "num=2:j_exclusive=yes"',
    "sge": "-P lab|-q big|-l h_rt=26:00:00|-pe smp 4|-l gpu=2",
}
LARGE = {
    "account": "lab",
    "queue": "big",
    "time": "1-02:00:00",
    "cores": 4,
    "memory": "8GiB",
    "gpus": 2,
    "gpu_memory": "16GB",
    "directives": ["-extra"],
    "setup": ["module load a/1"],
}
# In Python's place: it records its arguments, and waits for a warning if told to.
RECORDER = """
import json, os, signal, sys, time
signal.signal(signal.SIGUSR1, signal.SIG_IGN if "DEAF" in os.environ else lambda *_: sys.exit(1))
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
time.sleep(float(os.environ.get("SLEEP", 0)))
sys.exit(int(os.environ.get("STATUS", 0)))
"""


def directives(script):
    prefixes = ("#SBATCH ", "#PBS ", "#BSUB ", "#$ ")
    return [line.partition(" ")[2] for line in script.splitlines() if line.startswith(prefixes)]


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


@pytest.fixture
def script(site, cli):
    def write(*options, out="out", **changes):
        changes.setdefault("python", [sys.executable, "-S", "-c", RECORDER])
        printed = cli(
            "submit", "p.toml", "--site", site(**changes), "--out", out, "--dry-run", *options
        )
        assert printed.exit_code == 0, printed.output
        assert not Path(out).exists()
        Path("job.sh").write_text(printed.stdout)
        return printed.stdout

    return write


@pytest.mark.parametrize("name", ["slurm-cpu", "slurm-gpu", "pbs", "lsf"])
def test_every_example_site_gives_valid_bash(name, cli):
    text = (DEPLOY / f"{name}.toml").read_text()
    (path := Path("site.toml")).write_text(re.sub(r"(?m)^# (?=\w+ = )", "", text))  # all its lines
    printed = cli("submit", "p.toml", "--site", path, "--out", "out", "--dry-run").stdout
    assert "  module load python/3.11\n" in printed
    assert "my-project" in "".join(directives(printed))
    subprocess.run(["bash", "-n"], input=printed, text=True, check=True)


@pytest.mark.parametrize("scheduler", WHOLE_JOB)
def test_each_scheduler_is_asked_for_what_the_site_says(scheduler, script, site, project):
    whole = script(scheduler=scheduler, nodes=1 if scheduler == "sge" else 2, **LARGE)
    assert {*WHOLE_JOB[scheduler].split("|"), "-extra"} <= set(directives(whole))
    where = read_site(site(scheduler=scheduler, interface="lo", **LARGE))
    (project / AWKWARD).mkdir()
    with make_cluster(where, project / AWKWARD) as cluster:
        node = cluster.job_script()
    assert {*ONE_NODE[scheduler].split("|"), "-extra"} <= set(directives(node))
    assert not {"-l x", "--hold"} & set(directives(node))
    assert "module load a/1" in node
    assert not list((project / AWKWARD).iterdir())  # no key of dask-jobqueue's own
    subprocess.run(["bash", "-n"], input=node, text=True, check=True)


def test_directives_can_be_left_out(script):
    assert not [line for line in directives(script(omit="--mem")) if "--mem" in line]


def test_awkward_names_stay_text(script, project):
    text = script("--set", f"data.x={AWKWARD}", "--scratch", AWKWARD + "2", out=AWKWARD)
    assert all(line.startswith("--") and line != "--hold" for line in directives(text))
    (project / AWKWARD / "batch").mkdir(parents=True)
    subprocess.run(["bash", "job.sh"], check=True)
    assert calls() == [
        [
            *("-m", "lofistream", "run", str(project / "p.toml"), "--out", str(project / AWKWARD)),
            *("--set", f"data.x={AWKWARD}"),
            *("--scratch", str(project / AWKWARD) + "2", "--memory", "3000MB"),
        ]
    ]
    assert not list(project.rglob("ran"))


def test_under_pbs_nodes_prepare_themselves_and_the_job_submits_its_successor(script, project):
    commands = ['pbsdsh() { shift; cd /; env -i "$@"; }', "qsub() { echo 8.head; }"]
    script(scheduler="pbs", nodes=2, setup=commands, shared_folder=AWKWARD.replace("$HOME", ""))
    (project / AWKWARD.replace("$HOME", "")).mkdir()
    (project / "out/batch").mkdir(parents=True)
    (project / "out/batch/sizing.json").touch()
    assert warned_attempt(processes=2) == 1
    node, run = sorted(calls(), key=len)
    assert node == ["-m", "lofistream.engine.sites.node", run[-1]]
    assert (project / "out/batch/successor").read_text() == "8.head\n"
    assert not Path(run[-1]).exists()


def test_one_node_starts_the_workers_that_its_site_asks_for(script, project):
    script(scheduler="sge", cores=2, workers=2)
    for folder in ("shared", "out/batch"):
        (project / folder).mkdir(parents=True)
    (project / "out/batch/sizing.json").touch()
    subprocess.run(["bash", "job.sh"], check=True)
    node, run = sorted(calls(), key=len)
    assert (node[1:], run[-2]) == (["lofistream.engine.sites.node", run[-1]], "--cluster")


def warned_attempt(processes=1):
    Path("calls").touch()
    expected = len(calls()) + processes
    Path("out/batch").mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(["bash", "job.sh"], env={**os.environ, "SLEEP": "30"}) as job:
        while job.poll() is None and len(calls()) < expected:
            time.sleep(0.02)
        job.send_signal(signal.SIGUSR1)
        return job.wait(20)


def test_a_job_asks_to_be_requeued_only_so_many_times(script):
    script(scheduler="lsf", requeues=2)
    assert [warned_attempt() for _ in range(3)] == [99, 99, 1]
    assert "requeues = 2 are used up" in Path("out/batch/job.log").read_text()


def test_a_run_that_fails_is_not_requeued(script):
    script(scheduler="lsf")
    Path("out/batch").mkdir(parents=True)
    assert subprocess.run(["bash", "job.sh"], env={**os.environ, "STATUS": "1"}).returncode == 1


def test_with_no_signal_and_a_run_that_will_not_stop_the_job_still_requeues_in_time(script):
    script(scheduler="sge", time="3s", warning="1s")
    Path("out/batch").mkdir(parents=True)
    environment = {**os.environ, "SLEEP": "30", "DEAF": "1"}
    assert subprocess.run(["bash", "job.sh"], env=environment, timeout=20).returncode == 99


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        (("--set", "layers.0.rnk=2"), {}, "Did you mean 'rank'"),
        (("--set", "data.test=absent.zarr"), {}, "does not exist"),
        (
            ("--set", "layers.0.width=100000", "--set", "readout.route=dense"),
            {},
            "but the budget is",
        ),
        (
            ("--set", "sweep.grid.layers.0.width=[40,100000]", "--set", "readout.route=dense"),
            {},
            "At layers.0.width = 100000",
        ),
        (("--array", "2"), {}, "nothing to sweep"),
        (("--array", "2", "--out", "memory://out"), {}, "must be on a file system"),
        (("--scratch", "s3://me:hunter2@bucket/x"), {}, "password"),
        (("--set", "data.train=https://me:hunter2@localhost/x"), {}, "password"),
        ((), {"scheduler": "sge", "nodes": 2}, "can have only one node"),
        ((), {"scheduler": "lsf"}, "There is no bsub here"),
    ],
)
def test_what_could_not_run_is_refused_before_anything_is_written(
    options, changes, message, site, cli, project, monkeypatch
):
    monkeypatch.setenv("PATH", str(project))  # so that no mistake can reach a real scheduler
    refused = cli("submit", "p.toml", "--site", site(**changes), "--out", "out", *options)
    assert refused.exit_code == 2
    assert message in refused.stderr
    assert "hunter2" not in refused.output
    assert not (project / "out").exists()


def test_plan_and_submit_time_a_whole_sweep_alike(site, cli):
    sweep = ("p.toml", "--set", "sweep.seeds=30", "--set", "data.train.rows=10_000_000")
    planned = cli("plan", *sweep, "--cluster", site(nodes=2)).stdout
    submitted = cli("submit", *sweep, "--site", "site.toml", "--out", "out", "--dry-run").stderr
    time = re.search(r"The sweep has 30 point\(s\), and is (planned for .*)", planned)[1]
    assert time in submitted
    refused = cli("plan", "p.toml", "--set", "sweep.grid.layers.0.rank=[1,99]")
    assert (refused.exit_code, "refused. At layers.0.rank = 99" in refused.stdout) == (0, True)


def test_a_jobs_state_is_one_line_even_where_its_scheduler_is_absent(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    record = {"scheduler": "pbs", "id": "7.head", "name": "x", "batch_folder": str(project)}
    (project / "successor").write_text("8.head\n")
    assert job_state(record) == "PBS job 8.head: state unknown. There is no qstat on this machine."
