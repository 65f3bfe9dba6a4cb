"""The memory that a series of passes needs, in each place that has a budget."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import zarr  # noqa: F401

from lofistream.arrays.cost import Cost
from lofistream.engine.feed import READS_AHEAD
from lofistream.engine.resources import Resources

# Zarr loads CuPy wherever it is installed, even for a run on the CPU.
CUPY_BYTES = 195 * 10**6 * ("cupy_backends" in sys.modules)
PROCESS_BYTES = 130 * 10**6 + CUPY_BYTES  # Python, the libraries, and the client's BLAS buffers
CLIENT_BYTES = 40 * 10**6  # more, for a cluster's client and any scheduler in its process
CUDA_BYTES = 10**9  # of host memory, for a context and the libraries' code
# A thread's heap keeps some of what an earlier stream freed, and a cache cannot reuse that.
_UNTRIMMED_BYTES = 16 * 10**6
LANE_BYTES = 12 * 10**6  # a thread's stack, heap and BLAS buffers


@dataclass(frozen=True)
class Demand:
    """Bytes. All but the solver's are for one lane."""

    reading: int  # buffers of the source, on the lane's device
    fetching: int  # those on the host that feed a GPU
    fetched: int  # the rows of one read that they bring
    written: int  # one stored object
    bus_threads: int
    tiles: int
    parameters: int
    sums: Cost
    held: int  # by the solver, throughout
    between: int  # and between passes


@dataclass(frozen=True)
class Pool:
    key: str  # its field in an Estimate
    name: str
    option: str
    budget: int
    used: int
    caches: int = 0  # how many lanes keep their caches here

    @property
    def spare(self) -> int:
        return self.budget - self.used

    def cache_room(self, ceiling: int) -> int:
        room = max(min(self.budget, ceiling) - self.used, 0) // self.caches
        return room - self._beside((room + 1) // 2)

    def peak(self, cache: int) -> int:
        return self.used + self.caches * (cache + self._beside(cache))

    def _beside(self, cache: int) -> int:
        return 0 if self.key == "device_memory" else min(cache, _UNTRIMMED_BYTES)


@dataclass(frozen=True)
class Footprint:
    pools: tuple[Pool, ...]

    @property
    def fits(self) -> bool:
        return all(pool.spare >= 0 for pool in self.pools)

    def cache_room(self, ceilings: Mapping[str, int]) -> int:
        """Bytes for each lane's caches."""
        caching = (pool for pool in self.pools if pool.caches)
        return min(pool.cache_room(ceilings.get(pool.key, pool.budget)) for pool in caching)

    def peaks(self, cache: int) -> dict[str, int]:
        return {pool.key: pool.peak(cache) for pool in self.pools}


def slack(resources: Resources) -> int:
    """Bytes of freed blocks that a GPU's allocator may keep."""
    return resources.device_memory // 8


def footprint(demand: Demand, lanes: int, rounds: int, resources: Resources) -> Footprint:
    if resources.device == "cuda":
        return _on_gpus(demand, lanes, rounds, resources)
    sums, per_worker = demand.sums, math.ceil(lanes / resources.workers)
    # The allocator keeps a lane's small buffers between passes, and may hold a second set.
    buffers = LANE_BYTES + demand.reading + 5 * demand.written + 2 * demand.tiles
    # The tree holds every lane's partial sum and their merges, and the network copies them.
    summing = max(sums.accumulator, sums.partial * (2 if resources.in_process else 4))
    earlier_rounds = sums.partial * (rounds > 1)
    finishing = sums.result + max(sums.partial, demand.between)
    process = PROCESS_BYTES + resources.libraries
    client = process + resources.held + demand.held + demand.parameters
    if resources.in_process:
        used = client + lanes * buffers + max(lanes * summing + earlier_rounds, finishing)
        return Footprint((_local(resources, used, lanes),))
    client += CLIENT_BYTES
    idle = process + 2 * demand.parameters
    receiving = earlier_rounds + 2 * min(lanes, 2) * sums.partial
    if resources.worker_memory is None:
        workers = resources.workers * idle + lanes * buffers
        used = client + workers + max(lanes * summing + receiving, finishing)
        return Footprint((_local(resources, used, lanes),))
    each = idle + per_worker * (buffers + summing)
    return Footprint(_apart(resources, client + max(receiving, finishing), each, per_worker))


def _on_gpus(demand: Demand, lanes: int, rounds: int, resources: Resources) -> Footprint:
    """Any worker may be the one that runs the solver, so each is given room for it."""
    sums, threads = demand.sums, demand.bus_threads
    buffers = demand.reading + (READS_AHEAD + 2) * demand.fetched + 2 * demand.tiles
    buffers += (threads + 3) * demand.written
    merging = sums.partial * (1 + 2 * (lanes > 1 or rounds > 1) + (rounds > 1))
    summing = sums.accumulator + sums.partial * (rounds > 1)
    finishing = sums.result + max(sums.partial, demand.between)
    used = 2 * demand.parameters + demand.held + buffers + max(summing, merging, finishing)
    budget = resources.device_memory
    # If it does not fit, this is the budget that would, with that budget's own slack.
    used += max(slack(resources), used // 7 + 1)
    card = Pool("device_memory", "GPU memory", "--device-memory", budget, used, 1)

    # A result comes to the host only if no solver takes it.
    client = resources.held + 2 * demand.parameters + (0 if demand.between else sums.result)
    worker = PROCESS_BYTES + CUDA_BYTES + resources.libraries
    worker += demand.fetching + 5 * threads * demand.written
    if resources.in_process:
        return Footprint((_local(resources, client + worker, 0), card))
    worker += 4 * sums.partial
    if resources.worker_memory is None:
        used = PROCESS_BYTES + 2 * client + resources.workers * worker
        return Footprint((_local(resources, used, 0), card))
    return Footprint((*_apart(resources, PROCESS_BYTES + client, worker + client, 0), card))


def _local(resources: Resources, used: int, caches: int) -> Pool:
    return Pool("memory", "memory", "--memory", resources.memory, used, caches)


def _apart(resources: Resources, client: int, worker: int, caches: int) -> tuple[Pool, Pool]:
    budget = resources.worker_memory or 0
    return (
        Pool("memory", "memory on the client", "its allocation", resources.memory, client),
        Pool("worker_memory", "memory on each worker", "--memory", budget, worker, caches),
    )
