"""The memory that a series of passes needs, in each place that has a budget."""

import math
from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.engine.resources import Resources

PROCESS_BYTES = 130 * 10**6  # Python, the libraries, and the client's BLAS buffers
LANE_BYTES = 12 * 10**6  # a thread's stack, heap and BLAS buffers


@dataclass(frozen=True)
class Demand:
    """Bytes. All but `client` are for one lane."""

    reading: int  # host buffers of the source and the writer
    decoded: int  # one read's rows
    tiles: int
    parameters: int
    sums: Cost
    client: int  # what the client uses between passes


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


@dataclass(frozen=True)
class Footprint:
    pools: tuple[Pool, ...]

    @property
    def fits(self) -> bool:
        return all(pool.spare >= 0 for pool in self.pools)

    @property
    def cache_room(self) -> int:
        """Bytes for each lane's caches."""
        return min(pool.spare // pool.caches for pool in self.pools if pool.caches)

    def peaks(self, cache: int) -> dict[str, int]:
        return {pool.key: pool.used + pool.caches * cache for pool in self.pools}


def footprint(demand: Demand, lanes: int, rounds: int, resources: Resources) -> Footprint:
    sums, on_gpu = demand.sums, resources.device == "cuda"
    per_worker = math.ceil(lanes / resources.workers)
    # The allocator keeps a lane's small buffers between passes, and may hold a second set.
    buffers = LANE_BYTES + demand.reading + (0 if on_gpu else 2 * demand.tiles)
    # The tree holds every lane's partial sum and their merges, and the network copies them.
    tree = sums.partial * (2 if resources.in_process else 4)
    summing = tree if on_gpu else max(sums.accumulator, tree)
    earlier_rounds = sums.partial * (rounds > 1)
    finishing = sums.result + max(sums.partial, demand.client)
    client = PROCESS_BYTES + resources.held + demand.parameters
    caches = 0 if on_gpu else per_worker

    if resources.in_process:
        used = client + lanes * buffers + max(lanes * summing + earlier_rounds, finishing)
        pools = [Pool("memory", "memory", "--memory", resources.memory, used, caches)]
    else:
        worker = PROCESS_BYTES + 2 * demand.parameters + per_worker * buffers
        receiving = earlier_rounds + 2 * min(lanes, 2) * sums.partial
        if resources.worker_memory is None:
            workers = resources.workers * worker
            used = client + workers + max(lanes * summing + receiving, finishing)
            pools = [
                Pool("memory", "memory", "--memory", resources.memory, used, 0 if on_gpu else lanes)
            ]
        else:
            used = client + max(receiving, finishing)
            each = worker + per_worker * summing
            pools = [
                Pool("memory", "memory on the client", "its allocation", resources.memory, used),
                Pool(
                    "worker_memory",
                    "memory on each worker",
                    "--memory",
                    resources.worker_memory,
                    each,
                    caches,
                ),
            ]
    if on_gpu:
        used = demand.parameters + 2 * (demand.decoded + demand.tiles) + sums.accumulator
        pools.append(
            Pool("device_memory", "GPU memory", "--device-memory", resources.device_memory, used, 1)
        )
    return Footprint(tuple(pools))
