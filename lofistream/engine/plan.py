"""A plan: everything about how a series of passes runs that could change a bit of its results."""

import math
from dataclasses import dataclass, replace

from lofistream.arrays.device import Device
from lofistream.data.sink import Layout


@dataclass(frozen=True)
class Estimate:
    """What some passes will use. Memory is a peak; the rest adds up."""

    passes: int = 0
    operations: float = 0
    seconds: float = 0
    product_seconds: float = 0  # of those, in matrix products and solvers
    solver_work: float = 0  # float32 operations between the passes
    disk: int = 0
    files: int = 0
    memory: int = 0  # the client and the workers on its machine
    worker_memory: int = 0  # each worker with a budget of its own
    device_memory: int = 0

    @property
    def peaks(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.endswith("memory")}

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            **{
                name: max(mine, theirs) if name.endswith("memory") else mine + theirs
                for (name, mine), theirs in zip(
                    vars(self).items(), vars(other).values(), strict=True
                )
            }
        )


@dataclass(frozen=True)
class Plan:
    rows: int
    lane_rows: int
    round_rows: int  # of each lane
    read_rows: int
    piece_rows: int  # of a read, that one of a GPU's host threads fetches
    tile_rows: int
    layout: Layout | None  # of what is written; lanes and rounds hold whole objects
    blas_threads: int
    bus_threads: int  # host threads that feed a GPU, and that write what it makes
    device: Device
    slack: int  # bytes of freed blocks that a GPU's allocator may keep
    decoded_cache: int  # bytes in each lane, for the source's rows
    mapped_cache: int  # and for their features
    estimate: Estimate

    @property
    def lanes(self) -> list[tuple[int, int]]:
        starts = range(0, self.rows, self.lane_rows)
        return [(start, min(start + self.lane_rows, self.rows)) for start in starts]

    @property
    def rounds(self) -> int:
        return math.ceil(self.lane_rows / self.round_rows)

    def with_caches(self, share: float) -> "Plan":
        decoded, mapped = int(share * self.decoded_cache), int(share * self.mapped_cache)
        return replace(self, decoded_cache=decoded, mapped_cache=mapped)
