"""Running a sweep: small points side by side, large ones across the whole cluster."""

import copy
import shutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xarray

from lofistream.engine.execution import Execution
from lofistream.engine.progress import Part, format_seconds
from lofistream.engine.runner import Runner
from lofistream.errors import BudgetError, InputError, LofiWarning
from lofistream.pipeline.files import read_pipeline
from lofistream.pipeline.folder import RunFolder
from lofistream.pipeline.forecast import Forecast, forecast
from lofistream.pipeline.sweeps.grid import read_grid
from lofistream.pipeline.sweeps.plots import plot_results
from lofistream.pipeline.sweeps.points import Point, PointFolder, make_points, naming
from lofistream.pipeline.sweeps.results import OUTPUTS, gather_results, write_results

_ALWAYS_SMALL_SECONDS = 20
_Planned = tuple[Point, Forecast]


def sweep(
    pipeline: str | Path, out: str | Path, *, set: Mapping[str, Any] | None = None, **where: Any
) -> xarray.Dataset:
    """Run every point of a pipeline file's [sweep] in the folder `out`. Run again, it resumes.

    Returns the results, with one dimension for each axis. Keywords are as for `run`.
    """
    execution, draft, typed = Execution(**where), read_pipeline(pipeline), set or {}
    grid = read_grid(draft.values.get("sweep"), typed, draft.origin)
    typed = {key: value for key, value in typed.items() if not key.startswith("sweep.")}
    folder = RunFolder(out, execution.scratch, kind="sweep")
    with execution.runner() as runner:
        points = make_points(draft, grid, typed, runner)
        if any(point.job.pipeline.keep_features for point in points):
            folder = RunFolder(out, kind="sweep")
        distinct = {point.name: point for point in points}.values()
        pending = [point for point in distinct if not _result(point, folder)]
        small, large = _divide(pending, runner)
        with folder.locked(runner):
            folder.write(
                "sweep.json", {"points": {point.description: point.name for point in points}}
            )
            for name in OUTPUTS:
                (folder.path / name).unlink(missing_ok=True)
            shutil.rmtree(folder.path / "results.zarr", ignore_errors=True)
            failures = _run_all(small, large, len(distinct), folder, runner)
            shutil.rmtree(folder.path / "locks", ignore_errors=True)
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            results = gather_results(grid, [(p.name, _result(p, folder)) for p in points])
            write_results(results, folder.path)
            if not failures:
                plot_results(results, grid, folder.path / "plot.png")
    if failures:
        raise InputError(
            f"{len(failures)} of {len(distinct)} points failed; the others are kept. {failures[0]}"
        )
    if unconverged := int((~results["converged"]).sum()):
        text = f"{unconverged} of {len(points)} points did not converge. Raise solver.max_passes."
        warnings.warn(text, LofiWarning, stacklevel=2)
    return results


def _result(point: Point, sweep: RunFolder) -> dict[str, Any]:
    return PointFolder(sweep, point.name).read("result.json")


def _divide(points: list[Point], runner: Runner) -> tuple[list[_Planned], list[_Planned]]:
    """A point is small if it fits one slot, and would not leave the other slots waiting."""
    slots, one = runner.resources.slots()
    alone = {}
    # The highest ranks first, so that one too high is refused in its own point's name.
    points = sorted(points, key=lambda p: -sum(a.rank or 0 for a in p.job.pipeline.layers))
    for point in points:
        with naming(point.description):
            try:
                if slots > 1 and len(points) > 1:
                    alone[point.name] = forecast(point.job, one)
            except BudgetError:
                continue
    fair = 1.2 * sum(planned.total.seconds for planned in alone.values()) / slots
    small, large = [], []
    for point in points:
        planned = alone.get(point.name)
        if planned and planned.total.seconds <= max(fair, _ALWAYS_SMALL_SECONDS):
            small.append((point, planned))
        else:
            with naming(point.description):
                large.append((point, forecast(point.job, runner.resources)))
    return _interleaved(small, slots), _interleaved(large, 1)


def _interleaved(points: list[_Planned], slots: int) -> list[_Planned]:
    """Long families first, and one family for each slot at a time: points of one family wait for
    each other's solve, and its feature stores stay until the last of them is done."""
    families = defaultdict(list)
    for point, planned in points:
        families[point.family].append((point, planned))
    longest = sorted(families.values(), key=lambda family: -max(p.total.seconds for _, p in family))
    places = {
        (index // slots, turn, index): member
        for index, family in enumerate(longest)
        for turn, member in enumerate(family)
    }
    return [places[place] for place in sorted(places)]


def _run_all(
    small: list[_Planned], large: list[_Planned], total: int, folder: RunFolder, runner: Runner
) -> list[str]:
    """Returns the failures. Feature stores are deleted as soon as no point needs them."""
    progress, slots, done = (
        runner.progress,
        runner.resources.slots()[0],
        total - len(small) - len(large),
    )
    seconds = {point.name: p.total.seconds for point, p in large}
    seconds |= {point.name: p.total.seconds / min(slots, len(small)) for point, p in small}
    progress.note(
        f"{total} points: {done} done already, {len(small)} side by side, {len(large)} one at a "
        f"time; planned for {format_seconds(sum(seconds.values()))}"
    )
    progress.expect(sum(seconds.values()))
    users = Counter(stage for point, _ in small + large for stage in point.stages)
    kept = {stage for p, _ in small + large if p.job.pipeline.keep_features for stage in p.stages}
    for earlier in folder.path.glob("points/" + "[0-9a-f]" * 16):
        if (result := PointFolder(folder, earlier.name).read("result.json")) and result["settings"][
            "keep_features"
        ]:
            kept.update(result["stages"])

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
        for stage in (stage for stage in point.stages if not users[stage] and stage not in kept):
            for store in folder.features.glob(f"{stage}-*"):
                shutil.rmtree(store)
    return failures
