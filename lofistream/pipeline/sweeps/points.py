"""A sweep's points, each checked and planned before any of them runs."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lofistream.data.generators.base import Generated, Recipe
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.naming import digest
from lofistream.pipeline.drafts import Draft
from lofistream.pipeline.fitting.inputs import stage_inputs
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.folders.stages import spectrum_name, stage_names
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.run import checked_job, run_job
from lofistream.pipeline.sweeps.folder import PointFolder
from lofistream.pipeline.sweeps.grid import Grid, without_sweep


@dataclass(frozen=True)
class Point:
    description: str
    job: Job
    fingerprints: tuple[str, str]  # of the training and the test rows

    @cached_property
    def inputs(self) -> dict[str, dict[str, Any]]:
        return stage_inputs(self.job, self.fingerprints[0])

    @cached_property
    def stages(self) -> list[str]:
        return stage_names(self.inputs)

    @cached_property
    def name(self) -> str:
        """Of its folder. It changes with anything that its result.json could."""
        return digest(self.stages, self.fingerprints, self.job.pipeline.model_dump(mode="json"))

    def spectrum(self, index: int, *, any_rank: bool = False) -> str:
        before = self.stages[list(self.inputs).index(f"layer{index}") - 1]
        return spectrum_name(before, self.inputs[f"layer{index}"], any_rank=any_rank)

    @property
    def family(self) -> str:
        """The same for all points that share their first solve."""
        filtering = [task.index for task in self.job.layers if task.settings.rank is not None]
        return self.spectrum(filtering[0]) if filtering else self.name

    def run(self, planned: Forecast, sweep: RunFolder, runner: Runner) -> str | None:
        """Returns what was wrong, if its data or settings turn out to be."""
        # A generator keeps the teacher that it draws, so draw it in a copy that ends with the run.
        sources = {
            k: deepcopy(s) if isinstance(s, Generated) else s for k, s in self.job.sources.items()
        }
        try:
            folder = PointFolder(sweep, self.name)
            run_job(
                replace(self.job, sources=sources),
                planned,
                self.inputs,
                folder,
                runner,
                time.monotonic(),
            )
        except InputError as error:
            return f"At {self.description}: {error}"
        return None


@contextmanager
def naming(description: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"At {description}: {error}") from None


def make_points(
    draft: Draft, grid: Grid, typed: Mapping[str, Any], runner: Runner, *, sketch: bool = False
) -> list[Point]:
    """In the grid's order. Each data set is opened and scanned once. A `sketch` is only good for
    planning, and reads no x."""
    pipelines = []
    for description, swept in grid.points():
        with naming(description):
            pipelines.append((description, draft.settings(without_sweep(typed), swept)))
    opened: dict[str, tuple[Job, tuple[str, str]]] = {}
    points = []
    for description, pipeline in pipelines:
        data = pipeline.data
        generated = isinstance(data.train, Recipe) or isinstance(data.test, Recipe)
        seeded = not sketch and (generated or data.rows or data.test_fraction)
        seeds = [pipeline.stream_seed(stream) for stream in ("teacher", "rows") if seeded]
        with naming(description):
            if (key := digest(data.model_dump(mode="json"), seeds)) not in opened:
                sources = open_sources(pipeline, draft.folder, None if sketch else runner)
                job = make_job(pipeline, draft.folder, sources, runner, sketch=sketch)
                opened[key] = (job, (key, "")) if sketch else _checked(job, runner)
            job, fingerprints = opened[key]
            points.append(Point(description, job.with_settings(pipeline), fingerprints))
    for index in range(max(len(point.job.layers) for point in points)):
        _share_solves(points, index)
    return points


def distinct(points: list[Point]) -> list[Point]:
    """Several places in the grid may come to the same settings."""
    return list({point.name: point for point in points}.values())


def _checked(job: Job, runner: Runner) -> tuple[Job, tuple[str, str]]:
    job = checked_job(job, runner)
    test = job.sources.get("test")
    return job, (job.train().fingerprint(), test.fingerprint() if test else "")


def _share_solves(points: list[Point], index: int) -> None:
    """Points that differ only in a layer's rank take their eigenvectors from the largest solve."""
    groups: dict[str, dict[int, int]] = defaultdict(dict)
    for place, point in enumerate(points):
        for layer in point.job.pipeline.layers[index : index + 1]:
            if isinstance(layer.rank, int) and layer.rank and not layer.solve_rank:
                groups[point.spectrum(index, any_rank=True)][place] = layer.rank
    for ranks in (group for group in groups.values() if len(set(group.values())) > 1):
        for place in ranks:
            job = points[place].job
            layers = list(job.pipeline.layers)
            layers[index] = layers[index].model_copy(update={"solve_rank": max(ranks.values())})
            pipeline = job.pipeline.model_copy(
                update={"layers": layers, "precision": job.asked_precision}
            )
            points[place] = replace(points[place], job=job.with_settings(pipeline))
