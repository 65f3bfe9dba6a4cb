"""From the user's choice of cluster and memory to a runner."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lofistream.arrays.device import Device, free_device_memory
from lofistream.engine.progress import Progress, show_progress
from lofistream.engine.resources import (
    Resources,
    allocated_cores,
    client_threads,
    default_memory,
    parse_size,
)
from lofistream.engine.runner import Runner, ThreadRunner
from lofistream.errors import InputError

# Shares of a worker's limit (Dask starts spilling at 0.6) and of a GPU's memory.
WORKER_SHARE, DEVICE_SHARE = 0.6, 0.8


@dataclass(frozen=True)
class Execution:
    """Where a job runs. None of this changes its answer beyond round-off.

    cluster: "local" (worker processes), "cuda" (one worker a GPU), a scheduler's address or a
        scheduler file. With neither it nor `client`, the job runs on threads in this process.
    client: a `distributed.Client` of your own.
    memory: the budget of a whole local run, or of each worker of an existing cluster.
    device_memory: the budget of each GPU.
    scratch: a folder, visible to all workers, for features that are not kept.
    progress: whether to draw a bar when standard error is a terminal.
    """

    cluster: str | None = None
    client: Any = None
    memory: str | int | None = None
    device_memory: str | int | None = None
    scratch: str | Path | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.cluster and self.client is not None:
            raise InputError("Give either cluster= or client=, not both.")
        parse_size(self.memory, "--memory")
        parse_size(self.device_memory, "--device-memory")

    @property
    def starts_workers(self) -> bool:
        return self.cluster in ("local", "cuda")

    def local_resources(self, device: Device = "cpu") -> Resources:
        """What a run on this machine would have; no worker is started."""
        memory = parse_size(self.memory, "--memory") or default_memory()
        cores, device_memory = allocated_cores(), parse_size(self.device_memory, "--device-memory")
        if self.cluster == "local":
            return Resources(cores, 1, memory, in_process=False)
        if self.cluster == "cuda":
            from lofistream.engine.clusters import gpu_memory

            sizes = gpu_memory()
            budget = device_memory or int(DEVICE_SHARE * min(sizes))
            return Resources(len(sizes), 1, memory, None, False, "cuda", budget)
        if device == "cuda":
            budget = device_memory or int(DEVICE_SHARE * free_device_memory())
            return Resources(1, 1, memory, device="cuda", device_memory=budget)
        return Resources(1, cores, memory)

    @contextmanager
    def runner(self, device: Device = "cpu", *, start: bool = True) -> Iterator[Runner]:
        """A runner for data that lives on `device`.

        Without `start`, threads stand in for workers of our own, which is enough for planning.
        """
        with ExitStack() as stack:
            progress = stack.enter_context(show_progress(self.progress))
            stack.enter_context(client_threads(work=0))
            if self.client is None and (not self.cluster or (self.starts_workers and not start)):
                yield ThreadRunner(replace(self, cluster=None).local_resources(device), progress)
            else:
                yield self._cluster_runner(stack, progress, device)

    def _cluster_runner(self, stack: ExitStack, progress: Progress, device: Device) -> Runner:
        from lofistream.engine.cluster_runner import ClusterRunner, wait_for_workers
        from lofistream.engine.clusters import check_workers, connect

        client = self.client
        if client is None:
            scratch = Path(self.scratch).absolute() if self.scratch else None
            client = stack.enter_context(connect(str(self.cluster), scratch))
        if self.starts_workers:
            return ClusterRunner(client, self.local_resources(), progress)
        wait_for_workers(client, progress)
        check_workers(client)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        # A worker with no limit gets its share of a machine like this one.
        neighbours = math.ceil(len(workers) / len({worker["host"] for worker in workers}))
        default = min(
            int(WORKER_SHARE * worker["memory_limit"]) or default_memory() // neighbours
            for worker in workers
        )
        resources = Resources(
            workers=len(workers),
            threads=min(worker["nthreads"] for worker in workers),
            memory=default_memory(),
            worker_memory=parse_size(self.memory, "--memory") or default,
            in_process=False,
        )
        if device == "cuda":
            free = min(client.run(free_device_memory).values())
            budget = parse_size(self.device_memory, "--device-memory") or int(DEVICE_SHARE * free)
            resources = replace(resources, device=device, device_memory=budget)
        return ClusterRunner(client, resources, progress)
