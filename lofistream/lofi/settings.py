"""The settings of a layer, the solver and the readout. docs/pipelines.md explains each."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lofistream.features.activations import ACTIVATIONS
from lofistream.features.weights import TRANSFORMS
from lofistream.settings import Count, Natural, Settings, choose

MOST_LIFT_WIDTH = 2**22


def _name_or_function(value: Any, names: Collection[str]) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.]+:\w+", value):
        return value
    try:
        return choose(value, names)
    except ValueError as error:
        raise ValueError(f'{error} Your own function is written "module:function".') from None


WeightsName = Annotated[str, BeforeValidator(lambda v: _name_or_function(v, ("auto", *TRANSFORMS)))]
ActivationName = Annotated[str, BeforeValidator(lambda v: _name_or_function(v, ACTIVATIONS))]


class LayerSettings(Settings):
    """An optional filter, optional whitening, then an optional lift."""

    name: str | None = Field(None, pattern=r"^[A-Za-z_][\w-]*$")
    rank: Natural | None = None
    linear: bool = True
    weights: WeightsName = "auto"
    center: bool = True
    deflate: bool = False
    order: Literal["magnitude", "largest"] = "magnitude"
    refine: Literal[0] = 0
    whiten: Literal["none", "std", "rms", "centred", "full"] = "none"
    lift: Literal["random"] = "random"
    width: Annotated[Count, Field(le=MOST_LIFT_WIDTH)] | None = None
    activation: ActivationName = "relu"
    bias: float = Field(0.0, ge=0)
    rows: Literal["gaussian", "sphere"] = "gaussian"
    store: Literal["auto", "filtered", "lifted"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(whiten := values.get("whiten"), bool | str):
            known = {"true": "full", "false": "none", "centered": "centred"}
            return {**values, "whiten": known.get(str(whiten).lower(), whiten)}
        return values

    @model_validator(mode="after")
    def _check_purpose(self) -> Self:
        if self.rank is None and self.width is None:
            raise ValueError("a layer needs a rank (to filter), a width (to lift), or both.")
        if self.rank == 0 and not self.linear:
            raise ValueError("rank = 0 with linear = false keeps no direction. Change one of them.")
        return self


class SolverSettings(Settings):
    route: Literal["auto", "dense", "matrix-free"] = "auto"
    tolerance: float | None = Field(default=None, gt=0, lt=1)
    max_passes: Count = 200
    block: Count | None = None


class ReadoutSettings(Settings):
    kind: Literal["ridge", "none"] = "ridge"
    penalty: Literal["gcv"] | float | list[float] = "gcv"

    @field_validator("penalty", mode="before")
    @classmethod
    def _check_penalty(cls, value: Any) -> Any:
        if isinstance(value, str):
            return choose(value, ["gcv"])
        numbers = value if isinstance(value, list | tuple) else [value]
        real = all(isinstance(a, int | float) and not isinstance(a, bool) for a in numbers)
        if not (numbers and real and all(0 <= a < float("inf") for a in numbers)):
            raise ValueError(
                f'needs "gcv", a number of at least 0 or a list of them, not {value!r}.'
            )
        return value
