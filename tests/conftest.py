import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Test processes run side by side, where BLAS's spinning threads would slow each other severalfold.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use CuPy, not its stand-in on the host")


def pytest_configure(config):
    if not config.getoption("gpu"):  # worker processes inherit this path
        sys.path.insert(0, str(Path(__file__).parent / "gpu/stand_in"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (item.config.getoption("gpu") or shutil.which("c++")):
        pytest.skip("the stand-in for a GPU needs a C++ compiler")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Run the test twice. The second time, whatever runs in this process is on the GPU."""
    from lofistream import Execution

    if request.param == "cuda":
        chosen = Execution._device_for
        monkeypatch.setattr(
            Execution,
            "_device_for",
            lambda self, data: chosen(self, data if self.joins_cluster else "cuda"),
        )
    return request.param


@pytest.fixture(scope="session")
def client():
    """Four real threads in two worker processes, listening on loopback only."""
    from distributed import Client, LocalCluster
    from forking import forked_workers

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "3GB"}
    with forked_workers():
        cluster = LocalCluster(n_workers=2, threads_per_worker=2, **options)
    with cluster, Client(cluster, set_as_default=False) as connected:
        yield connected


@pytest.fixture
def _many_lanes(monkeypatch):
    """Make scheduling look free, so that even small data is spread over every thread."""
    monkeypatch.setattr("lofistream.engine.rates.TASK_SECONDS", {"threads": 0, "cluster": 0})
    monkeypatch.setattr("lofistream.engine.rates.NETWORK", 1e18)
