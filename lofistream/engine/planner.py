"""The planner: from the stated costs of a series of passes, the fastest plan that fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import array_bytes
from lofistream.arrays.kernels import CACHE_LINE
from lofistream.arrays.tile import row_bytes
from lofistream.data.sink import Layout, file_count
from lofistream.data.source import ReadCost, sides
from lofistream.engine import rates
from lofistream.engine.footprint import Demand, Footprint, footprint, slack
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.resources import Resources
from lofistream.errors import BudgetError, format_bytes
from lofistream.features.base import trace_maps

ROUND_SECONDS = 20.0
READ_BYTES = 2**23
GPU_READ_BYTES = 2**27
TILE_BYTES = {"cpu": 2**22, "cuda": 2**30}
TILE_ROWS = {"cpu": 2**14, "cuda": 2**18}
BUS_THREADS = 12
CHUNK_BYTES, CHUNK_ROWS = 2**23, 2**16
SHARD_BYTES = 2**28


@dataclass(frozen=True)
class Client:
    """The solver's part in a series of passes. It lies on a GPU if they run on one."""

    held: int = 0  # bytes held from the first pass to the last, such as a Lanczos basis
    between: int = 0  # more bytes, used only while no pass is running
    seconds: float = 0


def plan_passes(
    features: Features,
    passes: Sequence[tuple[Pass, int]],
    resources: Resources,
    client: Client = Client(),
) -> Plan:
    """Plan each of `passes`, with the number of times that it is expected to run.

    Raises BudgetError if nothing fits. No row is read.
    """
    resources = replace(resources, libraries=max(resources.libraries, features.source.libraries))
    job = _Job(features, passes, resources, client)
    best: Plan | None = None
    for lanes in job.lane_counts():
        # Smaller reads, tiles and shards are tried only while the larger ones do not fit.
        for shrink in (1, 4, 16, 64, 256):
            plan, needs = job.shape(lanes, shrink)
            if needs.fits:
                plan = job.complete(plan, needs)
                if best is None or plan.estimate.seconds < best.estimate.seconds:
                    best = plan
                break
    if best is None:
        pool = min(needs.pools, key=lambda pool: pool.spare)
        raise BudgetError(
            "This job",
            f"needs at least {format_bytes(pool.used * 1.005)} of {pool.name}, but the budget is "
            f"{format_bytes(pool.budget)}. Raise {pool.option}, or lower the width or the rank.",
            pool.used,
        )
    return best


