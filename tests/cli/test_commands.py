import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from samples import python, quadratic_rows, write_store

import lofistream
from lofistream.cli.main import main

ROOT = Path(__file__).parents[2]
PIPELINE = """
seed = 0
[data]
train = "train.zarr"
test = "test.zarr"
[[layers]]
rank = 3
linear = true
weights = "auto"
refine = 0
lift = "random"
width = 50
activation = "relu"
[readout]
kind = "ridge"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, seed in (("train", 0), ("test", 1)):
        x, y = quadratic_rows(1000, seed=seed, dtype=np.float32)
        write_store(tmp_path / f"{name}.zarr", x, np.where(y > 0.4, "high", "low"))
    (tmp_path / "p.toml").write_text(PIPELINE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_run_then_predict(project):
    finished = command("run", "p.toml", "--out", "out", "--set", "layers.0.rank=2")
    result = json.loads((project / "out/result.json").read_text())
    assert f"error {result['test']['error']:.2%}" in finished.stdout
    assert "classification" in finished.stderr
    assert "\x1b" not in finished.output
    assert {"rank", "eigenvalues", "passes", "converged", "resolved"} <= set(result["layers"][0])
    assert result["settings"]["layers"][0]["rank"] == len(result["layers"][0]["eigenvalues"]) == 2
    for _ in range(2):  # our own predictions may be replaced
        assert command("predict", "out", "test.zarr", "--out", "p.zarr").exit_code == 0
    predicted = xarray.open_zarr("p.zarr", consolidated=False).prediction.values
    truth = np.where(quadratic_rows(1000, seed=1)[1] > 0.4, "high", "low")
    assert np.mean(predicted != truth) == result["test"]["error"] < 0.15
    assert command("predict", "out", "test.zarr", "--out", "train.zarr").exit_code == 2
    assert (project / "train.zarr/y").exists()


def test_worker_processes_give_the_threads_result(project):
    finished = python("-m", "lofistream", "run", "p.toml", "--out", "out", "--cluster", "local")
    assert finished.returncode == 0, finished.stderr
    assert "Traceback" not in finished.stderr
    expected = lofistream.run("p.toml", "threads").result["test"]["mse"]
    assert lofistream.load("out").result["test"]["mse"] == pytest.approx(expected, rel=1e-4)


def test_plan_reads_no_x_and_writes_nothing(project):
    for chunk in (project / "train.zarr/x/c").rglob("0"):
        if chunk.is_file():
            chunk.write_bytes(b"unreadable")
    text = command("plan", "p.toml", "--out", "out", "--cluster", "local", "--memory", "4GB").stdout
    assert all(
        word in text for word in ("passes", "operations", "memory", "disk", "files", "time", "4 GB")
    )
    planned = json.loads(command("plan", "p.toml", "--json").stdout)
    assert planned["steps"]["layer 0"]["passes"] == 2
    steps = sum(step["seconds"] for step in planned["steps"].values())
    assert planned["total"]["seconds"] == pytest.approx(planned["start_seconds"] + steps)
    assert not (project / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "q.toml", "--out", "out"], "Did you mean 'p.toml'"),
        (
            ["run", "p.toml", "--out", "out", "--set", "data.test=tset.zarr"],
            "Did you mean 'test.zarr'",
        ),
        (["run", "p.toml", "--out", "out", "--set", "layers.0.widht=4"], "Did you mean 'width'"),
        (["run", "p.toml", "--out", "out", "--memory", "lots"], "such as 2GB"),
        (["run", "p.toml", "--out", "out", "--memory", "10MB"], "budget is 10 MB"),
        (["run", "p.toml", "--out", "train.zarr"], "already holds something else"),
        (["run", "p.toml", "--out", "p.toml"], "already holds something else"),
        (["run", "p.toml", "--out", "p.toml/out"], "is a file"),
        (["run", "train.zarr", "--out", "out"], "not a TOML file"),
        (["predict", "train.zarr", "test.zarr", "--out", "out"], "not a run folder"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(project, arguments, message):
    refused = command(*arguments)
    assert refused.exit_code == 2
    assert message in refused.stderr
    assert len(refused.stderr.splitlines()) == 1
    assert not (project / "out").exists()


def test_own_code_that_cannot_reach_the_workers_is_refused(project):
    (project / "own.py").write_text(
        "import _thread\nL = _thread.allocate_lock()\nf = lambda z: L\n"
    )
    refused = command("run", "p.toml", "--out", "out", "--set", "layers.0.activation=own:f")
    assert refused.exit_code == 2
    assert "'own:f' cannot be pickled" in refused.stderr


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    arguments = [
        "run",
        ROOT / "pipelines/demo.toml",
        "--out",
        tmp_path / "out",
        "--set=data.test_rows=2000",
    ]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, "-m", "lofistream", *arguments],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
    ) as process:
        os.close(theirs)
        screen = b""
        try:
            while piece := os.read(ours, 4096):
                screen += piece
        except OSError:  # how Linux reports the end of a terminal
            pass
        summary = process.stdout.read().decode()
    os.close(ours)
    assert "━" in screen.decode()
    assert b"s left" in screen
    assert len(summary.splitlines()) <= 6
    # The demo's own claims: four eigenvalues stand out, and the label is learnt.
    result = lofistream.load(tmp_path / "out").result
    strengths = np.abs(result["layers"][0]["eigenvalues"])
    assert strengths[3] > 5 * strengths[4]
    assert result["test"]["mse"] < 0.1


def test_help_imports_nothing_heavy():
    heavy = {"numpy", "dask", "zarr", "pydantic"}
    code = f"import sys, lofistream.cli.main; print({heavy} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_status_imports_neither_dask_nor_the_methods():
    heavy = {"dask", "lofistream.lofi"}
    code = f"import sys, lofistream.pipeline.folders.status; print({heavy} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_help_lists_whole_lines_in_the_order_of_use():
    listed = command("--help").stdout.partition("Commands:")[2]
    assert listed.index("  init") < listed.index("  run") < listed.index("  predict")
    assert "..." not in listed


def test_a_run_is_sized_from_its_allocation(project, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    finished = command("run", "p.toml", "--out", "a folder $HOME")
    assert "1 thread(s); memory budget 786 MB" in finished.stderr
    assert (project / "a folder $HOME/result.json").exists()
