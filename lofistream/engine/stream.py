"""Streams: a series of passes over the same features, under one plan."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from lofistream.arrays.device import array_bytes, arrays_in, namespace, to_host
from lofistream.data.places import is_url, reaching_stores, remove
from lofistream.data.sink import Sink
from lofistream.data.trees import content_digest
from lofistream.data.writing import Draft, new_store
from lofistream.engine.checkpoints import Checkpoints, Where
from lofistream.engine.effort import Effort, pass_effort
from lofistream.engine.lanes import Lanes
from lofistream.engine.passes import Features, Pass, Result, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.runner import Runner, trim_heap
from lofistream.engine.snapshots import load_snapshot
from lofistream.engine.tally import Tally
from lofistream.errors import ClusterError, InputError, some_of
from lofistream.linalg.keeper import Keeper
from lofistream.naming import digest

_LARGE_SUM_BYTES = 2**23


class Stream:
    """Lanes, with their caches, live on the workers from entering to leaving."""

    def __init__(self, features: Features, plan: Plan, runner: Runner) -> None:
        self.features, self.plan, self._runner = features, plan, runner
        self.device = runner.device  # of the solvers
        self.passes = 0
        self._warm = False  # whether a pass has filled the caches
        self._unreported = plan.estimate.seconds
        self._lanes = Lanes(features, plan, runner, plan.lanes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.progress.advance(self._unreported)
        self._runner.progress.count(*Effort(solver_work=self.plan.estimate.solver_work))
        del self._lanes
        self._runner.release()

    def sum(self, statistic: Statistic[Result]) -> Result:
        return self.run(Pass((statistic,)))[0]

    def run(self, work: Pass) -> list[Any]:
        """One pass. Returns the result of each of its statistics, on the host."""
        return to_host(self.run_on_device(work))

    def run_on_device(self, work: Pass) -> list[Any]:
        """The same, with results left on `device` for a solver."""
        checkpoints = self._runner.checkpoints
        if not (scope := checkpoints.scope):
            return self._run(work, None, None)
        where = cache(lambda: scope / f"pass-{self._name(work)}")
        if self.plan.rounds > 1:
            where()  # now, since it lists the source's store, which may be what fails
        return self._run(work, where, load_snapshot(where()) if checkpoints.resuming else None)

    def write(
        self,
        work: Pass,
        path: Path,
        kind: str,
        *,
        compress: bool = False,
        finish: Callable[[Draft], None] = lambda _: None,
        **facts: Any,
    ) -> list[Any]:
        """One pass that also writes the arrays `work.writes` to a new store, and commits it.

        `finish` may add to the store before the commit.
        """
        name = digest(self._name(work), compress) if self.plan.rounds > 1 else ""
        with reaching_stores(), self._alone_at(path), new_store(path, kind, name, **facts) as draft:
            where = (lambda: draft.checkpoints) if name else None
            for tally in self._beginnings(draft):
                fields = work.written(self.features.fields)
                assert tally.layout, "the plan has no pass that writes"
                sink = Sink(draft, fields, self.plan.rows, tally.layout, compress=compress)
                results = to_host(self._run(replace(work, sink=sink), where, tally))
                if not (absent := sink.absent_keys()):
                    finish(draft)
                    return results
            remove(draft.checkpoints)  # they vouch for rows that are not there
            raise ClusterError(
                f"The workers' output is missing from {draft.path} ({some_of(absent)}). "
                "The client and the workers must share that folder; set --out or --scratch."
            )

    @contextmanager
    def keeping(self, name: str) -> Iterator[Keeper]:
        """For a solver's loop. `name` must change with all that its states depend on, apart from
        the stage's own data and settings."""
        with self._runner.checkpoints.within(f"{name}-{self.device}"):
            yield _Keeper(self, self._runner.checkpoints)

    def once(self, name: str, compute: Callable[[], Result]) -> Result:
        """The value of `compute`, which a resumed stage need not compute again."""
        with self.keeping(name) as keeper:
            if (value := keeper.recall()) is None:
                before, value = self.passes, compute()
                self._runner.checkpoints.keep(value, self.passes - before)
            return value

    def pass_over(self, rows: float) -> None:
        """Count `rows` that an earlier run summed as done, but not as time spent."""
        estimate = self.plan.estimate
        share = min(rows / (self.plan.rows * estimate.passes), 0.9)
        seconds = min(estimate.seconds * share, 0.9 * self._unreported)
        self._unreported -= seconds
        self._runner.progress.skip(seconds)

    def _alone_at(self, path: Path) -> AbstractContextManager[Any]:
        """On a disk each writer has a draft of its own; in an object store they would mix."""
        if not is_url(path):
            return nullcontext()
        return self._runner.leasing(path.with_name(f"{path.name}.writer"))

    def _beginnings(self, draft: Draft) -> Iterator[Tally]:
        """Where an earlier run left off; and the start, in case some of its rows have been lost."""
        layout, kept = self.plan.layout, draft.taken_up and load_snapshot(draft.checkpoints)
        # Much larger objects than were planned for would not fit the budget.
        if kept and layout and kept.layout.object_rows <= 2 * layout.object_rows:
            yield kept
        draft.clear()
        yield Tally(self.plan.lanes, layout)

    def _run(self, work: Pass, where: Where | None, tally: Tally | None) -> list[Any]:
        runner, plan, shared = self._runner, self.plan, []  # type: ignore[var-annotated]
        tally = tally or Tally(plan.lanes, None)
        if done := plan.rows - tally.rows_left:
            self.pass_over(done)
            if tally.left:
                runner.progress.note(f"resuming a pass after {done:,} of {plan.rows:,} rows")
        planned, rounds = tally.follows(plan), list(tally.rounds(plan))
        for index, ranges in enumerate(rounds, 1):
            runner.progress.locate(f"pass {self.passes + 1}, round {index} of {len(rounds)}")
            # Another plan's ranges would not match what the lanes cache.
            lanes = (
                self._lanes
                if planned
                else Lanes(self.features, plan.with_caches(0), runner, ranges)
            )
            try:
                partials = lanes.round(work, shared, ranges, self._report)
            except BaseException as error:
                if not isinstance(error, InputError):
                    with suppress(Exception):  # the first failure is the one to report
                        runner.checkpoints.save(where if tally.total is not None else None, tally)
                raise
            tally = tally.after(ranges, tally.total)
            while partials:
                partial = partials.pop(0).open(self.device)
                total = partial if tally.total is None else work.merge(tally.total, partial)
                tally = replace(tally, total=total)
                del partial, total
            if tally.left or not work.writes:  # a finished store is committed instead
                runner.checkpoints.pause(where, where and tally)
        self.passes += 1
        runner.progress.count(*pass_effort(self.features, work, plan, plan.rows - done, self._warm))
        self._warm = planned
        if array_bytes(tally.total) >= _LARGE_SUM_BYTES:
            trim_heap()  # the plan gives the lanes' freed accumulators to the finished sum
        _refuse_overflow(tally.total)
        return [s.finish(t, plan.rows) for s, t in zip(work.statistics, tally.total, strict=True)]

    def _name(self, work: Pass) -> str:
        return digest(self._features_name, content_digest(work), self.device)

    @cached_property
    def _features_name(self) -> str:
        source = self.features.source
        return digest(source.fingerprint(), list(source.fields), content_digest(self.features.maps))

    def _report(self, rows: int) -> None:
        estimate = self.plan.estimate
        seconds = estimate.seconds * rows / (self.plan.rows * estimate.passes)
        # A solver may need more passes than planned: slow down rather than pass the end.
        seconds = min(seconds, self._unreported * rows / (1.05 * self.plan.rows))
        self._unreported -= seconds
        self._runner.progress.advance(seconds)


class _Keeper(Keeper):
    """Also restores the stream's count of passes."""

    def __init__(self, stream: Stream, checkpoints: Checkpoints) -> None:
        self._stream, self._checkpoints, self._before = stream, checkpoints, stream.passes
        self._recalled: int | None = None

    def recall(self) -> Any:
        state, passes = self._checkpoints.recall() or (None, 0)
        self._stream.passes += passes
        self._recalled = id(state)
        self._stream.pass_over(passes * self._stream.plan.rows)
        return state

    def keep(self, state: Any) -> None:
        # Saving a recalled state again would supersede the pass that it was waiting for.
        if id(state) != self._recalled:
            self._checkpoints.keep(state, self._stream.passes - self._before, weakly=True)
        self._recalled = None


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


def _refuse_overflow(total: Any) -> None:
    floats = (array for array in arrays_in(total) if array.dtype.kind == "f")
    if not all(namespace(array).isfinite(array).all() for array in floats):
        raise InputError('The sums overflowed. Scale the data down, or set precision = "float64".')
