"""Fitting one layer: filter, whiten, scale and lift. Planned from shapes, then fitted from rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lofistream.arrays.device import Array, Device, to_device
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.labels import Labels
from lofistream.data.trees import content_digest
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.features.affine import Project
from lofistream.features.positions import PerPosition, in_slabs, one_position
from lofistream.features.views import View
from lofistream.features.weights import Table, Transform, Weigh
from lofistream.lofi.labelling import fit_contrasts, label_spread, planned_contrasts
from lofistream.lofi.layers.filter import Filter, filter_basis, find_filter
from lofistream.lofi.layers.geometry import Geometry, geometry_of
from lofistream.lofi.layers.infinite import InfiniteWidth
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.lifting import Lifting
from lofistream.lofi.layers.refinement import LEAST_ROWS, Refinement, RefinementTask
from lofistream.lofi.layers.routes import Route, Sequel, check_rank, choose_route
from lofistream.lofi.settings import LayerSettings, SolverSettings
from lofistream.lofi.tensor_cores import Rule
from lofistream.lofi.whitening import fit_whitening, planned_whitening, whitening_statistic
from lofistream.naming import split_seed
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.positions import OverPositions, Positions, PositionStream
from lofistream.sums.spread import Columns, Scatter
from lofistream.user_code import UserFunction

# Runs the solve that it is given, or returns the filter that an earlier one left.
Remember = Callable[[Callable[[], Filter]], Filter]
_BARE = Layer(None, None, (), 1.0, None)


class Learner(Protocol):
    """Learns a filter's weights from its input."""

    def plan(self, features: Features, resources: Resources) -> Plan: ...

    def table(self, features: Features, runner: Runner) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class LayerTask:
    """All that determines a layer, apart from its input."""

    index: int
    settings: LayerSettings
    solver: SolverSettings
    weights: Transform
    activation: str | UserFunction
    lift_seed: int
    solver_seed: int
    held_seed: int = 0  # the same for every layer, so that all hold out the same rows
    tensor_cores: Rule = "never"
    labels: Labels = Labels(())
    after_kernel: bool = False  # whether its input is a kernel lift
    copies: int = 1  # consecutive rows that are one example
    learning: Callable[[int, Labels, SolverSettings, int, int], Learner] | None = None

    def __post_init__(self) -> None:
        """Refuses what has no meaning for vector labels."""
        settings, labels = self.settings, self.labels
        if labels.outputs == 1 or settings.rank is None:
            return
        given = {
            "refine": settings.refine,
            "weights": self.weights == "learned" or (labels.classes and self.weights != "raw"),
            "order": settings.order != "magnitude",
        }
        for key in filter(given.get, given):
            kind = "classes" if labels.classes else "columns"
            other = "list some in data.positive" if labels.classes else "fit one at a time"
            raise InputError(
                f"layers.{self.index}.{key} needs two classes or one numeric label, but y has "
                f"{labels.outputs:,} {kind}. Remove it, or {other}."
            )

    def changed(self, **settings: Any) -> "LayerTask":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def at_rank(self, rank: int) -> "LayerTask":
        """With this rank in place of its own, or of "auto"."""
        solved = self.settings.solve_rank
        spare = solved and solved > rank and self.settings.rank != "auto"
        return self.changed(rank=rank, solve_rank=solved if spare else None)

    def like(self, layer: Layer) -> "LayerTask":
        """With the rank that was chosen for the fitted `layer`, and any weights that it learned."""
        task = replace(self, weights=layer.table or self.weights)
        if self.settings.rank != "auto" or not (found := layer.filter):
            return task
        vanished = self.settings.linear and not found.linear.size
        return task.at_rank(max(len(found.pairs.values) - vanished, 1))

    def most_rank(self, features: Features) -> int:
        """The most eigenvectors that `features` have."""
        features, positions = self.streamed(features)
        if positions:
            return min(positions.row.width, features.rows * positions.count)
        return min(features.fields["x"].width, features.rows)

    def learner(self, x: Field) -> Learner | None:
        """If the weights have yet to be learned."""
        if self.weights != "learned" or not self.learning:
            return None
        if self.geometry(x):
            raise InputError(
                f"layers.{self.index}.weights are learned from whole rows, but this filter acts on "
                "each position. Choose others, or use a dense layer with flatten = true."
            )
        rank = self.settings.solve_rank or self.settings.given_rank
        return self.learning(rank, self.labels, self.solver, self.solver_seed, self.copies)

    @property
    def reads_rows(self) -> bool:
        """A lift on its own has nothing to fit, unless it needs its input's scale."""
        bare = (self.settings.rank, self.settings.whiten) == (None, "none")
        return not (bare and self.lifting.unscaled)

    @property
    def lifting(self) -> Lifting:
        return Lifting(self.settings, self.activation, self.lift_seed)

    @property
    def infinite(self) -> InfiniteWidth:
        how = (self.activation, self.lift_seed, self.after_kernel)
        return InfiniteWidth(self.index, self.settings, *how)

    def plan(self, features: Features, resources: Resources) -> tuple[Route | None, Plan]:
        settings, x, key = self.settings, features.fields["x"], f"layers.{self.index}"
        geometry, rows = self.geometry(x), features.rows
        features, positions = self.streamed(features)
        if positions:
            x, rows = positions.row, rows * positions.count
        if settings.rank is None:
            work = Pass((whitening_statistic(settings.whiten),))
            work = positions.over(work) if positions else work
            client = Client(between=32 * x.width**2 if settings.whiten == "full" else 0)
            return None, plan_passes(features, [(work, 1)], resources, client)
        summed = "positions that it sums" if positions else "rows"
        check_rank(settings.given_rank, x.width, rows, f"{key}.rank", summed)
        check_rank(settings.solve_rank or 0, x.width, rows, f"{key}.solve_rank", summed)
        sequels = partial(self._sequels, resources.device, geometry, positions)
        how = (self.solver_seed, resources, self.tensor_cores, sequels, self.contrasts, positions)
        route = choose_route(features, settings, self.solver, *how)
        return route, route.plan

    def planned(self, x: Field, rows: int) -> Layer:
        """A layer with this one's costs and shapes, and no parameters."""
        settings, projection, geometry = self.settings, None, self.geometry(x)
        x = one_position(x) if geometry else x
        if settings.rank is not None:
            projection = Project(self._planned_basis(x.width, x.dtype))
            x = projection.fields({"x": x})["x"]
        inputs = Field((x.width * (geometry.gathered if geometry else 1),), x.dtype)
        lift = self.lifting.planned(inputs) or self.infinite.planned(inputs, rows)
        layer = Layer(None, projection, planned_whitening(settings.whiten, x), 1.0, lift)
        return geometry.placed(layer) if geometry else layer

    def fit(
        self,
        features: Features,
        runner: Runner,
        projected_store: Path | None = None,
        remember: Remember = lambda solve: solve(),
    ) -> Layer:
        """Fit the layer. The last pass of a filter writes Vᵀz and y to any `projected_store`."""
        settings, x = self.settings, features.fields["x"]
        geometry = self.geometry(x)
        if not self.reads_rows:
            width = x.shape[-1] if geometry else x.width
            return self.lifting.added(_BARE, width, x.dtype, geometry)
        with self._streaming(features, runner) as (task, route, stream):
            if route:
                layer = task._filter(stream, route, runner, remember)
                positions = self.streamed(features)[1]
                work = self._projecting(route.view, layer.basis, geometry, positions)
                summary = self._project(stream, work, layer, projected_store, runner)
            else:
                self._say(runner, "measuring its input")
                layer, summary = _BARE, stream.sum(whitening_statistic(settings.whiten))
        with client_threads(20 * len(summary.mean) ** 3 * (settings.whiten == "full")):
            whitening, scale = fit_whitening(settings.whiten, summary, x.dtype)
        layer = replace(layer, whitening=whitening, scale=scale)
        layer = self.lifting.added(layer, len(summary.mean), x.dtype, geometry)
        return self.infinite.completed(layer, features, projected_store, runner)

    def fit_filter(self, features: Features, runner: Runner) -> Layer:
        """The layer as far as its projection."""
        geometry = self.geometry(features.fields["x"])
        with self._streaming(features, runner) as (task, route, stream):
            assert route
            layer = task._filter(stream, route, runner, lambda solve: solve())
        return geometry.placed(layer) if geometry else layer

    @contextmanager
    def _streaming(
        self, features: Features, runner: Runner
    ) -> Iterator[tuple["LayerTask", Route | None, Stream]]:
        """The task with any weights learned, its filter's route, and the stream of its input."""
        task = self
        if learner := self.learner(features.fields["x"]):
            task = replace(self, weights=_learned(learner, features, runner))
        route, plan = task.plan(features, runner.resources)
        streamed, positions = task.streamed(features)
        if route:
            weigh, contrasts = task.weighing(features, runner)
            route, streamed = replace(route, contrasts=contrasts), route.features.weighted(weigh)
        how = (streamed, plan, runner)
        with PositionStream(*how, positions) if positions else Stream(*how) as stream:
            yield task, route, stream

    def weighing(self, features: Features, runner: Runner) -> tuple[Weigh, Contrasts | None]:
        center = self.settings.center
        return fit_contrasts(features.source, self.labels, self.weights, center, runner)

    def geometry(self, x: Field) -> Geometry | None:
        return geometry_of(self.settings, self.index, x)

    def streamed(self, features: Features) -> tuple[Features, Positions | None]:
        if not (geometry := self.geometry(features.fields["x"])):
            return features, None
        if self.settings.rank is None:  # only what enters the lift is measured
            features = features.then(*geometry.after_filter)
        seed = split_seed(self.solver_seed, "positions")
        return Positions.of(features, self.settings.positions, seed)

    def _filter(self, stream: Stream, route: Route, runner: Runner, remember: Remember) -> Layer:
        settings, subject = self.settings, f"layer {self.index}"
        solve = partial(find_filter, stream, route, settings, runner.progress, subject)
        found = remember(partial(stream.once, "filter", solve))
        # One more eigenvector stands in for a linear direction that vanishes.
        vanished = settings.linear and not found.linear.size
        found = found.leading(settings.given_rank + vanished)
        refinement = self._refine(stream, route.view, found, runner)
        table = self.weights if isinstance(self.weights, Table) else None
        layer = replace(_BARE, filter=found, refinement=refinement, table=table)
        directions = to_device((layer.linear, layer.vectors), runner.device)
        basis = filter_basis(*directions, stream.features.fields["x"].dtype)
        return replace(layer, projection=Project(basis))

    def _project(
        self, stream: Stream, work: Pass, layer: Layer, store: Path | None, runner: Runner
    ) -> Columns | Scatter:
        if not store:
            return stream.run(replace(work, writes=()))[0]
        self._say(runner, "writing the filtered features")
        follows = content_digest(layer.projection)
        return stream.write(work, store, "features", stage="projected", follows=follows)[0]

    def _refine(
        self, stream: Stream, view: View, found: Filter, runner: Runner
    ) -> Refinement | None:
        if not self.settings.refine or stream.features.rows < LEAST_ROWS:
            return None
        self._say(runner, "refining")
        labels = label_spread(stream.features.source, runner)
        task = self._refinement(len(found.pairs.values), bool(found.linear.size))
        moment = StreamedMoment(stream, view, tensor_cores=found.tensor_cores)
        fit = partial(task.fit, moment, labels, lambda text: self._say(runner, f"refining; {text}"))
        return stream.once("refinement", fit)

    def _sequels(
        self,
        device: Device,
        geometry: Geometry | None,
        positions: Positions | None,
        view: View,
        x: Field,
    ) -> list[Sequel]:
        settings, basis = self.settings, self._planned_basis(view.feature_count(x), x.dtype)
        sequels = [Sequel([(self._projecting(view, basis, geometry, positions), 1)])]
        if settings.refine:
            sequels.append(
                self._refinement(settings.given_rank, settings.linear).sequel(view, x, device)
            )
        return sequels

    @property
    def contrasts(self) -> Contrasts | None:
        return planned_contrasts(self.labels, self.settings.center)

    def _refinement(self, rank: int, linear: bool) -> RefinementTask:
        settings, seed = self.settings, split_seed(self.solver_seed, "refine")
        held = (self.held_seed, self.copies)
        return RefinementTask(rank, linear, settings.order, settings.refine, seed, *held)

    def _planned_basis(self, width: int, dtype: np.dtype) -> np.ndarray:
        linear = self.settings.linear * (self.contrasts.rank if self.contrasts else 1)
        kept = min(self.settings.given_rank + linear, width)
        return placeholder(width, kept, dtype=dtype)

    def _projecting(
        self, view: View, basis: Array, geometry: Geometry | None, positions: Positions | None
    ) -> Pass:
        statistic = whitening_statistic(self.settings.whiten)
        if not (geometry and positions):
            return Pass((statistic,), (view.projection(basis),), writes=("x", "y"))
        maps = in_slabs((*positions.maps, PerPosition(Project(basis)), *geometry.after_filter))
        summing = OverPositions((statistic,), (), math.prod(geometry.sides))
        return Pass((summing,), maps, writes=("x", "y"))

    def _say(self, runner: Runner, text: str) -> None:
        runner.progress.step(f"layer {self.index}: {text}")


def _learned(learner: Learner, features: Features, runner: Runner) -> Table:
    with runner.checkpoints.within("weights"):
        return Table(*learner.table(features, runner))
