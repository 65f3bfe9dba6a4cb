import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def client():
    """Four real threads in two worker processes, listening on loopback only."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "3GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture
def _many_lanes(monkeypatch):
    """Make scheduling look free, so that even small data is spread over every thread."""
    monkeypatch.setattr("lofistream.engine.rates.TASK_SECONDS", {"threads": 0, "cluster": 0})
    monkeypatch.setattr("lofistream.engine.rates.NETWORK", 1e18)
