"""Running a sweep: small points side by side, large ones across the whole cluster."""

import copy
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xarray

from lofistream.data.lease import refuse_if_held
from lofistream.data.places import entries, remove
from lofistream.engine.execution import Execution
from lofistream.engine.progress import Part
from lofistream.engine.runner import Runner
from lofistream.errors import BudgetError, InputError, LofiWarning, format_seconds
from lofistream.pipeline.drafts import read_pipeline
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.folders.folder import RunFolder, running_points
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.sweeps.grid import Grid, read_grid
from lofistream.pipeline.sweeps.parts import Share
from lofistream.pipeline.sweeps.points import Point, PointFolder, make_points, naming, taking_turns
from lofistream.pipeline.sweeps.results import OUTPUTS, gather_results, write_results

_ALWAYS_SMALL_SECONDS = 20
_POINT = re.compile("[0-9a-f]{16}")
_Planned = tuple[Point, Forecast]


def sweep(
    pipeline: str | Path, out: str | Path, *, set: Mapping[str, Any] | None = None, **where: Any
) -> xarray.Dataset:
    """Run every point of a pipeline file's [sweep] in the folder `out`. Run again, it resumes.

    Returns the results, with one dimension for each axis. Keywords are as for `run`.
    """
    with _opened(pipeline, out, set or {}, where) as (grid, points, folder, runner):
        distinct = _distinct(points)
        small, large = _divide([p for p in distinct if not _result(p, folder)], runner)
        with runner.leasing(folder.path):
            for point in running_points(folder):  # of a job array
                refuse_if_held(point)
            _begin(grid, points, folder)
            failures = _run_all(small, large, len(distinct), folder, runner)
            results = _finish(grid, points, folder, plot=not failures)
    _raise_failures(failures, len(distinct))
    return _warning_of_unconverged(results)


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
    with _opened(pipeline, out, set or {}, where) as (grid, points, folder, runner):
        distinct = _distinct(points)
        mine = {point.name: point for point in share.of(distinct)}
        small, large = _divide([p for p in mine.values() if not _result(p, folder)], runner)
        with taking_turns(folder), runner.leasing(folder.path):
            _begin(grid, points, folder)
        theirs = {stage for p in distinct if p.name not in mine for stage in p.stages}
        failures = _run_all(small, large, len(mine), folder, runner, needed=theirs)
        with taking_turns(folder):
            if all(_result(point, folder) for point in distinct):
                with runner.leasing(folder.path):
                    results = _finish(grid, points, folder, plot=True)
                    stages = {stage for point in distinct for stage in point.stages}
                    _drop_features(stages - _kept_stages(folder), folder)
    _raise_failures(failures, len(mine))
    return None if results is None else _warning_of_unconverged(results)


@contextmanager
def _opened(
    pipeline: str | Path, out: str | Path, typed: Mapping[str, Any], where: dict[str, Any]
) -> Iterator[tuple[Grid, list[Point], RunFolder, Runner]]:
    execution, draft = Execution(**where), read_pipeline(pipeline)
    grid = read_grid(draft.values.get("sweep"), typed, draft.origin)
    typed = {key: value for key, value in typed.items() if not key.startswith("sweep.")}
    folder = RunFolder(out, execution.scratch, kind="sweep")
    with execution.runner() as runner:
        points = make_points(draft, grid, typed, runner)
        if any(point.job.pipeline.keep_features for point in points):
            folder = RunFolder(out, kind="sweep")
        yield grid, points, folder, runner


def _distinct(points: list[Point]) -> list[Point]:
    return list({point.name: point for point in points}.values())


def _begin(grid: Grid, points: list[Point], folder: RunFolder) -> None:
    names = {point.description: point.name for point in points}
    folder.write("sweep.json", {"points": names, "grid": grid.as_json()})
    for name in (*OUTPUTS, "results.zarr", "report.html"):
        remove(folder.path / name)


def _finish(grid: Grid, points: list[Point], folder: RunFolder, *, plot: bool) -> xarray.Dataset:
    remove(folder.path / "locks")
    remove(folder.checkpoints)
    results = gather_results(grid, [(p.name, _result(p, folder)) for p in points])
    write_results(results, folder.path)
    if plot:
        from lofistream.pipeline.sweeps.plots import plot_results

        plot_results(results, grid, folder.path / "plot.png")
    return results


def _raise_failures(failures: list[str], total: int) -> None:
    if failures:
        raise InputError(
            f"{len(failures)} of {total} points failed; the others are kept. {failures[0]}"
        )


