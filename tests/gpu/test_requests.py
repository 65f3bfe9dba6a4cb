"""A request for a GPU that cannot be met is an error that names the fix."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from forking import forked_workers
from samples import python, quadratic_rows

import lofistream
from lofistream.arrays.device import library

DEMO = Path(__file__).parents[2] / "pipelines/demo.toml"
HIDDEN = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
HAS_CUPY = PathFinder.find_spec("cupy", [path for path in sys.path if "stand_in" not in path])


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["--cluster", "--device"])
def test_without_a_gpu_or_the_extra_nothing_runs(option, tmp_path):
    command = ("-m", "lofistream", "run", DEMO, "--out", tmp_path / "out", option, "cuda")
    finished = python(*command, env=HIDDEN)
    assert finished.returncode == 2
    assert ("no usable GPU" if HAS_CUPY else 'pip install "lofistream[cuda12]"') in finished.stderr
    assert len(finished.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_a_driver_older_than_cupy_names_the_extra_that_fits_it(monkeypatch):
    runtime = library("cuda").cuda.runtime

    def refuse():
        error = runtime.CUDARuntimeError(35)
        error.status = 35
        raise error

    monkeypatch.setattr(runtime, "memGetInfo", refuse)
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 12040, raising=False)
    with pytest.raises(lofistream.InputError, match=r"supports CUDA 12.*\[cuda12\]"):
        lofistream.moments(quadratic_rows(), device="cuda")


@pytest.mark.gpu
def test_a_login_node_plans_for_a_gpu_that_it_lacks():
    command = ("-m", "lofistream", "plan", DEMO, "--device", "cuda")
    assert "give --device-memory" in python(*command, env=HIDDEN).stderr
    assert "device memory 40 GB" in python(*command, "--device-memory=40GB", env=HIDDEN).stdout


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"device": "gpu0"}, "--device: 'gpu0' is not available"),
        ({"cluster": "local", "device": "cuda"}, "disagree"),
        ({"cluster": "local", "protocol": "ucx"}, "needs --cluster cuda"),
        ({"cluster": "cuda", "protocol": "ucx"}, "distributed-ucxx"),
        ({"interface": "lo"}, "workers that we start"),
        ({"cluster": "local", "interface": "no-such-0"}, "no network interface 'no-such-0'"),
    ],
)
def test_options_that_cannot_work_are_refused(where, message):
    with pytest.raises(lofistream.InputError, match=message):
        lofistream.moments(quadratic_rows(), **where)


def test_our_own_workers_run_on_a_named_interface():
    with forked_workers(), lofistream.Execution(cluster="local", interface="lo").runner() as runner:
        assert all(address.startswith("tls://127.0.0.1:") for address in runner._addresses)
