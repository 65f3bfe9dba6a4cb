"""Ridge regression on a random first layer. The trained networks start and end as this does."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.features.base import FeatureMap
from lofistream.features.lift import RandomLift
from lofistream.lofi.readouts.readout import Readout
from lofistream.multiindex.estimator import EstimatorTask, Recovery, Setup, Steps
from lofistream.multiindex.networks.limits import ridge_limits
from lofistream.multiindex.networks.settings import NetworkSettings
from lofistream.user_code import UserFunction, named_function


@dataclass(frozen=True)
class RandomFeaturesTask(EstimatorTask):
    settings: NetworkSettings
    setup: Setup

    @cached_property
    def activation(self) -> str | UserFunction:
        return named_function(self.settings.activation, self.setup.folder)

    def functions(self) -> list[UserFunction]:
        return [self.activation] if isinstance(self.activation, UserFunction) else []

    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        return (self.placeholder_layer(x),)

    def placeholder_layer(self, x: Field) -> RandomLift:
        width = self.settings.width
        matrix = placeholder(x.width, width, dtype=x.dtype)
        return RandomLift(matrix, None, self.activation, width**-0.5)

    def first_layer(self, x: Field) -> RandomLift:
        """σ(Fx + b)/√p, where F has N(0, 1/d) entries, or rows of length 1 on the sphere."""
        settings = self.settings
        drawn = RandomLift.draw(
            x.width,
            settings.width,
            scale=math.sqrt(x.width),
            activation="tanh",  # any for which the 1/√p stays out of the matrix
            bias=settings.bias,
            sphere=settings.sphere,
            seed=self.setup.seed("lift", 0),
            dtype=x.dtype,
        )
        return RandomLift(drawn.matrix, drawn.bias, self.activation, drawn.gain)

    def plan(self, features: Features, resources: Resources) -> Steps:
        if not (readout := self.setup.readout):
            return {}
        x = features.fields["x"]
        lifted = features.then(*self.planned(x))
        expanded = lifted.then(*readout.planned_expansion(lifted.fields["x"]))
        route = readout.plan(expanded, resources, x.dtype)
        return {"readout": (route.name, route.plan)}

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        layer = self.first_layer(features.fields["x"])
        readout = self.read_out(features.then(layer), runner)
        return Recovery(self.settings.kind, (layer,), None, readout=readout)

    def read_out(self, lifted: Features, runner: Runner) -> Readout | None:
        if not self.setup.readout:
            return None
        runner.progress.enter("readout")
        with runner.checkpoints.within("readout"):
            return self.setup.readout.fit(lifted, runner)

    def theory(self, dimension: int, rows: int) -> dict[str, Any]:
        return ridge_limits(self.settings, self.setup, self.activation, dimension, rows)
