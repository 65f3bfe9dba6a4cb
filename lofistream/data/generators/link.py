"""A link: how the label of a multi-index model follows from its hidden coordinates z."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, beside, to_host
from lofistream.data.generators.catalogue import ACTIVATIONS, CATALOGUE, link_name
from lofistream.errors import InputError
from lofistream.settings import choose
from lofistream.user_code import UserFunction

MOST_RANK = 1024
MOST_LEVELS = 64
_PROBE_VALUES = 2**16
_CODE = ("function", "sampler", "log_likelihood", "denoiser")


@dataclass(frozen=True)
class Link:
    """y = function(z) + noise·ε, for z [row, rank] and standard normal ε.

    `function` is a name in the catalogue, a vectorised function, or "module:function", which is
    looked for in `folder` first. Any other law of y is given instead by `sampler(z, u)`, which
    turns one uniform number a row into labels, and `log_likelihood(y, z)`. `denoiser(y, ω, V)`
    may give g and ∂g in closed form. The user's functions always get NumPy arrays.
    """

    function: Any = None
    rank: int = 0  # for a name, its usual rank
    noise: float = 0.0
    _: KW_ONLY
    coefficients: tuple[float, ...] = ()  # of a two-layer link; all 1 by default
    activation: str = ""  # of a two-layer link; tanh by default
    sampler: Any = None
    log_likelihood: Any = None
    denoiser: Any = None
    folder: str = "."

    def __post_init__(self) -> None:
        if (self.function is None) == (self.sampler is None):
            raise InputError("A link needs either a function or a sampler, but not both.")
        if not (isinstance(self.noise, Real) and 0 <= self.noise < math.inf):
            raise InputError(f"noise is a standard deviation: give 0 or more, not {self.noise!r}.")
        if self.sampler is not None and self.noise:
            raise InputError("A sampler draws its own noise. Remove noise, or give a function.")
        if self.sampler is None and self.log_likelihood is not None:
            raise InputError("log_likelihood goes with a sampler. Give one instead of a function.")
        settle = vars(self).update
        try:
            settle({key: self._code(key) for key in _CODE})
            settle(coefficients=tuple(map(float, self.coefficients)))
            settle(rank=self._checked_rank(), noise=float(self.noise))
            settle(folder=".")  # the code is loaded, and where it lay must not name checkpoints
            if self.function == "two-layer":
                settle(activation=choose(self.activation or "tanh", ACTIVATIONS))
                settle(coefficients=self.coefficients or (1.0,) * self.rank)
        except ValueError as error:
            raise InputError(str(error)) from error.__cause__
        if self.function != "two-layer" and (self.coefficients or self.activation):
            raise InputError("coefficients and activation belong to 'two-layer'. Remove them.")

    @property
    def catalogued(self) -> bool:
        return isinstance(self.function, str)

    @property
    def name(self) -> str:
        return self.function if self.catalogued else (self.function or self.sampler).reference

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """The values of the function, or of the sampler, if they are few. Else nothing."""
        rng = np.random.default_rng(0)
        z = 1.5 * rng.standard_normal((max(_PROBE_VALUES // self.rank, 1024), self.rank))
        values = np.unique(self.labels(z, rng.standard_normal(len(z))) if self.sampler else self(z))
        return tuple(values.tolist()) if len(values) <= MOST_LEVELS else ()

    def __call__(self, z: Array) -> Array:
        """The labels before noise, on the device of z."""
        if self.function is None:
            raise InputError(f"The link {self.name!r} has only a sampler. Use its `labels`.")
        if z.ndim != 2 or z.shape[1] != self.rank:
            raise InputError(f"This link takes z of shape (rows, {self.rank}), not {z.shape}.")
        if self.function == "two-layer":
            hidden = ACTIVATIONS[self.activation](z)
            return sum(a * hidden[:, k] for k, a in enumerate(self.coefficients))
        if self.catalogued:
            return CATALOGUE[self.function].function(z)
        return self._per_row(self.function, z)

    def labels(self, z: Array, normal: Array) -> Array:
        """y, from z and one more standard normal number for each row."""
        if self.sampler is None:
            return self(z) + self.noise * normal if self.noise else self(z)
        from scipy.special import ndtr

        return self._per_row(self.sampler, z, ndtr(to_host(normal).astype(np.float64)))

    def log_density(self, y: Array, z: Array) -> Array:
        """log P(y | z) from the user's `log_likelihood`, which may be −∞."""
        return self._per_row(self.log_likelihood, y, z, lowest=-math.inf)

    def _per_row(
        self, code: UserFunction, *arrays: Array, lowest: float = -np.finfo(float).max
    ) -> Array:
        rows = len(arrays[0])
        given = [array.view() for array in to_host(arrays)]
        for array in given:  # a function that writes to z would spoil the sums over it
            array.flags.writeable = False
        with np.errstate(all="ignore"):  # what matters of it is reported below
            result = np.asarray(code.unchecked(*given))
        if result.shape not in ((rows,), (rows, 1)) or result.dtype.kind not in "biuf":
            raise InputError(
                f"The link {code.reference!r} must return one real number for each row of z, as "
                f"shape ({rows},), but returned {result.dtype} of shape {result.shape}. "
                "Coordinate k is z[:, k]."
            )
        result = result.reshape(rows).astype(np.float64, copy=False)
        if rows and not lowest <= result.min() <= result.max() < math.inf:
            row = np.argmin((result >= lowest) & (result < math.inf))
            place = next(array for array in given if array.ndim == 2)[row].round(3).tolist()
            raise InputError(
                f"The link {code.reference!r} returned NaN or infinity, at z = {place}. "
                "Make it finite for every real z."
            )
        return beside(arrays[0], result)

    def _code(self, key: str) -> Any:
        value = getattr(self, key)
        if value is None or isinstance(value, UserFunction):
            return value
        if callable(value):
            return UserFunction.of(value)
        if key == "function" and ":" not in (value := link_name(value)):
            return value
        if ":" not in str(value):
            raise ValueError(f'{key} must be a function or "module:function", not {value!r}.')
        return UserFunction(value, self.folder)

    def _checked_rank(self) -> int:
        entry = CATALOGUE[self.function] if self.catalogued else None
        rank = self.rank or len(self.coefficients) or (entry.rank if entry else 0)
        if isinstance(rank, bool) or not isinstance(rank, Integral) or not 1 <= rank <= MOST_RANK:
            raise ValueError(
                f"The link {self.name!r} needs a rank from 1 to {MOST_RANK:,}: the number of "
                "hidden coordinates that it takes."
            )
        if entry and not entry.any_rank and rank != entry.rank:
            raise ValueError(f"The link {self.name!r} has rank {entry.rank}, not {rank}.")
        if self.coefficients and len(self.coefficients) != rank:
            raise ValueError(f"A rank of {rank} needs {rank} coefficients. Match them.")
        return int(rank)


def as_link(link: Link | str) -> Link:
    if isinstance(link, Link):
        return link
    if callable(link):
        raise InputError("A function needs its rank. Pass Link(function, rank=...) instead.")
    return Link(link)
