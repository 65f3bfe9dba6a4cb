"""The cores and memory that a run may use."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from lofistream.arrays.blas_threads import blas_threads
from lofistream.arrays.device import Device
from lofistream.engine import rates
from lofistream.errors import InputError

DEVICE_SHARE = 0.8  # of a GPU's free memory
ALLOCATION_SHARE = 0.75  # of memory past which the system would kill the job


@dataclass(frozen=True)
class Resources:
    """Equal workers and a client. On threads, the one worker is the client's own process."""

    workers: int
    threads: int  # of each worker; beside a GPU they read and write for it
    memory: int  # for the client and all the workers, unless these have a budget of their own
    worker_memory: int | None = None
    in_process: bool = True
    device: Device = "cpu"
    device_memory: int = 0  # of each worker
    card: str = ""  # the GPUs' name, where it is known
    held: int = 0  # bytes that the client holds throughout, such as the model so far
    libraries: int = 0  # bytes that every process holds beyond the usual, once it has read rows
    # A run's forecast peaks, by their names in an Estimate. Plans that depend on what the run finds
    # keep their caches below these.
    ceilings: Mapping[str, int] = field(default_factory=dict, compare=False)

    def holding(self, count: int) -> "Resources":
        return replace(self, held=self.held + count)

    def slots(self) -> tuple[int, "Resources"]:
        """How many whole jobs can run side by side, and what each has: a worker, or a thread."""
        if self.in_process and self.device == "cuda":
            return 1, self
        if self.in_process:  # each job's plan counts the interpreter, which leaves room for ours
            return self.threads, replace(self, threads=1, memory=self.memory // self.threads)
        memory = self.worker_memory or self.memory // (self.workers + 1)
        return self.workers, replace(
            self, workers=1, memory=memory, worker_memory=None, in_process=True, held=0
        )


def parse_size(size: str | int | None, option: str) -> int | None:
    if size is None:
        return None
    try:
        count = parse_bytes(size) if str(size).strip()[:1] in tuple("0123456789.") else 0
    except (ValueError, OverflowError):
        count = 0
    if count < 10**6:
        raise InputError(f"{option} needs a size with a unit, such as 2GB or 1.5GiB, not {size!r}.")
    return count


def allocated_cores() -> int:
    """The least of the affinity mask, the cgroup's quota and the scheduler's allocation."""
    names = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "NSLOTS", "LSB_DJOB_NUMPROC")
    return min([CPU_COUNT, *filter(None, map(_number_in, names))])


def client_threads(work: float) -> AbstractContextManager[Any]:
    """BLAS threads for `work` float32 operations on the client, between passes.

    OpenBLAS's threads spin for a tenth of a second after each call, on the cores that the next
    pass needs, so short work is better done on one.
    """
    return blas_threads(allocated_cores() if work > 0.1 * rates.CORE_FLOPS else 1)


def default_memory() -> int:
    """Three quarters of a cgroup's or scheduler's limit, and at most half of the machine."""
    half, limit = psutil.virtual_memory().total // 2, allocated_memory()
    return min(half, int(ALLOCATION_SHARE * limit)) if limit else half


def allocated_memory() -> int | None:
    """The least of the cgroups' and the scheduler's limits, if there is one."""
    megabytes = (
        _number_in("SLURM_MEM_PER_NODE") or _number_in("SLURM_MEM_PER_CPU") * allocated_cores()
    )
    return min(filter(None, [megabytes * 2**20, *_cgroup_limits()]), default=None)


def _number_in(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0


def _cgroup_limits(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """The memory limits of this process's cgroup and its ancestors, in version 1 or 2."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
                path = root / controllers / group / file
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits
