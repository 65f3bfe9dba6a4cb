"""Running a sweep: small points side by side, large ones across the whole cluster."""

import copy
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xarray

from lofistream.data.lease import refuse_if_held
from lofistream.data.places import is_url, reaching_stores, remove, remove_if_empty
from lofistream.engine.execution import Execution
from lofistream.engine.progress import Part
from lofistream.engine.runner import Runner
from lofistream.errors import InputError, LofiWarning, format_seconds
from lofistream.pipeline.drafts import read_pipeline
from lofistream.pipeline.folders.folder import RunFolder, running_points
from lofistream.pipeline.sweeps.folder import (
    LOCKS,
    drop_features,
    kept_stages,
    point_result,
    taking_turns,
)
from lofistream.pipeline.sweeps.grid import Grid, read_grid
from lofistream.pipeline.sweeps.parts import Share, require_file_system
from lofistream.pipeline.sweeps.points import Point, distinct, make_points
from lofistream.pipeline.sweeps.results import OUTPUTS, gather_results, write_results
from lofistream.pipeline.sweeps.schedule import Schedule


@reaching_stores()
def sweep(
    pipeline: str | Path, out: str | Path, *, set: Mapping[str, Any] | None = None, **where: Any
) -> xarray.Dataset:
    """Run every point of a pipeline file's [sweep] in the folder `out`. Run again, it resumes.

    Returns the results, with one dimension for each axis. Keywords are as for `run`.
    """
    with _opened(pipeline, out, set or {}, where) as whole:
        points, folder = distinct(whole.points), whole.folder
        schedule = whole.schedule(points)
        with whole.runner.leasing(folder.path):
            for point in running_points(folder):  # of a job array
                refuse_if_held(point)
            whole.begin()
            failures = whole.run(schedule, len(points))
            results = whole.finish(plot=not failures)
    _raise_failures(failures, len(points))
    return _warning_of_unconverged(results)


@reaching_stores()
def sweep_part(
    pipeline: str | Path,
    out: str | Path,
    part: str,
    *,
    set: Mapping[str, Any] | None = None,
    **where: Any,
) -> xarray.Dataset | None:
    """Run the part "I/N" of a sweep. The last part to end writes the results, and returns them."""
    share, results = Share.parse(part), None
    require_file_system(out)
    with _opened(pipeline, out, set or {}, where) as whole:
        points, folder = distinct(whole.points), whole.folder
        mine = {point.name: point for point in share.of(points)}
        schedule = whole.schedule(mine.values())
        with taking_turns(folder), whole.runner.leasing(folder.path):
            whole.begin()
        theirs = {stage for point in points if point.name not in mine for stage in point.stages}
        failures = whole.run(schedule, len(mine), needed=theirs)
        with taking_turns(folder):
            if all(point_result(folder, point.name) for point in points):
                with whole.runner.leasing(folder.path):
                    stages = {stage for point in points for stage in point.stages}
                    drop_features(folder, stages - kept_stages(folder))
                    results = whole.finish(plot=True)
    _raise_failures(failures, len(mine))
    return None if results is None else _warning_of_unconverged(results)


@dataclass(frozen=True)
class _Sweep:
    grid: Grid
    points: list[Point]  # in the grid's order
    folder: RunFolder
    runner: Runner

    def schedule(self, points: Collection[Point]) -> Schedule:
        """Of those that have not finished."""
        resources = self.runner.resources
        left = [point for point in points if not point_result(self.folder, point.name)]
        can_lock = resources.in_process or not is_url(self.folder.path)
        return Schedule.of(left, resources, side_by_side=can_lock)

    def begin(self) -> None:
        names = {point.description: point.name for point in self.points}
        self.folder.write("sweep.json", {"points": names, "grid": self.grid.as_json()})
        for name in (*OUTPUTS, "report.html"):
            remove(self.folder.path / name)

    def run(self, schedule: Schedule, total: int, needed: Collection[str] = ()) -> list[str]:
        """Returns the failures. Feature stores are deleted as soon as no point needs them, but for
        the stages that are `needed` by other parts."""
        progress, left = self.runner.progress, schedule.points
        progress.note(
            f"{total} points: {total - len(left)} done already, {len(schedule.small)} side by "
            f"side, {len(schedule.large)} one at a time; planned for "
            f"{format_seconds(schedule.seconds())}"
        )
        progress.expect(schedule.nominal_seconds)
        users = Counter(stage for point in left for stage in point.stages)
        kept = {stage for p in left if p.job.pipeline.keep_features for stage in p.stages}
        kept.update(needed, kept_stages(self.folder))
        failures = []
        for count, (point, failure) in enumerate(self._outcomes(schedule), total - len(left) + 1):
            failures += [failure] if failure else []
            ending = "failed" if failure else "finished"
            progress.step(f"{ending} {count} of {total}: {point.description}")
            users.subtract(point.stages)
            drop_features(self.folder, {s for s in point.stages if not users[s]} - kept)
        return failures

    def _outcomes(self, schedule: Schedule) -> Iterator[tuple[Point, str | None]]:
        progress = self.runner.progress
        for point, planned in schedule.large:
            inner = copy.copy(self.runner)
            inner.progress = Part(progress, point.description)
            yield point, point.run(planned, self.folder, inner)
        tasks = [partial(point.run, planned, self.folder) for point, planned in schedule.small]
        if tasks:
            progress.step(f"running {len(tasks)} points")
        for index, failure in self.runner.side_by_side(tasks):
            point, planned = schedule.small[index]
            progress.advance(planned.nominal_seconds / schedule.at_once)
            yield point, failure

    def finish(self, *, plot: bool) -> xarray.Dataset:
        folder = self.folder
        remove(folder.path / LOCKS)
        remove(folder.checkpoints)
        remove_if_empty(folder.features)
        found = [(point.name, point_result(folder, point.name)) for point in self.points]
        write_results(results := gather_results(self.grid, found), folder.path)
        if plot:
            from lofistream.pipeline.sweeps.plots import plot_results

            plot_results(results, self.grid, folder.path / "plot.png")
        return results


@contextmanager
def _opened(
    pipeline: str | Path, out: str | Path, typed: Mapping[str, Any], where: dict[str, Any]
) -> Iterator[_Sweep]:
    execution, draft = Execution(**where), read_pipeline(pipeline)
    grid = read_grid(draft.values.get("sweep"), typed, draft.origin)
    folder = RunFolder(out, execution.scratch, kind="sweep")
    with execution.runner() as runner:
        points = make_points(draft, grid, typed, runner)
        if any(point.job.pipeline.keep_features for point in points):
            folder = RunFolder(out, kind="sweep")
        yield _Sweep(grid, points, folder, runner)


def _raise_failures(failures: list[str], total: int) -> None:
    if failures:
        raise InputError(
            f"{len(failures)} of {total} points failed; the others are kept. {failures[0]}"
        )


def _warning_of_unconverged(results: xarray.Dataset) -> xarray.Dataset:
    converged = results["converged"]
    if unconverged := int((~converged).sum()):
        text = (
            f"{unconverged} of {converged.size} points did not converge. The variable `warnings` "
            "says which max_passes to raise."
        )
        warnings.warn(text, LofiWarning, stacklevel=3)
    return results
