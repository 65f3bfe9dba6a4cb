"""The settings of a layer, the solver and the readout. docs/pipelines.md explains each."""

from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from lofistream.features.activations import ACTIVATIONS
from lofistream.features.weights import TRANSFORMS
from lofistream.settings import Count, Natural, Settings, choose, name_or_function

MOST_LIFT_WIDTH, MOST_HERMITE_WIDTH = 2**22, 2**28
MOST_LANDMARKS = 2**17
LEAST_REFINE = 10
CONVOLUTION_KEYS = ("kernel_size", "stride", "padding", "pool", "pooling")
POSITION_KEYS = ("filter_pool", "filter_pooling", "normalize", "positions")
_MOST_SIDE = 4096


def _sizes(value: Any) -> int | list[int]:
    each = list(value) if isinstance(value, list | tuple) else [value]
    if not (each and all(isinstance(n, Integral) and not isinstance(n, bool) for n in each)):
        raise ValueError(f"needs a whole number, or a list of one for each axis, not {value!r}.")
    if not all(1 <= n <= _MOST_SIDE for n in each):
        raise ValueError(f"needs sizes from 1 to {_MOST_SIDE:,}, not {value!r}.")
    return list(map(int, each)) if isinstance(value, list | tuple) else int(value)


def _rank(value: Any) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(Natural).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").partition(",")[0].lower()
        raise ValueError(f'{reason} or "auto", not {value!r}.') from None


Rank = Annotated[int | Literal["auto"], BeforeValidator(_rank)]
Sizes = Annotated[int | list[int], BeforeValidator(_sizes)]
WeightsName = Annotated[str, BeforeValidator(lambda v: name_or_function(v, ("auto", *TRANSFORMS)))]
ActivationName = Annotated[str, BeforeValidator(lambda v: name_or_function(v, ACTIVATIONS))]


class LayerSettings(Settings):
    """An optional filter, optional whitening, then an optional lift."""

    name: str | None = Field(None, pattern=r"^[A-Za-z_][\w-]*$")
    rank: Rank | None = None
    linear: bool = True
    weights: WeightsName = "auto"
    center: bool = True
    deflate: bool = False
    order: Literal["magnitude", "largest"] = "magnitude"
    solve_rank: Count | None = None
    null_draws: Annotated[Natural, Field(le=999)] = 0
    refine: Annotated[Natural, Field(le=10**5)] = 0
    whiten: Literal["none", "std", "rms", "centred", "full"] = "none"
    lift: Literal["random", "hermite", "conv", "sorf", "kernel"] = "random"
    degree: Annotated[Count, Field(ge=2, le=3)] = 2
    width: Annotated[Count, Field(le=MOST_LIFT_WIDTH)] | None = None
    activation: ActivationName = "relu"
    bias: float = Field(0.0, ge=0)
    rows: Literal["gaussian", "sphere"] = "gaussian"
    store: Literal["auto", "filtered", "lifted"] = "auto"
    kernel_size: Sizes = 3
    stride: Sizes = 1
    padding: Literal["same", "valid"] = "same"
    pool: Sizes = 1
    pooling: Literal["max", "mean"] = "max"
    filter_pool: Sizes = 1
    filter_pooling: Literal["max", "mean"] = "max"
    normalize: bool = False
    positions: Count | None = None
    flatten: bool = False

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(whiten := values.get("whiten"), bool | str):
            known = {"true": "full", "false": "none", "centered": "centred"}
            return {**values, "whiten": known.get(str(whiten).lower(), whiten)}
        return values

    @model_validator(mode="before")
    @classmethod
    def _learned_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("weights")).strip().lower() == "learned":
            return {"order": "largest", "center": False, **values}
        return values

    @model_validator(mode="after")
    def _check_learned(self) -> Self:
        if self.weights != "learned":
            return self
        if not self.rank:
            raise ValueError("learned weights serve eigenvectors. Give a rank of at least 1.")
        clashes = {
            "order": self.order != "largest",
            "center": self.center,
            "deflate": self.deflate,
            "refine": self.refine,
        }
        for key in filter(clashes.get, clashes):
            raise ValueError(f'{key} does not go with weights = "learned". Remove it.')
        return self

    @model_validator(mode="after")
    def _check_purpose(self) -> Self:
        if self.rank is None and not self.lifts:
            raise ValueError("a layer needs a rank (to filter), a width (to lift), or both.")
        if self.lift == "hermite" and self.width:
            raise ValueError("a Hermite lift has every product of its degree. Remove width.")
        if self.lift == "sorf" and not self.width:
            raise ValueError("a structured lift needs a width. Give one, or remove lift.")
        if self.lift in ("sorf", "kernel") and self.rows != "gaussian":
            raise ValueError(f'rows belongs to a random lift, not to "{self.lift}". Remove it.')
        if self.lift != "hermite" and self.degree != 2:
            raise ValueError(
                'degree belongs to a Hermite lift. Set lift = "hermite", or remove it.'
            )
        if self.rank is None and (self.refine or self.solve_rank):
            raise ValueError("refine and solve_rank belong to a filter. Give the layer a rank.")
        if self.null_draws and not self.rank:
            raise ValueError("null_draws tests eigenvalues, so it needs a rank of at least 1.")
        if self.solve_rank and self.rank != "auto" and self.solve_rank < self.given_rank:
            raise ValueError("solve_rank is below rank. Raise it, or remove it.")
        if 0 < self.refine < LEAST_REFINE:
            raise ValueError(f"refine counts passes, and needs at least {LEAST_REFINE}, or 0.")
        if self.rank == 0 and not self.linear:
            raise ValueError("rank = 0 with linear = false keeps no direction. Change one of them.")
        return self

    @model_validator(mode="after")
    def _check_convolution(self) -> Self:
        if self.lift == "conv" and not self.width:
            raise ValueError("a convolution needs a width: its number of channels.")
        if self.lift != "conv" and (given := self._changed(CONVOLUTION_KEYS)):
            raise ValueError(
                f'{given[0]} belongs to a convolution. Set lift = "conv", or remove it; '
                "filter_pool pools before the lift."
            )
        if self.flatten and self.spatial_keys:
            raise ValueError(f"flatten leaves no positions for {self.spatial_keys[0]}. Remove one.")
        return self

    @property
    def given_rank(self) -> int:
        """The number of eigenvectors, which is 0 without a filter."""
        assert self.rank != "auto", "the rank has yet to be chosen"
        return self.rank or 0

    @property
    def spatial_keys(self) -> list[str]:
        """The settings given that need an input of positions and channels."""
        return ['lift = "conv"'] * (self.lift == "conv") + self._changed(POSITION_KEYS)

    def _changed(self, keys: tuple[str, ...]) -> list[str]:
        return [
            key for key in keys if getattr(self, key) != LayerSettings.model_fields[key].default
        ]

    @property
    def lifts(self) -> bool:
        return bool(self.width) or self.lift in ("hermite", "kernel")


class SolverSettings(Settings):
    route: Literal["auto", "dense", "matrix-free"] = "auto"
    tolerance: float | None = Field(default=None, gt=0, lt=1)
    max_passes: Count = 200
    block: Count | None = None


class ReadoutSettings(Settings):
    kind: Literal["ridge", "logistic", "polynomial", "none"] = "ridge"
    degree: Annotated[Count, Field(le=10)] = 5
    penalty: Literal["gcv"] | float | list[float] = "gcv"
    route: Literal["auto", "dense", "matrix-free"] = "auto"
    tolerance: float = Field(default=1e-4, gt=0, lt=1)
    max_passes: Annotated[Count, Field(ge=6)] = 200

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
