"""What an existing cluster has: which of its workers to use, and their cores and memory."""

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from distributed import Client

from lofistream.arrays.cuda.card import Card, current_card
from lofistream.data.places import place
from lofistream.engine.progress import Progress
from lofistream.engine.resources import (
    DEVICE_SHARE,
    Resources,
    allocated_cores,
    default_memory,
)
from lofistream.errors import ClusterError, InputError, some_of
from lofistream.version import VERSION

WAIT_SECONDS = 120
_WORKER_SHARE = 0.6  # of a worker's limit: Dask starts spilling there


def is_closed(client: Client) -> bool:
    return client.status in ("closing", "closed")


def wait_for_workers(client: Client, progress: Progress, *, only_marked: bool = False) -> list[str]:
    """The workers' addresses, once there is at least one."""
    if is_closed(client):
        raise InputError("The Dask client is closed. Give an open one, or leave client= out.")
    deadline, told = time.monotonic() + WAIT_SECONDS, False
    while not (workers := gpu_workers(client) if only_marked else client.nthreads()):
        if not told:
            kind = "GPU workers" if only_marked else "workers"
            progress.note(f"The cluster has no {kind}; waiting up to {WAIT_SECONDS} s for one.")
            told = True
        if time.monotonic() > deadline:
            raise ClusterError(
                f"No worker joined within {WAIT_SECONDS} s. Start workers and run the command "
                "again; finished work is kept."
            )
        time.sleep(0.2)
    return sorted(workers)


def gpu_workers(client: Client) -> list[str]:
    """Dask-CUDA's workers, and any that were started with the resource GPU."""

    def has_gpu(dask_worker: Any) -> bool:  # nested, so that it needs no lofistream there
        preloads = (preload.name for preload in dask_worker.preloads)
        resources = dask_worker.state.total_resources
        return "dask_cuda.initialize" in preloads or bool(resources.get("GPU"))

    return sorted(a for a, found in client.run(has_gpu, on_error="ignore").items() if found)


def check_workers(client: Client, addresses: list[str]) -> None:
    """Name any worker that lacks this version of lofistream."""

    def version() -> str:  # nested, so that it travels as code rather than as a name to import
        try:
            from lofistream.version import VERSION
        except ImportError:
            return "no lofistream"
        return VERSION

    versions = client.run(version, workers=addresses)
    if wrong := [f"{a} has {v}" for a, v in versions.items() if v != VERSION]:
        raise InputError(f"Install lofistream {VERSION} on every worker: {some_of(wrong)}.")


def check_visible(client: Client, addresses: list[str], locations: list[str]) -> None:
    """Name any worker that cannot see one of `locations`, though this process can."""
    shared = [each for each in locations if not each.startswith("memory:")]  # those are sent
    found = client.run(_hidden, shared, workers=addresses, on_error="ignore")
    for location in shared:
        blind = sorted(address for address, hidden in found.items() if location in hidden)
        if blind and not _hidden([location]):
            raise InputError(
                f"{location} cannot be seen from the worker{'s' * (len(blind) > 1)} "
                f"{some_of(blind)} ({found[blind[0]][location]}). Use a disk or a store that all "
                "workers share, and give them its credentials in their environment."
            )


def _hidden(locations: list[str]) -> dict[str, str]:
    """Why each of those that cannot be seen from here cannot."""
    causes = {}
    for location in locations:
        try:
            if not place(location).exists():
                causes[location] = "it does not exist there"
        except Exception as error:  # each store's library has its own types
            causes[location] = str(error)
    return causes


def worker_resources(client: Client, addresses: list[str], memory: int | None) -> Resources:
    everyone = client.scheduler_info(n_workers=-1)["workers"]
    workers = [everyone[address] for address in addresses]
    # A worker with no limit gets its share of a machine like this one.
    neighbours = math.ceil(len(workers) / len({worker["host"] for worker in workers}))
    default = min(
        int(_WORKER_SHARE * worker["memory_limit"]) or default_memory() // neighbours
        for worker in workers
    )
    return Resources(
        workers=len(workers),
        threads=min(worker["nthreads"] for worker in workers),
        memory=default_memory(),
        worker_memory=memory or default,
        in_process=False,
    )


def with_gpus(
    resources: Resources, client: Client, addresses: list[str], device_memory: int | None
) -> Resources:
    """Each worker proves its GPU. Those that share a card, or a host's cores, divide them."""
    found = client.run(_equipment, workers=addresses, on_error="return")
    for address, outcome in found.items():
        if isinstance(outcome, Exception):
            raise InputError(f"The worker {address} cannot use a GPU. {outcome}")
    hosts = {address: address.rpartition(":")[0] for address in found}
    cards = Counter(card.identity for card, _ in found.values())
    neighbours = Counter(hosts.values())
    free = min(card.free // cards[card.identity] for card, _ in found.values())
    cores = min(cores // neighbours[hosts[address]] for address, (_, cores) in found.items())
    return replace(
        resources,
        threads=max(cores, 1),
        device="cuda",
        device_memory=device_memory or int(DEVICE_SHARE * free),
        card=some_of(sorted({card.name for card, _ in found.values()})),
    )


def _equipment() -> tuple[Card, int]:
    return current_card(), allocated_cores()