class _Job:
    def __init__(
        self,
        features: Features,
        passes: Sequence[tuple[Pass, int]],
        resources: Resources,
        client: Client,
    ) -> None:
        self.source, self.resources, self.client = features.source, resources, client
        self.fetched, self.direct = sides(self.source, resources.device)
        self.fields, self.mapping = trace_maps(features.maps, self.source.fields)
        held = Cost(accumulator=self.mapping.accumulator)  # what the maps keep in each lane
        self.costs = [(work.cost(self.fields) + held, repeats) for work, repeats in passes]
        self.passes = sum(repeats for _, repeats in passes)
        self.written = next((w.written(self.fields) for w, _ in passes if w.writes), {})
        self.parameters = array_bytes(features.maps) + max(array_bytes(w) for w, _ in passes)
        self.largest = Cost(*map(max, zip(*(vars(c).values() for c, _ in self.costs), strict=True)))

    def lane_counts(self) -> Iterator[int]:
        """One lane for each thread, then fewer, down to one."""
        resources = self.resources
        lanes = resources.workers * (resources.threads if resources.device == "cpu" else 1)
        lanes = min(lanes, self.source.rows)
        while lanes:
            yield lanes
            lanes = resources.workers if lanes // 2 < resources.workers < lanes else lanes // 2

    def shape(self, lanes: int, shrink: int) -> tuple[Plan, Footprint]:
        """The ranges of rows for a number of lanes, and the memory they need without caches."""
        resources, rows = self.resources, self.source.rows
        lane_rows = math.ceil(rows / lanes)
        # A tile's own arrays should stay in cache; one that is only a view of a read may be larger.
        device, size = resources.device, row_bytes(self.source.fields)
        widest = max(
            self.mapping.scratch, self.largest.scratch, size // (5 if device == "cpu" else 1), 1
        )
        tile_rows = (
            min(max(self._afforded(TILE_BYTES[device]) // widest, 512), TILE_ROWS[device]) // shrink
        )
        piece_rows, read_rows, bus_threads = 0, self._read_rows(tile_rows, shrink, lanes), 0
        if device == "cuda":
            piece_rows, read_rows = self._gpu_reads(tile_rows, shrink)
            bus_threads = max(min(resources.threads, BUS_THREADS) // math.isqrt(shrink), 1)
        tile_rows = min(tile_rows, read_rows, lane_rows)
        fetch, read = self._read_costs(piece_rows, min(read_rows, lane_rows), bus_threads)

        slowest = fetch.seconds + read.seconds + self._seconds(self.mapping + self.largest)
        # A round must also be long beside the time it takes to gather its sum.
        round_seconds = max(ROUND_SECONDS, 10 * self._gather_seconds(self.largest, lanes))
        rounds = math.ceil(lane_rows * slowest / round_seconds) or 1
        round_rows = math.ceil(lane_rows / rounds)
        layout = self._layout(round_rows, shrink) if self.written else None
        if layout:
            round_rows = _round_up(round_rows, layout.object_rows)
            lane_rows = _round_up(lane_rows, layout.object_rows)
        lanes = math.ceil(rows / lane_rows)
        threads = max(1, resources.threads // math.ceil(lanes / resources.workers))
        plan = Plan(
            rows, lane_rows, round_rows, read_rows, piece_rows, tile_rows, layout,
            1 if bus_threads else threads, bus_threads, device, slack(resources),
            decoded_cache=0, mapped_cache=0, estimate=Estimate(),
        )  # fmt: skip
        demand = Demand(
            reading=read.memory,
            fetching=fetch.memory,
            fetched=min(read_rows, lane_rows) * row_bytes(self.fetched.fields)
            if self.fetched
            else 0,
            written=layout.object_rows * row_bytes(self.written) if layout else 0,
            bus_threads=bus_threads,
            tiles=tile_rows * (self.mapping.scratch + self.largest.scratch),
            parameters=self.parameters,
            sums=self.largest,
            held=self.client.held,
            between=self.client.between,
        )
        return plan, footprint(demand, lanes, plan.rounds, resources)

    def complete(self, plan: Plan, needs: Footprint) -> Plan:
        """Spend the spare memory on caches, and estimate the time."""
        lanes, rows = len(plan.lanes), plan.lane_rows
        # Only products use a lane's extra BLAS threads, and not perfectly.
        speedup = 1 + 0.8 * (plan.blas_threads - 1) if plan.device == "cpu" else 1
        fetch, read = self._read_costs(plan.piece_rows, min(plan.read_rows, rows), plan.bus_threads)
        reading = fetch.seconds + read.seconds
        mapping = self._seconds(self.mapping, speedup)
        # Each array of a cached tile is padded to a cache line, and reads may halve the tiles.
        padding = math.ceil(4 * CACHE_LINE * len(self.fields) / plan.tile_rows)
        sizes = (row_bytes(self.source.fields) + padding, row_bytes(self.fields) + padding)
        room = needs.cache_room(self.resources.ceilings)
        decoded, mapped, saved = self._cached_rows(rows, room, sizes, reading, mapping)
        writing = row_bytes(self.written) / (rates.WRITING * math.sqrt(plan.bus_threads or 1))
        seconds = rows * (self.passes * (reading + mapping) + writing) - saved
        for cost, repeats in self.costs:
            gathering = plan.rounds * self._gather_seconds(cost, lanes)
            seconds += repeats * (rows * self._seconds(cost, speedup) + gathering)
        mapped_passes = self.passes - (self.passes - 1) * mapped / rows
        operations = mapped_passes * self.mapping.operations
        operations += sum(repeats * cost.operations for cost, repeats in self.costs)
        work = mapped_passes * self.mapping.work + sum(n * cost.work for cost, n in self.costs)
        caches = (decoded * sizes[0], mapped * sizes[1])
        estimate = Estimate(
            passes=self.passes,
            operations=operations * plan.rows,
            seconds=seconds + self.client.seconds,
            product_seconds=rows * self._seconds(Cost(work=work), speedup) + self.client.seconds,
            solver_work=self.client.seconds * rates.FLOPS[plan.device],
            disk=plan.rows * row_bytes(self.written),
            files=file_count(self.written, plan.rows, plan.layout) if plan.layout else 0,
            **needs.peaks(sum(caches)),
        )
        return replace(plan, decoded_cache=caches[0], mapped_cache=caches[1], estimate=estimate)

    def _cached_rows(
        self, rows: int, room: int, sizes: tuple[int, int], reading: float, mapping: float
    ) -> tuple[int, int, float]:
        """How many of a lane's rows to keep decoded and mapped, and the seconds that saves."""
        small, large = sizes
        options = [(0, 0), (min(rows, room // small), 0), (0, min(rows, room // large))]
        if large > small and room > rows * small:  # all decoded, and as many as fit mapped
            mapped = min(rows, (room - rows * small) // (large - small))
            options.append((rows - mapped, mapped))

        def saved(option: tuple[int, int]) -> float:
            decoded, mapped = option
            each_pass = decoded * reading + mapped * (reading + mapping)
            return (self.passes - 1) * each_pass - (
                decoded * small + mapped * large
            ) / rates.CACHING[self.resources.device]

        best = max(options, key=saved)
        return *best, saved(best)

    def _afforded(self, size: int) -> int:
        """On a small GPU, buffers must leave most of the budget to the cache."""
        on_gpu = self.resources.device == "cuda"
        return min(size, self.resources.device_memory // 48) if on_gpu else size

    def _read_costs(
        self, piece_rows: int, read_rows: int, threads: int
    ) -> tuple[ReadCost, ReadCost]:
        """Of the arrays that host `threads` fetch for a GPU, and of the others."""
        rows, nothing = self.source.rows, ReadCost(0, 0)
        direct = self.direct.read_cost(min(read_rows, rows)) if self.direct else nothing
        if not self.fetched:
            return nothing, direct
        piece, size = self.fetched.read_cost(min(piece_rows, rows)), row_bytes(self.fetched.fields)
        seconds = max((piece.seconds + size / rates.FRESH_MEMORY) / threads, size / rates.BUS)
        pinned = 2 * min(piece_rows, rows) * size  # CuPy rounds its size up to a power of two
        busy = min(threads, math.ceil(rows / piece_rows) + 1)
        return ReadCost(seconds, busy * (piece.memory + pinned)), direct

    def _gpu_reads(self, tile_rows: int, shrink: int) -> tuple[int, int]:
        """The rows of a host thread's piece, and of a read: a whole number of pieces or tiles."""
        size = row_bytes(self.source.fields)
        piece_rows = self._read_rows(1, shrink * (READ_BYTES // self._afforded(READ_BYTES)), 1)
        wanted = min(self._afforded(GPU_READ_BYTES) // size, 2**22) // shrink
        step = piece_rows if self.source.chunk_rows > 1 else tile_rows
        return piece_rows, step * max(max(wanted, tile_rows) // step, 1)

    def _read_rows(self, tile_rows: int, shrink: int, lanes: int) -> int:
        """Whole stored chunks where memory allows, and enough of them to fill a tile."""
        size, chunk = row_bytes(self.source.fields), self.source.chunk_rows
        wanted = max(min(READ_BYTES // size, 2**18) // shrink, tile_rows)
        # Every read of a taller chunk decodes all of it, so reads are as tall as they can be.
        tallest = max(self._lane_budget(lanes) // 4, 32 * READ_BYTES) // (size * shrink)
        if chunk <= max(tallest, wanted):
            return chunk * max(1, round(wanted / chunk))
        return max(tallest, 1)

    def _lane_budget(self, lanes: int) -> int:
        resources = self.resources
        if resources.device == "cuda":  # its host threads read small pieces
            return 0
        if resources.worker_memory:
            return resources.worker_memory // math.ceil(lanes / resources.workers)
        return resources.memory // lanes

    def _layout(self, round_rows: int, shrink: int) -> Layout:
        """Objects that divide a round: single chunks, or shards past a thousand files."""
        size = row_bytes(self.written)
        least = min(CHUNK_BYTES, CHUNK_ROWS * size)
        target = min(max(self.source.rows * size // 1000, least), SHARD_BYTES) // shrink
        object_rows = math.ceil(round_rows / math.ceil(round_rows * size / target))
        chunks = max(1, object_rows * size // CHUNK_BYTES)
        chunk_rows = math.ceil(object_rows / chunks)
        return Layout(chunk_rows, _round_up(object_rows, chunk_rows))

    def _seconds(self, cost: Cost, speedup: float = 1) -> float:
        return rates.row_seconds(replace(cost, work=cost.work / speedup), self.resources.device)

    def _gather_seconds(self, cost: Cost, lanes: int) -> float:
        """Scheduling one round, and carrying its sums up the tree."""
        local = self.resources.in_process
        task = rates.TASK_SECONDS["threads" if local else "cluster"]
        hop = cost.partial / rates.NETWORK
        if local or (self.resources.device, lanes) == ("cuda", 1):
            hop = cost.partial / rates.CACHING[self.resources.device]
        return max(math.log2(lanes), 1) * (task + hop) + (lanes - 1) * task / 4 + hop * (lanes > 1)


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
