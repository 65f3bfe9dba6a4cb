import pytest


@pytest.fixture(autouse=True)
def _one_core(request, monkeypatch):
    """Small data gets one lane, whose second BLAS thread would only spin beside other tests."""
    if not {"_many_lanes", "client"} & set(request.fixturenames):
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
