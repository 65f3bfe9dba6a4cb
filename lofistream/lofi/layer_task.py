"""Fitting one layer: filter, whiten, scale and lift. Planned from shapes, then fitted from rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.device import Device, to_device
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
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.structured import planned_structured, structured_lift
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.lofi.filter import Filter, filter_basis, find_filter
from lofistream.lofi.infinite import InfiniteWidth
from lofistream.lofi.labelling import fit_contrasts, label_spread, planned_contrasts
from lofistream.lofi.layer import Layer, Lift
from lofistream.lofi.noise import NoiseTask
from lofistream.lofi.refinement import LEAST_ROWS, Refinement, RefinementTask
from lofistream.lofi.routes import Route, Sequel, check_rank, choose_route
from lofistream.lofi.settings import MOST_HERMITE_WIDTH, LayerSettings, SolverSettings
from lofistream.lofi.tensor_cores import Rule
from lofistream.lofi.whitening import fit_whitening, planned_whitening, whitening_statistic
from lofistream.naming import split_seed
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.operators import StreamedMoment
from lofistream.user_code import UserFunction

# Runs the solve that it is given, or returns the filter that an earlier one left.
Remember = Callable[[Callable[[], Filter]], Filter]


@dataclass(frozen=True)
class LayerTask:
    """All that determines a layer, apart from its input."""

    index: int
    settings: LayerSettings
    solver: SolverSettings
    weights: str | UserFunction
    activation: str | UserFunction
    lift_seed: int
    solver_seed: int
    held_seed: int = 0  # the same for every layer, so that all hold out the same rows
    tensor_cores: Rule = "never"
    labels: Labels = Labels(())
    after_kernel: bool = False  # whether its input is a kernel lift

    def __post_init__(self) -> None:
        """Refuses what has no meaning for vector labels."""
        settings, labels = self.settings, self.labels
        if labels.outputs == 1 or settings.rank is None:
            return
        given = {
            "refine": settings.refine,
            "null_draws": settings.null_draws,
            "order": settings.order != "magnitude",
            "weights": labels.classes and self.weights != "raw",
        }
        for key in filter(given.get, given):
            kind = "classes" if labels.classes else "columns"
            other = "list some in data.positive" if labels.classes else "fit one at a time"
            raise InputError(
                f"layers.{self.index}.{key} needs two classes or one numeric label, but y has "
                f"{labels.outputs:,} {kind}. Remove it, or {other}."
            )

    @property
    def reads_rows(self) -> bool:
        """A Hermite lift on its own has nothing to fit."""
        settings = self.settings
        return (settings.rank, settings.whiten, settings.lift) != (None, "none", "hermite")

    @property
    def infinite(self) -> InfiniteWidth:
        how = (self.activation, self.lift_seed, self.after_kernel)
        return InfiniteWidth(self.index, self.settings, *how)

    def plan(self, features: Features, resources: Resources) -> tuple[Route | None, Plan]:
        settings, x, key = self.settings, features.fields["x"], f"layers.{self.index}"
        if settings.rank is None:
            work = Pass((whitening_statistic(settings.whiten),))
            client = Client(between=32 * x.width**2 if settings.whiten == "full" else 0)
            return None, plan_passes(features, [(work, 1)], resources, client)
        check_rank(settings.rank, x.width, features.rows, f"{key}.rank")
        check_rank(settings.solve_rank or 0, x.width, features.rows, f"{key}.solve_rank")
        sequels = partial(self._sequels, resources.device)
        how = (self.solver_seed, resources, self.tensor_cores, sequels, self._contrasts)
        route = choose_route(features, settings, self.solver, *how)
        return route, route.plan

    def planned(self, x: Field, rows: int) -> Layer:
        """A layer with this one's costs and shapes, and no parameters."""
        settings, projection = self.settings, None
        if settings.rank is not None:
            projection = Project(self._planned_basis(x.width, x.dtype))
            x = projection.fields({"x": x})["x"]
        lift: Lift | None = self._hermite(x.width)
        if settings.lift == "kernel":
            lift = self.infinite.planned(x, rows)
        elif settings.lift == "sorf" and settings.width:
            lift = planned_structured(x, settings.width, self.activation)
        elif settings.width:
            matrix = placeholder(x.width, settings.width, dtype=x.dtype)
            lift = RandomLift(matrix, None, self.activation, 1.0)
        return Layer(None, projection, planned_whitening(settings.whiten, x), 1.0, lift)

    def fit(
        self,
        features: Features,
        runner: Runner,
        projected_store: Path | None = None,
        remember: Remember = lambda solve: solve(),
    ) -> Layer:
        """Fit the layer. The last pass of a filter writes Vᵀz and y to any `projected_store`."""
        settings, x = self.settings, features.fields["x"]
        if not self.reads_rows:
            return self.planned(x, features.rows)
        route, plan = self.plan(features, runner.resources)
        found, refinement, projection = None, None, None
        if route is None:
            self._say(runner, "measuring its input")
            with Stream(features, plan, runner) as stream:
                summary = stream.sum(whitening_statistic(settings.whiten))
        else:
            weigh, contrasts = fit_contrasts(
                features.source, self.labels, self.weights, settings.center, runner
            )
            route = replace(route, contrasts=contrasts)
            with Stream(route.features.weighted(weigh), plan, runner) as stream:
                found = remember(lambda: self._solve(stream, route, weigh, runner))
                # One more eigenvector stands in for a linear direction that vanishes.
                vanished = settings.linear and not found.linear.size
                found = found.leading((settings.rank or 0) + vanished)
                directions = found.linear, found.pairs.vectors
                refinement = self._refine(stream, route.view, found, runner)
                if refinement and refinement.kept:
                    directions = refinement.linear, refinement.vectors
                projection = Project(filter_basis(*to_device(directions, runner.device), x.dtype))
                work = self._projecting(route.view, projection.matrix)
                if projected_store:
                    self._say(runner, "writing the filtered features")
                    facts: dict[str, Any] = {
                        "stage": "projected",
                        "follows": content_digest(projection),
                    }
                    (summary,) = stream.write(work, projected_store, "features", **facts)
                else:
                    (summary,) = stream.run(replace(work, writes=()))
        with client_threads(20 * len(summary.mean) ** 3 * (settings.whiten == "full")):
            whitening, scale = fit_whitening(settings.whiten, summary, x.dtype)
        lift = self._lift(len(summary.mean), scale, x.dtype)
        layer = Layer(found, projection, whitening, scale, lift, refinement)
        return self.infinite.completed(layer, features, projected_store, runner)

    def _solve(self, stream: Stream, route: Route, weigh: Weigh, runner: Runner) -> Filter:
        settings = self.settings
        solve = partial(
            find_filter, stream, route, settings, runner.progress, f"layer {self.index}"
        )
        found = stream.once("filter", solve)
        if not settings.null_draws:
            return found
        self._say(runner, "finding the noise edge from null labels")
        removed = found.linear if settings.deflate else found.linear[:, :0]
        moment = StreamedMoment(stream, route.view, tensor_cores=found.tensor_cores)
        edge = self._noise().edge(moment, weigh, removed, runner)
        return found.against(edge, settings.order)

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

    def _lift(self, inputs: int, scale: float, dtype: np.dtype) -> Lift | None:
        settings = self.settings
        if not settings.width or settings.lift == "kernel":
            return self._hermite(inputs)
        if settings.lift == "sorf":
            how = (scale, self.activation, settings.bias, self.lift_seed)
            return structured_lift(Field((inputs,), dtype), settings.width, *how)
        return RandomLift.draw(
            inputs,
            settings.width,
            scale=scale,
            activation=self.activation,
            bias=settings.bias,
            sphere=settings.rows == "sphere",
            seed=self.lift_seed,
            dtype=dtype,
        )

    def _hermite(self, inputs: int) -> HermiteLift | None:
        if self.settings.lift != "hermite":
            return None
        lift = HermiteLift(inputs, self.settings.degree)
        if lift.width > MOST_HERMITE_WIDTH:
            raise InputError(
                f"A Hermite lift of {inputs:,} inputs has {lift.width:,} features at degree "
                f"{lift.degree}; the limit is {MOST_HERMITE_WIDTH:,}. Filter to fewer inputs first."
            )
        return lift

    def _sequels(self, device: Device, view: View, x: Field) -> list[Sequel]:
        settings, basis = self.settings, self._planned_basis(view.feature_count(x), x.dtype)
        sequels = [Sequel([(self._projecting(view, basis), 1)])]
        if settings.null_draws:
            sequels.append(self._noise().sequel(view, x))
        if settings.refine:
            sequels.append(
                self._refinement(settings.rank or 0, settings.linear).sequel(view, x, device)
            )
        return sequels

    @property
    def _contrasts(self) -> Contrasts | None:
        return planned_contrasts(self.labels, self.settings.center)

    def _noise(self) -> NoiseTask:
        settings = self.settings
        return NoiseTask(settings.null_draws, settings.order, split_seed(self.solver_seed, "null"))

    def _refinement(self, rank: int, linear: bool) -> RefinementTask:
        settings, seed = self.settings, split_seed(self.solver_seed, "refine")
        return RefinementTask(rank, linear, settings.order, settings.refine, seed, self.held_seed)

    def _planned_basis(self, width: int, dtype: np.dtype) -> np.ndarray:
        linear = self.settings.linear * (self._contrasts.rank if self._contrasts else 1)
        kept = min((self.settings.rank or 0) + linear, width)
        return placeholder(width, kept, dtype=dtype)

    def _projecting(self, view: View, basis: np.ndarray) -> Pass:
        statistic = whitening_statistic(self.settings.whiten)
        return Pass((statistic,), (view.projection(basis),), writes=("x", "y"))

    def _say(self, runner: Runner, text: str) -> None:
        runner.progress.step(f"layer {self.index}: {text}")
