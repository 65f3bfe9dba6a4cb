"""Drawing a layer's lift. A kernel lift is fitted to rows instead, in `infinite`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.errors import InputError
from lofistream.features.activations import HOMOGENEOUS
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.structured import planned_structured, structured_lift
from lofistream.lofi.layers.geometry import Geometry
from lofistream.lofi.layers.layer import Layer, Lift
from lofistream.lofi.settings import MOST_HERMITE_WIDTH, LayerSettings
from lofistream.user_code import UserFunction


@dataclass(frozen=True)
class Lifting:
    settings: LayerSettings
    activation: str | UserFunction
    seed: int

    @property
    def unscaled(self) -> bool:
        """Whether it needs no c. A convolution keeps c = 1 where c would only scale its output."""
        lift, plain = self.settings.lift, self.activation in HOMOGENEOUS and not self.settings.bias
        return lift == "hermite" or (lift == "conv" and plain)

    def planned(self, x: Field) -> Lift | None:
        """A lift of x with the costs of this one, and no parameters."""
        lift, width = self.settings.lift, self.settings.width
        if not width or lift == "kernel":
            return self._hermite(x)
        if lift == "sorf":
            return planned_structured(x, width, self.activation)
        return RandomLift(placeholder(x.width, width, dtype=x.dtype), None, self.activation, 1.0)

    def added(self, layer: Layer, width: int, dtype: np.dtype, geometry: Geometry | None) -> Layer:
        """With its lift. The `width` and scale so far are of one position, if it has any."""
        if not geometry:
            return replace(layer, lift=self._drawn(Field((width,), dtype), layer.scale))
        scale = 1.0 if self.unscaled else layer.scale * math.sqrt(geometry.gathered)
        lift = self._drawn(Field((width * geometry.gathered,), dtype), scale)
        return geometry.placed(replace(layer, scale=scale, lift=lift))

    def _drawn(self, x: Field, scale: float) -> Lift | None:
        settings = self.settings
        if not settings.width or settings.lift == "kernel":
            return self._hermite(x)
        if settings.lift == "sorf":
            how = (scale, self.activation, settings.bias, self.seed)
            return structured_lift(x, settings.width, *how)
        return RandomLift.draw(
            x.width,
            settings.width,
            scale=scale,
            activation=self.activation,
            bias=settings.bias,
            sphere=settings.rows == "sphere",
            seed=self.seed,
            dtype=x.dtype,
        )

    def _hermite(self, x: Field) -> HermiteLift | None:
        if self.settings.lift != "hermite":
            return None
        lift = HermiteLift(x.width, self.settings.degree)
        if lift.width > MOST_HERMITE_WIDTH:
            raise InputError(
                f"A Hermite lift of {x.width:,} inputs has {lift.width:,} features at degree "
                f"{lift.degree}; the limit is {MOST_HERMITE_WIDTH:,}. Filter to fewer inputs first."
            )
        return lift
