"""A stream's lanes on the workers: placing them, running a round, and surviving a loss."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef

from lofistream.arrays.blas_threads import blas_threads
from lofistream.arrays.device import Device
from lofistream.arrays.tile import Ranges
from lofistream.engine.lane import Lane
from lofistream.engine.parcel import Parcel
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.runner import ATTEMPTS, Runner, WorkerLost
from lofistream.errors import ClusterError, StoreError, some_of

OUTAGE_SECONDS = (5, 30)  # the waits between attempts, while an object store is failing


class Lanes:
    """One for each of `bounds`. They and their caches live on the workers as long as this does."""

    def __init__(self, features: Features, plan: Plan, runner: Runner, bounds: Ranges) -> None:
        self._features, self._plan, self._runner, self._bounds = features, plan, runner, bounds
        self._placed: list[Any] = []
        self._maps: list[Any] = []

    def round(
        self, work: Pass, shared: list[Any], ranges: Ranges, on_rows: Callable[[int], None]
    ) -> list[Parcel]:
        """One or two partial sums over `ranges`. `shared` holds `work` from round to round."""
        runner, waits, deaths = self._runner, list(OUTAGE_SECONDS), 0
        while deaths < ATTEMPTS:
            try:
                return self._compute(work, shared, ranges, on_rows)
            except WorkerLost as error:
                runner.progress.note(f"A worker was lost ({error}); repeating the round.")
                self._placed, deaths = [], deaths + 1
                shared.clear()
            except StoreError:
                if not waits:
                    raise
                runner.progress.note(f"The object store failed; trying again in {waits[0]} s.")
                time.sleep(waits.pop(0))
        raise ClusterError(
            f"Workers died {ATTEMPTS} times on {self._culprit(work, ranges)}. "
            "See their logs; if they ran out of memory, lower --memory."
        )

    def _compute(
        self,
        work: Pass,
        shared: list[Any],
        ranges: Ranges,
        on_rows: Callable[[int], None],
        witness: Callable[..., None] | None = None,
    ) -> list[Parcel]:
        """One graph: a task for each lane, then a fixed binary tree of merges.

        The last merge is left to the client, which saves the largest sum a trip between workers.
        """
        runner, token, over = self._runner, uuid.uuid4().hex, threading.Event()
        if not self._placed:
            self._place()
        if len(shared) < len(ranges):
            shared.clear()
            shared.extend(runner.share(work, len(self._bounds)))

        def on_tile(rows: int) -> None:
            if over.is_set():  # another lane failed, or the user interrupted
                raise CancelledError
            on_rows(rows)

        watch: Callable[[int], None] | None = on_tile if runner.resources.in_process else None
        level: list[Any] = [(f"lane-{token}", index) for index in range(len(ranges))]
        lanes = {key: index for index, key in enumerate(level)}
        graph = {
            key: Task(
                key, Lane.sum, lane, maps, its_work, rows, watch,
                witness and partial(witness, lanes[key]),
            )
            for key, lane, maps, its_work, rows in zip(
                level, self._placed, self._maps, shared, ranges, strict=False
            )
        }  # fmt: skip
        while len(level) > 2:
            merged = []
            for pair in zip(level[::2], level[1::2], strict=False):
                key = (f"merge-{token}", len(graph))
                lanes[key] = lane = lanes[pair[0]]
                graph[key] = Task(key, _merge, shared[lane], self._plan.device, *map(TaskRef, pair))
                merged.append(key)
            level = merged + level[2 * len(merged) :]
        with blas_threads(self._plan.blas_threads):
            partials = runner.compute(graph, level, lanes, over.set)
        if not watch:
            on_rows(sum(stop - start for start, stop in ranges))
        return partials

    def _place(self) -> None:
        runner, source, plan = self._runner, self._features.source, self._plan
        runner.require_visible(source.locations())
        # The lanes of lost workers move in with the others, and share their memory.
        plan = plan.with_caches(1 / runner.crowding)
        lanes = [Lane(source.part(*rows), plan) for rows in self._bounds]
        self._maps = runner.share(self._features.maps, len(lanes))
        self._placed = runner.place(lanes)

    def _culprit(self, work: Pass, ranges: Ranges) -> str:
        """Try once more, a chunk at a time, with each lane saying where it is."""
        source, plan = self._features.source, self._plan.with_caches(0)
        if 1 < source.chunk_rows < plan.read_rows:
            plan = replace(plan, read_rows=source.chunk_rows)
        careful = Lanes(self._features, plan, self._runner, ranges)
        with self._runner.witnessing() as (witness, last_seen), suppress(WorkerLost):
            careful._compute(work, [], ranges, lambda _: None, witness)
        name = next(iter(source.fields))
        chunks = [f"the {b - a:,} rows from {source.locate(name, a)}" for a, b in last_seen]
        return some_of(chunks) or f"rows {ranges[0][0]:,} to {ranges[-1][1]:,}"


def _merge(work: Pass, device: Device, first: Parcel, second: Parcel) -> Parcel:
    return Parcel(work.merge(first.open(device), second.open(device)))
