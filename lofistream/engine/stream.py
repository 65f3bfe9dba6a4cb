"""Streams: a series of passes over the same features, under one plan."""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from dask.task_spec import Task, TaskRef

from lofistream.arrays.blas_threads import blas_threads
from lofistream.arrays.device import Array, Device, map_arrays, namespace, to_host
from lofistream.data.writing import Sink, new_store
from lofistream.engine.lane import Lane
from lofistream.engine.parcel import Parcel
from lofistream.engine.passes import Features, Pass, Result, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.runner import ATTEMPTS, Runner, WorkerLost
from lofistream.errors import ClusterError, InputError


class Stream:
    """Lanes, with their caches, live on the workers from entering to leaving."""

    def __init__(self, features: Features, plan: Plan, runner: Runner) -> None:
        self.features, self.plan, self._runner = features, plan, runner
        self.device = runner.device  # of the solvers
        self.passes = 0
        self._unreported = plan.estimate.seconds
        self._lanes: list[Any] = []
        self._maps: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.progress.advance(self._unreported)
        self._lanes, self._maps = [], None
        self._runner.release()

    def sum(self, statistic: Statistic[Result]) -> Result:
        return self.run(Pass((statistic,)))[0]

    def run(self, work: Pass) -> list[Any]:
        """One pass. Returns the result of each of its statistics, on the host."""
        return to_host(self.run_on_device(work))

    def run_on_device(self, work: Pass) -> list[Any]:
        """The same, with results left on `device` for a solver."""
        total = None
        shared: list[Any] = []
        for index in range(self.plan.rounds):
            partials = self._round_with_retries(work, shared, self.plan.ranges(index))
            while partials:
                partial = partials.pop(0).open(self.device)
                total = partial if total is None else work.merge(total, partial)
                del partial
        assert total is not None
        self.passes += 1
        map_arrays(_refuse_overflow, total)
        return [s.finish(t, self.plan.rows) for s, t in zip(work.statistics, total, strict=True)]

    def write(
        self,
        work: Pass,
        path: Path,
        kind: str,
        *,
        compress: bool = False,
        finish: Callable[[Path], None] = lambda _: None,
        **facts: Any,
    ) -> list[Any]:
        """One pass that also writes the arrays `work.writes` to a new store, and commits it.

        `finish` may add to the store's folder before the commit.
        """
        assert self.plan.layout, "the plan has no pass that writes"
        with new_store(path, kind, **facts) as draft:
            fields = work.written(self.features.fields)
            sink = Sink(draft, fields, self.plan.rows, self.plan.layout, compress=compress)
            results = self.run(replace(work, sink=sink))
            sink.verify()
            finish(draft.path)
        return results

    def _round_with_retries(
        self, work: Pass, shared: list[Any], ranges: list[tuple[int, int]]
    ) -> list[Any]:
        runner, source = self._runner, self.features.source
        for _ in range(ATTEMPTS):
            try:
                if not self._lanes:
                    lanes = [Lane(source.part(*rows), self.plan) for rows in self.plan.lanes]
                    self._lanes, self._maps = runner.place(lanes), runner.share(self.features.maps)
                if not shared:
                    shared.append(runner.share(work))
                return self._round(shared[0], ranges)
            except WorkerLost as error:
                runner.progress.note(f"A worker was lost ({error}); repeating the round.")
                self._lanes = []
                shared.clear()
        raise ClusterError(
            f"Workers died {ATTEMPTS} times on rows {ranges[0][0]:,} to {ranges[-1][1]:,}. "
            "See their logs; if they ran out of memory, lower --memory."
        )

    def _round(self, work: Any, ranges: list[tuple[int, int]]) -> list[Any]:
        """One graph: a task for each lane, then a fixed binary tree of merges.

        The last merge is left to the client, which saves the largest sum a trip between workers.
        """
        token, over = uuid.uuid4().hex, threading.Event()

        def on_rows(rows: int) -> None:
            if over.is_set():  # another lane failed, or the user interrupted
                raise CancelledError
            self._report(rows)

        watch: Callable[[int], None] | None = on_rows if self._runner.resources.in_process else None
        level: list[Any] = [(f"lane-{token}", index) for index in range(len(ranges))]
        lanes = {key: index for index, key in enumerate(level)}
        graph = {
            key: Task(key, Lane.sum, lane, self._maps, work, rows, watch)
            for key, lane, rows in zip(level, self._lanes, ranges, strict=False)
        }
        while len(level) > 2:
            merged = []
            for pair in zip(level[::2], level[1::2], strict=False):
                key = (f"merge-{token}", len(graph))
                graph[key] = Task(key, _merge, work, self.plan.device, *map(TaskRef, pair))
                lanes[key] = lanes[pair[0]]
                merged.append(key)
            level = merged + level[2 * len(merged) :]
        with blas_threads(self.plan.blas_threads):
            partials = self._runner.compute(graph, level, lanes, over.set)
        if not watch:
            self._report(sum(stop - start for start, stop in ranges))
        return partials

    def _report(self, rows: int) -> None:
        estimate = self.plan.estimate
        seconds = estimate.seconds * rows / (self.plan.rows * estimate.passes)
        # A solver may need more passes than planned: slow down rather than pass the end.
        seconds = min(seconds, self._unreported * rows / (1.05 * self.plan.rows))
        self._unreported -= seconds
        self._runner.progress.advance(seconds)


def single_pass(features: Features, work: Pass, runner: Runner, step: str = "") -> Stream:
    """A stream planned for `work` alone. `step` is what to tell the user, if anything."""
    plan = plan_passes(features, [(work, 1)], runner.resources)
    if step:
        runner.progress.step(step, plan.estimate.seconds)
    return Stream(features, plan, runner)


def run_once(features: Features, work: Pass, runner: Runner, step: str = "") -> list[Any]:
    with single_pass(features, work, runner, step) as stream:
        return stream.run(work)


def write_once(
    features: Features, work: Pass, runner: Runner, path: Path, kind: str, step: str, **more: Any
) -> None:
    with single_pass(features, work, runner, step) as stream:
        stream.write(work, path, kind, **more)


def _merge(work: Pass, device: Device, first: Parcel, second: Parcel) -> Parcel:
    return Parcel(work.merge(first.open(device), second.open(device)))


def _refuse_overflow(array: Array) -> Array:
    if array.dtype.kind == "f" and not namespace(array).isfinite(array).all():
        raise InputError('The sums overflowed. Scale the data down, or set precision = "float64".')
    return array
