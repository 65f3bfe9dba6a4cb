"""A sweep's points, each checked and planned before any of them runs."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import locket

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
from lofistream.pipeline.sweeps.grid import Grid


class PointFolder(RunFolder):
    """A run folder whose stages and features lie in the sweep's, for every point to use."""

    shared = True

    def __init__(self, sweep: RunFolder, name: str) -> None:
        super().__init__(sweep.path / "points" / name)
        self.models, self.features, self.locks = sweep.models, sweep.features, sweep.path / "locks"
        self.checkpoints = sweep.checkpoints

    def claim(self, path: Path) -> AbstractContextManager[Any]:
        """Waits while another point makes `path`."""
        self.locks.mkdir(exist_ok=True)
        return locket.lock_file(self.locks / path.name)


def taking_turns(sweep: RunFolder) -> AbstractContextManager[Any]:
    """Waits while another part of the sweep changes what they all share."""
    # First, since it shows a part that starts at this moment that the folder is ours.
    sweep.checkpoints.mkdir(parents=True, exist_ok=True)
    return locket.lock_file(sweep.path / ".lofistream-parts")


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


def make_points(draft: Draft, grid: Grid, typed: Mapping[str, Any], runner: Runner) -> list[Point]:
    """In the grid's order. Each data set is opened and scanned once."""
    pipelines = []
    for description, swept in grid.points():
        with naming(description):
            pipelines.append((description, draft.settings(typed, swept)))
    opened: dict[str, tuple[Job, tuple[str, str]]] = {}
    points = []
    for description, pipeline in pipelines:
        data = pipeline.data
        generated = isinstance(data.train, Recipe) or isinstance(data.test, Recipe)
        seeded = generated or data.rows or data.test_fraction
        seeds = [pipeline.stream_seed(stream) for stream in ("teacher", "rows") if seeded]
        with naming(description):
            if (key := digest(data.model_dump(mode="json"), seeds)) not in opened:
                sources = open_sources(pipeline, draft.folder, runner)
                job = checked_job(make_job(pipeline, draft.folder, sources, runner), runner)
                test = job.sources.get("test")
                opened[key] = job, (job.train().fingerprint(), test.fingerprint() if test else "")
            job, fingerprints = opened[key]
            points.append(Point(description, job.with_settings(pipeline), fingerprints))
    for index in range(max(len(point.job.layers) for point in points)):
        _share_solves(points, index)
    return points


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
