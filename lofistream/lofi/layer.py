"""One layer: filter, whiten, scale and lift. Planned from shapes, then fitted from rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.features.lift import RandomLift
from lofistream.features.user_code import UserFunction
from lofistream.features.weights import Weigh
from lofistream.lofi.filter import Filter, find_filter
from lofistream.lofi.labelling import fit_weights
from lofistream.lofi.routes import Route, check_rank, choose_route
from lofistream.lofi.settings import LayerSettings, SolverSettings
from lofistream.lofi.whitening import fit_whitening, planned_whitening, whitening_statistic


@dataclass(frozen=True)
class Layer:
    """A fitted layer. The filter's attributes are None where it has no filter."""

    filter: Filter | None
    projection: Project | None
    whitening: tuple[FeatureMap, ...]
    scale: float  # c, the root mean square norm of what enters the lift
    lift: RandomLift | None

    @property
    def vectors(self) -> np.ndarray | None:
        """C's eigenvectors, [feature, direction]."""
        return self.filter.pairs.vectors if self.filter else None

    @property
    def eigenvalues(self) -> np.ndarray | None:
        return self.filter.pairs.values if self.filter else None

    @property
    def linear(self) -> np.ndarray | None:
        """u/‖u‖ as [feature, 1]; [feature, 0] if it was not kept."""
        return self.filter.linear if self.filter else None

    @property
    def basis(self) -> np.ndarray | None:
        """V, the orthonormal columns that the filter projects on."""
        return self.projection.matrix if self.projection else None

    @property
    def maps(self) -> tuple[FeatureMap, ...]:
        return sum(self.stages().values(), ())

    def stages(self) -> dict[str, tuple[FeatureMap, ...]]:
        """The maps that lead to each stage of the features from the one before."""
        return {
            "projected": (self.projection,) if self.projection else (),
            "filtered": self.whitening,
            "lifted": (self.lift,) if self.lift else (),
        }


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

    def plan(self, features: Features, resources: Resources) -> tuple[Route | None, Plan]:
        settings, x = self.settings, features.fields["x"]
        if settings.rank is None:
            work = Pass((whitening_statistic(settings.whiten),))
            client = Client(between=32 * x.width**2 if settings.whiten == "full" else 0)
            return None, plan_passes(features, [(work, 1)], resources, client)
        check_rank(settings.rank, x.width, features.rows, f"layers.{self.index}.rank")
        last = self._projecting(self.planned(x).projection)
        weighted = features.then(Weigh())
        route = choose_route(weighted, settings, self.solver, self.solver_seed, resources, [last])
        return route, route.plan

    def planned(self, x: Field) -> Layer:
        """A layer with this one's costs and shapes, and no parameters."""
        settings, projection, lift = self.settings, None, None
        if settings.rank is not None:
            kept = min(settings.rank + settings.linear, x.width)
            projection = Project(placeholder(x.width, kept, dtype=x.dtype))
            x = trace_maps([projection], {"x": x})[0]["x"]
        if settings.width:
            matrix = placeholder(x.width, settings.width, dtype=x.dtype)
            lift = RandomLift(matrix, None, self.activation, 1.0)
        return Layer(None, projection, planned_whitening(settings.whiten, x), 1.0, lift)

    def fit(self, features: Features, runner: Runner, projected_store: Path | None = None) -> Layer:
        """Fit the layer. The last pass of a filter writes Vᵀz and y to `projected_store`."""
        settings, subject, dtype = self.settings, f"layer {self.index}", features.fields["x"].dtype
        route, plan = self.plan(features, runner.resources)
        found, projection = None, None
        if route is None:
            runner.progress.step(f"{subject}: measuring its input")
            with Stream(features, plan, runner) as stream:
                summary = stream.sum(whitening_statistic(settings.whiten))
        else:
            assert projected_store
            weigh = fit_weights(features.source, self.weights, settings.center, runner)
            with Stream(features.then(weigh), plan, runner) as stream:
                found = find_filter(stream, route, settings, runner.progress, subject)
                projection = Project(found.basis(dtype))
                runner.progress.step(f"{subject}: writing the filtered features")
                work = self._projecting(projection)
                (summary,) = stream.write(work, projected_store, "features", stage="projected")
        with client_threads(20 * len(summary.mean) ** 3 * (settings.whiten == "full")):
            whitening, scale = fit_whitening(settings.whiten, summary, dtype)
        lift = None
        if settings.width:
            lift = RandomLift.draw(
                len(summary.mean),
                settings.width,
                scale=scale,
                activation=self.activation,
                bias=settings.bias,
                sphere=settings.rows == "sphere",
                seed=self.lift_seed,
                dtype=dtype,
            )
        return Layer(found, projection, whitening, scale, lift)

    def _projecting(self, projection: Project | None) -> Pass:
        assert projection
        return Pass((whitening_statistic(self.settings.whiten),), (projection,), writes=("x", "y"))
