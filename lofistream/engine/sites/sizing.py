"""How a site's cores and memory are divided between workers and the client."""

from dataclasses import dataclass, replace

from lofistream.engine.resources import ALLOCATION_SHARE, DEVICE_SHARE, Resources, default_memory
from lofistream.engine.sites.settings import Site

BUDGET = "host-memory"  # the Dask resource under which a worker states its budget


@dataclass(frozen=True)
class Sizing:
    """What a node needs to know of its site. It travels as JSON."""

    nodes: int
    workers: int  # on each node
    cores: int
    memory: int
    client_memory: int  # set aside on every node, as the plan takes all workers to be equal
    gpu_memory: int  # 0 for CPU workers
    interface: str | None
    node_scratch: str | None
    connect_wait: int

    @classmethod
    def of(cls, site: Site, *, with_client: bool) -> "Sizing":
        """`with_client`: the run's own process is on the first node, not on a login node."""
        return cls(
            site.nodes,
            site.node_workers,
            site.cores,
            site.memory,
            (site.client_memory or site.memory // 4) * with_client,
            site.gpu_memory if site.gpus and site.gpu_memory else 0,
            site.interface,
            site.node_scratch,
            site.connect_wait,
        )

    def within(self, cores: int, memory: int | None) -> "Sizing":
        """For a node that was granted less than was asked for."""
        granted = min(self.memory, memory or self.memory)
        client = self.client_memory * granted // self.memory
        return replace(self, cores=min(self.cores, cores), memory=granted, client_memory=client)

    @property
    def threads(self) -> int:
        """Of each worker. Its lanes, times their BLAS threads, stay within this."""
        return self.cores // self.workers

    @property
    def worker_budget(self) -> int:
        return int(ALLOCATION_SHARE * (self.memory - self.client_memory)) // self.workers

    def resources(self) -> Resources:
        """What the workers will have, once they all have started."""
        return Resources(
            workers=self.nodes * self.workers,
            threads=self.threads,
            memory=int(ALLOCATION_SHARE * self.client_memory) or default_memory(),
            worker_memory=self.worker_budget,
            in_process=False,
            device="cuda" if self.gpu_memory else "cpu",
            device_memory=int(DEVICE_SHARE * self.gpu_memory),
        )