def _warning_of_unconverged(results: xarray.Dataset) -> xarray.Dataset:
    converged = results["converged"]
    if unconverged := int((~converged).sum()):
        limit = "estimator" if "estimator.history.estimated_overlap" in results else "solver"
        text = (
            f"{unconverged} of {converged.size} points did not converge. Raise {limit}.max_passes."
        )
        warnings.warn(text, LofiWarning, stacklevel=3)
    return results


def _result(point: Point, sweep: RunFolder) -> dict[str, Any]:
    return PointFolder(sweep, point.name).read("result.json")


def _divide(points: list[Point], runner: Runner) -> tuple[list[_Planned], list[_Planned]]:
    """A point is small if it fits one slot, and would not leave the other slots waiting."""
    slots, one = runner.resources.slots()
    alone = {}
    # The highest ranks first, so that one too high is refused in its own point's name.
    points = sorted(points, key=_total_rank, reverse=True)
    for point in points:
        with naming(point.description):
            try:
                if slots > 1 and len(points) > 1:
                    alone[point.name] = forecast(point.job, one)
            except BudgetError:
                continue
    fair = 1.2 * sum(planned.nominal_seconds for planned in alone.values()) / slots
    small, large = [], []
    for point in points:
        planned = alone.get(point.name)
        if planned and planned.nominal_seconds <= max(fair, _ALWAYS_SMALL_SECONDS):
            small.append((point, planned))
        else:
            with naming(point.description):
                large.append((point, forecast(point.job, runner.resources)))
    return _interleaved(small, slots), _interleaved(large, 1)


def _total_rank(point: Point) -> int:
    return sum(layer.rank for layer in point.job.pipeline.layers if isinstance(layer.rank, int))


def _interleaved(points: list[_Planned], slots: int) -> list[_Planned]:
    """Long families first, and one family for each slot at a time: points of one family wait for
    each other's solve, and its feature stores stay until the last of them is done."""
    families = defaultdict(list)
    for point, planned in points:
        families[point.family].append((point, planned))
    longest = sorted(
        families.values(), key=lambda family: -max(p.nominal_seconds for _, p in family)
    )
    places = {
        (index // slots, turn, index): member
        for index, family in enumerate(longest)
        for turn, member in enumerate(family)
    }
    return [places[place] for place in sorted(places)]


def _run_all(
    small: list[_Planned],
    large: list[_Planned],
    total: int,
    folder: RunFolder,
    runner: Runner,
    needed: Collection[str] = (),
) -> list[str]:
    """Returns the failures. Feature stores are deleted as soon as no point needs them, but for
    the stages that are `needed` by other parts."""
    progress, slots, done = (
        runner.progress,
        runner.resources.slots()[0],
        total - len(small) - len(large),
    )
    seconds = {point.name: p.nominal_seconds for point, p in large}
    seconds |= {point.name: p.nominal_seconds / min(slots, len(small)) for point, p in small}
    progress.note(
        f"{total} points: {done} done already, {len(small)} side by side, {len(large)} one at a "
        f"time; planned for {format_seconds(sum(seconds.values()))}"
    )
    progress.expect(sum(seconds.values()))
    users = Counter(stage for point, _ in small + large for stage in point.stages)
    kept = {stage for p, _ in small + large if p.job.pipeline.keep_features for stage in p.stages}
    kept.update(needed, _kept_stages(folder))

    def outcomes() -> Iterator[tuple[Point, str | None]]:
        for point, planned in large:
            inner = copy.copy(runner)
            inner.progress = Part(progress, point.description)
            yield point, point.run(planned, folder, inner)
        tasks = [partial(point.run, planned, folder) for point, planned in small]
        for index, failure in runner.side_by_side(tasks):
            progress.advance(seconds[small[index][0].name])
            yield small[index][0], failure

    failures = []
    for count, (point, failure) in enumerate(outcomes(), done + 1):
        failures += [failure] if failure else []
        progress.step(
            f"{'failed' if failure else 'finished'} {count} of {total}: {point.description}"
        )
        users.subtract(point.stages)
        _drop_features({s for s in point.stages if not users[s] and s not in kept}, folder)
    return failures


def _kept_stages(folder: RunFolder) -> set[str]:
    """Of finished points that keep their features."""
    names = (entry.name for entry in entries(folder.path / "points"))
    results = (PointFolder(folder, n).read("result.json") for n in names if _POINT.fullmatch(n))
    return {s for r in results if r and r["settings"]["keep_features"] for s in r["stages"]}


def _drop_features(stages: Collection[str], folder: RunFolder) -> None:
    starts = tuple(f"{stage}-" for stage in stages)
    for store in entries(folder.features) if starts else ():
        if store.name.startswith(starts):
            remove(store)
