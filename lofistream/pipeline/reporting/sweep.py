"""A sweep's folder, finished or not, and its plots."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import xarray

from lofistream.data.stores import finished_mark
from lofistream.errors import InputError
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.figures.training import size_plot
from lofistream.pipeline.figures.usage import Step, steps_of
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.reporting import comparing
from lofistream.pipeline.reporting.run import ReportedRun
from lofistream.pipeline.reporting.settings import ReportSettings
from lofistream.pipeline.sweeps.folder import PointFolder
from lofistream.pipeline.sweeps.grid import Axis, Grid, PlotSettings
from lofistream.pipeline.sweeps.heat_map import heat_plot, rank_axes
from lofistream.pipeline.sweeps.plots import Choice, Roles, curve_plot
from lofistream.pipeline.sweeps.quantities import (
    SCORES,
    best_of,
    check_quantity,
    default_quantities,
)
from lofistream.pipeline.sweeps.results import gather_results


class ReportedSweep:
    """`examine` opens a point's folder."""

    def __init__(
        self,
        folder: RunFolder,
        settings: ReportSettings,
        examine: Callable[[RunFolder], ReportedRun],
    ) -> None:
        self.folder, self.settings, self._examine = folder, settings, examine
        if not (record := folder.read("sweep.json")):
            raise InputError(f"{folder.path / 'sweep.json'} is damaged. Run the sweep again.")
        self._record, self._examined = record, dict[str, ReportedRun]()
        self.points: dict[str, str] = record["points"]  # folder names by description, in order

    @property
    def steps(self) -> list[Step]:
        return steps_of(
            self._folder_of(n).read("run.json") for n in dict.fromkeys(self.points.values())
        )

    def _folder_of(self, name: str) -> RunFolder:
        return PointFolder(self.folder, name)

    def point(self, description: str) -> ReportedRun:
        if (name := self.points[description]) not in self._examined:
            self._examined[name] = self._examine(self._folder_of(name))
        return self._examined[name]

    @cached_property
    def point_results(self) -> dict[str, dict[str, Any]]:
        """Each point's result.json; empty if it has none."""
        return {d: self._folder_of(name).read("result.json") for d, name in self.points.items()}

    @cached_property
    def grid(self) -> Grid:
        if stored := self._record.get("grid"):
            axes = tuple(Axis(**axis) for axis in stored["axes"])
            return Grid(axes, PlotSettings(**stored["plot"]))
        # An earlier version kept its axes only in the results.
        if not finished_mark(path := self.folder.path / "results.zarr"):
            raise InputError("This sweep has not recorded its axes. Run it again to finish it.")
        shape = xarray.open_zarr(path, consolidated=False)["converged"]
        labels = {str(name): shape[name].values.tolist() for name in shape.dims}
        axes = tuple(Axis(n, each, [{n: v} for v in each], {}) for n, each in labels.items())
        return Grid(axes, PlotSettings())

    @cached_property
    def roles(self) -> Roles:
        return Roles.of(self.grid)

    @cached_property
    def results(self) -> xarray.Dataset:
        if not any(self.point_results.values()):
            raise InputError("No point of the sweep has finished yet.")
        found = [(self.points[point], result) for point, result in self.point_results.items()]
        return gather_results(self.grid, found)

    @property
    def score(self) -> str | None:
        return next((name for name in SCORES if name in self.results), None)

    @property
    def criterion(self) -> str:
        """By which the best point is chosen: a score, or else an overlap."""
        overlaps = (name for name in default_quantities(self.results) if "overlap" in name)
        return self.score or next(overlaps, "seconds")

    @property
    def best_score(self) -> float:
        return float(self._means.min())

    @cached_property
    def best(self) -> str:
        """The first finished seed of the point with the best mean."""
        return next(
            str(p) for p in self._descriptions(self._best).values.flat if self.point_results[p]
        )

    @property
    def has_heat_map(self) -> bool:
        return bool(self.score) and len(rank_axes(self.grid)) > 1

    def heat_map(self, name: str | None = None, x: str | None = None, y: str | None = None) -> Plot:
        others = [axis for axis in rank_axes(self.grid) if axis not in (x, y)]
        if len(others) < (x is None) + (y is None):
            raise InputError("The sweep does not vary two ranks. Name two of its axes as x and y.")
        across, up = x or others.pop(0), y or others.pop(0)
        return heat_plot(self.results, self.grid, name or self.score or "seconds", across, up)

    def curve(self, name: str | None = None, panel: Any = None) -> Plot:
        """`panel` is a choice, or a label of the axis that makes columns; by default the first."""
        check_quantity(
            self.results, name := name or default_quantities(self.results)[0], "quantity"
        )
        panels = self.roles.panels
        chosen = [p for p in panels if panel is None or panel == p or panel in [*p.values()]]
        if not chosen:
            labels = [label for each in panels for label in each.values()]
            raise InputError(f"The sweep has no panel {panel!r}. Its panels are {labels}.")
        return curve_plot(self.results, self.roles, name, chosen[0])

    def baselines(self) -> Plot:
        """Against n, if an axis changes that. The other axes are held at the best point."""
        rows = self.results["train.rows"]
        sizing = [str(k) for k in rows.dims if (rows.max([k]) > rows.min([k])).any()]
        if not sizing:
            return comparing.baselines(self.point(self.best))
        held = {key: label for key, label in self._best.items() if key != sizing[0]}
        points = self._descriptions(held).transpose(sizing[0], ...).values
        runs = [
            [self.point(p) for p in each.flat if self.point_results[p]]
            for each in points.reshape(len(points), -1)
        ]
        runs = sorted(filter(None, runs), key=lambda seeds: seeds[0].result["train"]["rows"])
        measure, seeds = comparing.measure_of(runs[0][0]), min(map(len, runs))
        found = [[comparing.method_scores(run) for run in each[:seeds]] for each in runs]
        scores = {
            method: np.array(
                [[s.get(method, {}).get(measure, np.nan) for s in row] for row in found]
            )
            for method in {method: None for row in found for each in row for method in each}
        }
        sizes = np.array([each[0].result["train"]["rows"] for each in runs])
        return size_plot(sizes, scores, measure)

    @property
    def _means(self) -> xarray.DataArray:
        repeats = [axis.name for axis in self.grid.axes if axis.repeats]
        return self.results[self.criterion].mean(repeats)

    @property
    def _best(self) -> Choice:
        best = best_of(means := self._means)
        return {str(key): best[key].item() for key in means.dims}

    def _descriptions(self, held: Choice) -> xarray.DataArray:
        every = np.array(list(self.points), object).reshape(self.grid.shape)
        return self.results["converged"].copy(data=every).sel(held)
