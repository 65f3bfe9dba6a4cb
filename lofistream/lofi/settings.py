"""The settings of a layer, the solver and the readout."""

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
    """A name for `--set` and sweeps, as in `layers.top.rank`."""
    rank: Rank | None = None
    """How many eigenvectors the filter keeps: at most the input's width and the number of rows. 0
    keeps only the linear direction, and `"auto"` chooses. Without it, the layer has no filter."""
    linear: bool = True
    """Also keep the linear direction Ê[y z], or those of several labels or classes. `rank` does not
    count them."""
    weights: WeightsName = "auto"
    """What stands for y in the filter: `"raw"` (y itself), `"tanh"` (of the standardised label),
    `"learned"`, or your own `"module:function"`. Auto is raw for classes and tanh for regression.
    More than two classes take only raw. Learned weights need one label and whole rows, and exclude
    `deflate` and `refine`."""
    center: bool = True
    """Subtract the mean of the weights."""
    deflate: bool = False
    """Project the linear direction out before finding eigenvectors."""
    order: Literal["magnitude", "largest"] = "magnitude"
    """Rank eigenvalues by their size, or by their signed value."""
    solve_rank: Count | None = None
    """Find this many eigenvectors, and keep the first `rank`. Sweeps set it, to share one solve.
    With `rank = "auto"`, it is the highest rank to try."""
    null_draws: Annotated[Natural, Field(le=999)] = 0
    """How many null labellings of each kind measure the noise edge. 19 is the least that tests at
    5%."""
    refine: Annotated[Natural, Field(le=10**5)] = 0
    """The most passes of residual refinement: 0, or at least 10. With under 500 rows it is skipped,
    with a warning."""
    whiten: Literal["none", "std", "rms", "centred", "full"] = "none"
    """How to rescale the filtered features: to unit deviation (`"std"`), to unit mean square
    (`"rms"`), to mean 0 and unit deviation (`"centred"`), or to identity covariance (`"full"`, or
    true)."""
    lift: Literal["random", "hermite", "conv", "sorf", "kernel"] = "random"
    """`"random"` is a dense random layer, and `"sorf"` a faster, structured one. `"conv"` lifts
    every patch of an image or a sequence. `"hermite"` gives every Hermite product of one degree, up
    to 2²⁸ of them. `"kernel"` is a random layer of infinite width."""
    degree: Annotated[Count, Field(ge=2, le=3)] = 2
    """Of a Hermite lift."""
    width: Annotated[Count, Field(le=MOST_LIFT_WIDTH)] | None = None
    """How many random features; for a convolution, channels; for a kernel lift, landmarks. A
    Hermite lift takes none. Without it, a layer has no lift, unless that is Hermite or kernel."""
    activation: ActivationName = "relu"
    """`relu`, `relu01`, `tanh`, `erf`, `sigmoid`, `gelu`, `step`, `square`, `identity`, `sine`,
    `softplus` (less log 2), the orthonormal `hermite2`, `hermite3` or `hermite4`, or your own
    `"module:function"`."""
    bias: float = Field(0.0, ge=0)
    """The standard deviation of a Gaussian bias. With very few inputs, a lift needs one to fit a
    curve."""
    rows: Literal["gaussian", "sphere"] = "gaussian"
    """`"sphere"` gives every row of the lift's matrix the same length."""
    store: Literal["auto", "filtered", "lifted"] = "auto"
    """What is written for the next layer: the wide `"lifted"` features, or the narrow `"filtered"`
    ones, which each pass lifts again. Auto takes the cheaper, and never writes a Hermite lift, a
    convolution or more than 16,384 features."""
    kernel_size: Sizes = 3
    """The size of a convolution's patches: one number up to 4,096, or a list with one for each
    axis."""
    stride: Sizes = 1
    """The step between patches, given in the same way."""
    padding: Literal["same", "valid"] = "same"
    """`"same"` puts zeros around the map, to give ⌈side/stride⌉ positions. `"valid"` keeps only
    whole patches."""
    pool: Sizes = 1
    """The size of the windows that are pooled after the convolution, and so before the next layer's
    filter."""
    pooling: Literal["max", "mean"] = "max"
    """What `pool` takes of each window."""
    filter_pool: Sizes = 1
    """The size of the windows that are pooled right after this layer's filter."""
    filter_pooling: Literal["max", "mean"] = "max"
    """What `filter_pool` takes of each window."""
    normalize: bool = False
    """After the filter and its pooling, give each position's channels unit length."""
    positions: Count | None = None
    """Fit the filter on this many random positions of each row, instead of all."""
    flatten: bool = False
    """Treat the input map as one vector, so that the filter is dense."""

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
    """`"dense"` sums the whole matrix in one pass. `"matrix-free"` never forms it, and takes a pass
    for each Lanczos step. Auto takes the faster one that fits in memory."""
    tolerance: float | None = Field(default=None, gt=0, lt=1)
    """Resolve every direction to this relative residual. Without it, directions inside the noise
    bulk are not resolved from each other."""
    max_passes: Count = 200
    """The most Lanczos passes for a layer. One that reaches it is reported as not converged. With
    several labels or classes, a step is two passes."""
    block: Count | None = None
    """Vectors in each Lanczos step. By default, about half the rank."""


class ReadoutSettings(Settings):
    kind: Literal["ridge", "logistic", "polynomial", "none"] = "ridge"
    """`"logistic"` gives probabilities of any number of classes. `"polynomial"` is ridge on all
    monomials of the last layer's standardised features, up to 20,000 terms. `"none"` stops after
    the last layer."""
    degree: Annotated[Count, Field(le=10)] = 5
    """Of the polynomial."""
    penalty: Literal["gcv"] | float | list[float] = "gcv"
    """α in Σ (y − aᵀz − b)² + α‖a‖², as in scikit-learn's `Ridge`; for a logistic readout, 1/C of
    `LogisticRegression`. From a list, or from the default grid `"gcv"`, one is chosen: by
    generalised cross-validation for dense ridge, and otherwise on held-out training rows."""
    route: Literal["auto", "dense", "matrix-free"] = "auto"
    """`"dense"` sums the Gram matrix, and `"matrix-free"` does without it, in more passes. Auto is
    dense where that fits in memory."""
    tolerance: float = Field(default=1e-4, gt=0, lt=1)
    """For a logistic or matrix-free readout: the share of its objective that may be left to
    gain."""
    max_passes: Annotated[Count, Field(ge=6)] = 200
    """The most passes of such a readout. One that reaches it is reported as not converged."""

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
