"""From the user's choice of cluster, device and memory to a runner."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lofistream.arrays.cuda.card import current_card, trim_pool, visible_memory
from lofistream.arrays.device import Device
from lofistream.data.places import is_url
from lofistream.engine.progress import Progress, show_progress
from lofistream.engine.resources import (
    DEVICE_SHARE,
    Resources,
    allocated_cores,
    client_threads,
    default_memory,
    parse_size,
)
from lofistream.engine.runner import Runner, ThreadRunner
from lofistream.engine.sites.meeting import SIZING, Meeting
from lofistream.engine.sites.settings import Site, read_site
from lofistream.engine.sites.sizing import Sizing
from lofistream.errors import InputError
from lofistream.settings import choose


@dataclass(frozen=True)
class Execution:
    """Where a job runs. None of this changes its answer beyond the solver's tolerance.

    cluster: "local" (worker processes), "cuda" (one worker a GPU), a scheduler's address, a
        scheduler file, or a site file (workers in batch jobs). With neither it nor `client`, the
        job runs in this process.
    client: a `distributed.Client` of your own.
    device: "cuda" or "cpu". "auto" takes a GPU for CuPy data, and a cluster's GPU workers.
    memory: the budget of a whole local run, or of each worker of a cluster.
    device_memory: the budget of each GPU worker.
    scratch: a folder, visible to all workers, for features that are not kept.
    interface, protocol: the network of workers that we start: loopback and "tls", or "ucx".
    progress: whether to draw a bar when standard error is a terminal.
    """

    cluster: str | Path | None = None
    client: Any = None
    device: str = "auto"
    memory: str | int | None = None
    device_memory: str | int | None = None
    scratch: str | Path | None = None
    interface: str | None = None
    protocol: str = "tls"
    progress: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "cluster", self.cluster and str(self.cluster))
        if self.cluster and self.client is not None:
            raise InputError("Give either cluster= or client=, not both.")
        parse_size(self.memory, "--memory")
        parse_size(self.device_memory, "--device-memory")
        for key, names in (("device", ("auto", "cpu", "cuda")), ("protocol", ("tls", "ucx"))):
            try:
                object.__setattr__(self, key, choose(getattr(self, key), names))
            except ValueError as error:
                raise InputError(f"--{key}: {error}") from None
        if (self.cluster, self.device) in (("local", "cuda"), ("cuda", "cpu")):
            raise InputError(
                f"--cluster {self.cluster} and --device {self.device} disagree. Use --cluster cuda "
                "for GPU workers, --cluster local for CPU ones, or --device alone."
            )
        if self.protocol == "ucx" and self.cluster != "cuda":
            raise InputError(
                "--protocol ucx needs --cluster cuda. Others say theirs in the address."
            )
        if self.interface and not self.starts_workers:
            raise InputError(
                "--interface is for workers that we start: add --cluster local or cuda. A site "
                "file has a setting of that name."
            )
        if self.site and self.device not in ("auto", "cuda" if self.site.gpus else "cpu"):
            raise InputError(
                f"--device {self.device} and gpus = {self.site.gpus} in {self.cluster} disagree. "
                "Leave --device out."
            )

    @cached_property
    def site(self) -> Site | None:
        named = str(self.cluster).lower().endswith(".toml")
        return read_site(str(self.cluster)) if named else None

    @property
    def starts_workers(self) -> bool:
        return self.cluster in ("local", "cuda")

    @property
    def joins_cluster(self) -> bool:
        """Whether the workers exist already, so that a plan must ask them what they have."""
        return self.client is not None or bool(
            self.cluster and not (self.starts_workers or self.site)
        )

    def planned_resources(self) -> Resources:
        """What a run on this machine would have. Starts no worker, and no CUDA context."""
        if self.site:
            return self.with_budgets(Sizing.of(self.site, with_client=False).resources())
        resources = self._host_resources()
        if self.cluster != "cuda" and self._device_for("cpu") == "cpu":
            return resources
        budget = parse_size(self.device_memory, "--device-memory")
        try:
            sizes = visible_memory()[: None if self.cluster else 1]
        except InputError as error:
            if not budget:
                raise InputError(f"{error} To plan without one, give --device-memory.") from None
            sizes = [budget]
        return replace(
            resources,
            workers=len(sizes),
            threads=max(allocated_cores() // len(sizes), 1),
            device="cuda",
            device_memory=budget or int(DEVICE_SHARE * (min(sizes) or default_memory())),
        )

    def with_budgets(self, resources: Resources) -> Resources:
        """The resources of a cluster, with any budgets that the user gave for its workers."""
        device_memory = parse_size(self.device_memory, "--device-memory")
        return replace(
            resources,
            worker_memory=parse_size(self.memory, "--memory") or resources.worker_memory,
            device_memory=resources.device_memory and (device_memory or resources.device_memory),
        )

    @contextmanager
    def runner(self, data: Device = "cpu", *, start: bool = True) -> Iterator[Runner]:
        """A runner for data that lives on the device `data`.

        Without `start`, threads stand in for workers and GPUs of our own: enough for planning.
        """
        with ExitStack() as stack:
            progress = stack.enter_context(show_progress(self.progress))
            stack.enter_context(client_threads(work=0))
            if self.joins_cluster or (self.cluster and start):
                yield self._cluster_runner(stack, progress, self._device_for(data))
                return
            resources = Resources(1, allocated_cores(), self._host_resources().memory)
            if start and self._device_for(data) == "cuda":
                card, budget = current_card(), parse_size(self.device_memory, "--device-memory")
                budget = budget or int(DEVICE_SHARE * card.free)
                resources = replace(resources, device="cuda", device_memory=budget, card=card.name)
                stack.callback(trim_pool, 0)
            yield ThreadRunner(resources, progress)

    def _device_for(self, data: Device) -> Device:
        if self.starts_workers:
            return "cuda" if self.cluster == "cuda" else "cpu"
        return "cuda" if (data if self.device == "auto" else self.device) == "cuda" else "cpu"

    def _host_resources(self) -> Resources:
        memory = parse_size(self.memory, "--memory") or default_memory()
        if self.starts_workers:
            return Resources(allocated_cores(), 1, memory, in_process=False)
        return Resources(1, allocated_cores(), memory)

    def _cluster_runner(self, stack: ExitStack, progress: Progress, device: Device) -> Runner:
        from lofistream.engine import workers
        from lofistream.engine.cluster_runner import ClusterRunner
        from lofistream.engine.sites.joining import joined_resources

        client, sizing = self.client, self._sizing()
        if client is None:
            client = stack.enter_context(self._connect(progress))
        addresses, elsewhere = workers.wait_for_workers(client, progress), not self.starts_workers
        marked = workers.gpu_workers(client) if elsewhere and self.device != "cpu" else []
        addresses = marked or addresses
        resources = replace(self._host_resources(), workers=len(addresses))
        if elsewhere:
            workers.check_workers(client, addresses)
            resources = self.with_budgets(
                joined_resources(client, addresses, sizing)
                if sizing
                else workers.worker_resources(client, addresses, None)
            )
        if marked or device == "cuda":
            budget = parse_size(self.device_memory, "--device-memory")
            resources = workers.with_gpus(resources, client, addresses, budget)
            if sizing:  # not every scheduler confines a job to its own cores
                resources = replace(resources, threads=min(resources.threads, sizing.threads))
        runner = ClusterRunner(client, resources, progress, only_marked=bool(marked))
        if self.joins_cluster and resources.device == "cuda":
            stack.callback(runner.return_device_memory)
        return runner

    def _connect(self, progress: Progress) -> AbstractContextManager[Any]:
        from lofistream.engine.clusters import connect
        from lofistream.engine.sites.allocation import allocation_workers
        from lofistream.engine.sites.jobqueue import queued_workers

        if self.site:
            return queued_workers(self.site, progress)
        if meeting := self._meeting():
            return allocation_workers(meeting, progress)
        on_disk = self.scratch and not is_url(self.scratch)
        scratch = Path(str(self.scratch)).expanduser().absolute() if on_disk else None
        return connect(str(self.cluster), scratch, self.interface, self.protocol)

    def _meeting(self) -> Meeting | None:
        """A batch script of ours gives as its cluster the folder in which its nodes meet."""
        folder = Path(str(self.cluster))
        return Meeting(folder) if self.joins_cluster and os.path.isfile(folder / SIZING) else None

    def _sizing(self) -> Sizing | None:
        if meeting := self._meeting():
            return meeting.sizing()
        return Sizing.of(self.site, with_client=False) if self.site else None
