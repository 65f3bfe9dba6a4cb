"""The steps that infinite width adds to a layer, once its filter and its scale are known.

A kernel lift gathers its landmarks in one pass, and makes them orthonormal. A filter after such a
lift measures each feature's Ê[φ²], from which its relevance and its complexity follow.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lofistream.arrays.device import Array, array_bytes, to_device, to_host
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.selection import Subset
from lofistream.engine import rates
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import InputError
from lofistream.features.affine import Project
from lofistream.features.limits import CLOSED_FORMS, SERIES_TERMS, hermite_series
from lofistream.features.nystrom import BAND, KernelLift, Landmarks
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.settings import MOST_LANDMARKS, LayerSettings
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Spread
from lofistream.user_code import UserFunction

_GATHERING = Pass((Collect("x"),))
_MOST_MISSED = 0.01  # of the kernel's diagonal, by its series


@dataclass(frozen=True)
class _Factoring:
    """A lift so far, without its activation: a checkpoint cannot hold the user's code."""

    bands: tuple[Array, ...] = ()
    floor: float = 0.0


@dataclass(frozen=True)
class InfiniteWidth:
    index: int
    settings: LayerSettings
    activation: str | UserFunction
    seed: int
    after_kernel: bool

    def planned(self, x: Field, rows: int) -> KernelLift | None:
        return self._planned(x, rows) if self.settings.lift == "kernel" else None

    def _planned(self, x: Field, rows: int) -> KernelLift:
        return KernelLift.planned(x, self._count(rows), self.activation, self.settings.bias)

    def steps(
        self, layer: Layer, projected: Features, resources: Resources
    ) -> dict[str, tuple[str, Plan]]:
        """For the forecast, by name."""
        steps, x, name = {}, projected.fields["x"], f"layer {self.index}"
        if self.after_kernel and self.settings.rank:
            work = _measuring(placeholder(x.width, x.width, dtype=x.dtype))
            steps[f"{name} relevance"] = "", plan_passes(projected, [(work, 1)], resources)
        if self.settings.lift == "kernel":
            route = "exact" if self._count(projected.rows) == projected.rows else "nystrom"
            steps[f"{name} kernel"] = (
                route,
                self._plan(projected.then(*layer.stages()["filtered"]), resources),
            )
        return steps

    def completed(
        self, layer: Layer, features: Features, projected_store: Path | None, runner: Runner
    ) -> Layer:
        """`layer` was fitted on `features`, and has no kernel lift yet."""
        if not (self.after_kernel or self.settings.lift == "kernel"):
            return layer
        stages = layer.stages()
        projected = features.then(*stages.get("unpooled", ()), *stages["projected"])
        if layer.projection and projected_store:
            projected = Features(open_data(projected_store))
        basis, vectors = layer.basis, layer.vectors
        measured = self.after_kernel and self.settings.rank and not layer.refined
        if measured and basis is not None and vectors is not None:
            # The eigenvectors lie in the span of the basis, so the narrow features are enough.
            work = _measuring((basis.T @ vectors).astype(basis.dtype))
            (columns,) = run_once(projected, work, runner)
            layer = replace(layer, mean_squares=columns.variance + columns.mean**2)
        if self.settings.lift == "kernel":
            lift = self._fit(projected.then(*layer.stages()["filtered"]), layer.scale, runner)
            layer = replace(layer, lift=lift)
        return layer

    def _plan(self, filtered: Features, resources: Resources) -> Plan:
        x = filtered.fields["x"]
        lift = self._planned(x, filtered.rows)
        # The rows in pieces, whole and scaled; the lift; and a band's kernel, mostly in float64.
        between = 3 * lift.width * x.nbytes + array_bytes(lift) + 48 * BAND * lift.width
        between += lift.landmarks.cost(x).accumulator
        seconds = rates.solver_seconds(_work(lift.width, x), len(lift.bands), resources.device)
        client = Client(between=between, seconds=seconds)
        return plan_passes(self._sample(filtered), [(_GATHERING, 1)], resources, client)

    def _fit(self, filtered: Features, scale: float, runner: Runner) -> KernelLift:
        sample, plan = self._sample(filtered), self._plan(filtered, runner.resources)
        runner.progress.step(f"layer {self.index}: factoring the kernel of {sample.rows:,} rows")
        with Stream(sample, plan, runner) as stream:
            landmarks, work = self._landmarks(stream, scale), _work(sample.rows, sample.fields["x"])
            with client_threads(work), stream.keeping("bands") as keeper:
                state = keeper.recall() or _Factoring()
                while (lift := KernelLift(landmarks, state.bands, state.floor)).width < sample.rows:
                    keeper.keep(state)
                    lift = lift.extended()
                    state = _Factoring(lift.bands, lift.floor)
        return to_host(lift)

    def _landmarks(self, stream: Stream, scale: float) -> Landmarks:
        rows = to_device(stream.run(_GATHERING)[0].reshape(stream.features.rows, -1), stream.device)
        landmarks = Landmarks.of(rows, self.activation, scale, self.settings.bias)
        if self.activation not in CLOSED_FORMS:
            series, squares = hermite_series(self.activation, landmarks.lengths)
            whole = float(squares.sum())
            if (missed := whole - float((series**2).sum())) > _MOST_MISSED * whole:
                raise InputError(
                    f"layers.{self.index}.activation is too rough for a kernel lift: "
                    f"{SERIES_TERMS} terms of its Hermite series miss {missed / whole:.1%} of its "
                    'mean square. Use a smoother one, a smaller bias, or lift = "random".'
                )
        return landmarks

    def _sample(self, filtered: Features) -> Features:
        source, count = filtered.source, self._count(filtered.rows)
        chosen = Subset(source, count, self.seed) if count < source.rows else source
        return Features(chosen, filtered.maps)

    def _count(self, rows: int) -> int:
        count = min(self.settings.width or rows, rows)
        if count > MOST_LANDMARKS:
            raise InputError(
                f"The kernel lift of layer {self.index} would have {count:,} landmarks; the limit "
                f"is {MOST_LANDMARKS:,}. Set layers.{self.index}.width to fewer, such as 5000."
            )
        return count


def _measuring(mixing: np.ndarray) -> Pass:
    return Pass((Spread(),), (Project(mixing),))


def _work(count: int, x: Field) -> float:
    """In float32 operations. Each band also takes two products and a factor in float64."""
    products = count**2 * (count / 3 + x.width) * x.dtype.itemsize / 4
    return products + BAND * count * (4 * count + 4 * BAND)
