"""Nominal speeds. They are fixed, not measured, so that the same job always gets the same plan."""

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Device

CORE_FLOPS = 120e9  # float32
FLOPS = {"cpu": CORE_FLOPS, "cuda": 45e12}
TENSOR_CORE_GAIN = 6
_BANDWIDTH = {"cpu": 16e9, "cuda": 3e12}

FRESH_MEMORY = 4e9  # bytes a second that a core can touch for the first time
CACHING = {"cpu": FRESH_MEMORY, "cuda": 1e12}
BUS = 2e10
NETWORK = 5e8
WRITING = 8e8
TASK_SECONDS = {"threads": 1e-3, "cluster": 2e-2}
WORKER_START_SECONDS = 1.5  # to start a cluster on this machine, and to stop it
_STEP_SECONDS = {"cpu": 0, "cuda": 1.5e-2}  # of small factorisations and the waits between them


def row_seconds(cost: Cost, device: Device = "cpu") -> float:
    """The time for one row, on one core or one GPU."""
    return cost.work / FLOPS[device] + cost.traffic / _BANDWIDTH[device]


def solver_seconds(work: float, steps: int, device: Device) -> float:
    """For `work` float32 operations in all, over `steps` steps of a solver."""
    return work / FLOPS[device] + steps * _STEP_SECONDS[device]
