"""Fitting a readout: any polynomial expansion, and then the fastest method that fits in memory."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.labels import Labels
from lofistream.engine.choosing import all_fitting, first_fitting
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.features.polynomial import Polynomial
from lofistream.linalg.operator import BelowRounding
from lofistream.lofi.readouts.descent import Descending
from lofistream.lofi.readouts.few_rows import FewRows
from lofistream.lofi.readouts.method import Method
from lofistream.lofi.readouts.readout import Readout
from lofistream.lofi.readouts.solving import Solving
from lofistream.lofi.settings import ReadoutSettings
from lofistream.lofi.tensor_cores import Rule, tensor_core_choices
from lofistream.lofi.whitening import fit_whitening, planned_whitening
from lofistream.sums.spread import Spread

_MOST_TERMS = 20_000
_SKETCH_RANKS = (512, 256, 128, 32, 8)  # each doubling saves passes


@dataclass(frozen=True)
class ReadoutRoute:
    method: Method
    plan: Plan

    @property
    def name(self) -> str:
        return self.method.route


@dataclass(frozen=True)
class ReadoutTask:
    settings: ReadoutSettings
    labels: Labels
    seed: int
    tensor_cores: Rule = "never"
    copies: int = 1  # consecutive rows that are one example

    def __post_init__(self) -> None:
        if self.settings.kind == "logistic" and not self.labels.classes:
            raise InputError(
                'readout.kind is "logistic", but the labels are taken as numbers. '
                'Use "ridge", or set data.task = "classification".'
            )

    def planned_expansion(self, x: Field) -> tuple[FeatureMap, ...]:
        if self.settings.kind != "polynomial":
            return ()
        polynomial = Polynomial(self.settings.degree)
        if (terms := polynomial.fields({"x": x})["x"].width) > _MOST_TERMS:
            raise InputError(
                f"A polynomial readout of degree {polynomial.degree} in {x.width:,} features has "
                f"{terms:,} terms; the limit is {_MOST_TERMS:,}. "
                "End with a narrow filter, or use ridge."
            )
        return *planned_whitening("centred", x), polynomial

    def plan(
        self, features: Features, resources: Resources, dtype: np.dtype | None = None
    ) -> ReadoutRoute:
        """For `features` that have been through the expansion, with ridge's products in `dtype`."""

        def planned(method: Method) -> ReadoutRoute:
            return ReadoutRoute(method, method.plan(features, resources))

        def fastest(methods: list[Method]) -> ReadoutRoute:
            return min(all_fitting(methods, planned), key=lambda route: route.plan.estimate.seconds)

        return first_fitting(self._methods(features, resources, dtype), fastest)

    def fit(self, features: Features, runner: Runner) -> Readout:
        x = features.fields["x"]
        if expansion := self.planned_expansion(x):
            (columns,) = run_once(features, Pass((Spread(),)), runner)
            expansion = (*fit_whitening("centred", columns, x.dtype)[0], expansion[-1])
        return replace(self._fit_linear(features.then(*expansion), runner), expansion=expansion)

    def _fit_linear(self, features: Features, runner: Runner) -> Readout:
        route = self.plan(features, runner.resources)
        try:
            return route.method.fit(features, route.plan, runner)
        except BelowRounding:
            runner.progress.note(
                "readout: the penalty is within float32's rounding; using float64."
            )
        route = self.plan(features, runner.resources, np.dtype(np.float64))
        return route.method.fit(features, route.plan, runner)

    def _methods(
        self, features: Features, resources: Resources, dtype: np.dtype | None
    ) -> list[list[Method]]:
        """Groups of rivals, in order of preference."""
        x, shared = features.fields["x"], (self.settings, self.labels, self.seed, self.copies)
        dense: list[Method] = [Descending(*shared)]
        if self.settings.kind != "logistic":
            dtype = x.dtype if dtype is None else dtype
            choices = tensor_core_choices(self.tensor_cores, dtype, resources)
            dense = [Solving(*shared, dtype, rounded) for rounded in choices]
        dense += [FewRows(*shared)] * (features.rows < x.width)
        sketched: list[list[Method]] = [
            [Descending(*shared, min(rank, x.width, features.rows))] for rank in _SKETCH_RANKS
        ]
        routes = {"dense": [dense], "matrix-free": sketched, "auto": [dense, *sketched]}
        return routes[self.settings.route]
