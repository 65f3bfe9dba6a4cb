"""Gaussian multi-index rows: x ~ N(0, I), and a label that is a link of z = Uᵀx."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_validator
from pydantic import Field as Setting

from lofistream.arrays.device import Array, beside
from lofistream.data.generators.base import Draw
from lofistream.data.generators.catalogue import link_name
from lofistream.data.generators.gaussian import GaussianRecipe, GaussianRows, Truth, random_level
from lofistream.data.generators.link import Link, as_link
from lofistream.data.source import ReadCost
from lofistream.errors import InputError
from lofistream.naming import split_seed
from lofistream.settings import Count, Settings

_Code = Annotated[str, Setting(pattern=r"^[\w.]+:\w+$")]


class LinkSettings(Settings):
    """A link, as a file gives it."""

    link: Annotated[str, BeforeValidator(link_name)] | None = None
    """A name in the catalogue of links, or `"module:function"` from z `[row, rank]` to y
    `[row]`."""
    rank: Count | None = None
    """How many hidden directions there are, up to 1,024. A named link has its own default."""
    noise: float = Setting(0.0, ge=0)
    """The standard deviation of Gaussian noise on the label."""
    coefficients: list[float] | None = None
    """Of the `two-layer` link: one for each direction. By default, ones."""
    activation: str | None = None
    """Of the `two-layer` link. By default, `"tanh"`."""
    sampler: _Code | None = None
    """`"module:function"` that draws y given z, for other kinds of noise. It replaces `link`."""
    log_likelihood: _Code | None = None
    """`"module:function"` that gives log p(y | z) for such noise."""
    denoiser: _Code | None = None
    """`"module:function"` that gives the denoiser (g, ∂g) of (y, ω, V) in closed form."""
    link_folder: str | None = None
    """Where your own code is looked for first. By default, the recipe file's folder."""

    @model_validator(mode="after")
    def _check_link(self) -> Self:
        """The user's code is not imported until the link is built."""
        if self.sampler or ":" in (self.link or ""):
            if self.rank is None:
                raise ValueError("your own link needs its rank: how many coordinates it takes.")
        elif self.link is None:
            raise ValueError('needs a link, such as "phase-retrieval" or "module:function".')
        else:
            self._catalogued()
        return self

    @property
    def link_rank(self) -> int:
        return self.rank or self._catalogued().rank

    def build(self, folder: str | Path = ".") -> Link:
        code = {key: getattr(self, key) for key in ("sampler", "log_likelihood", "denoiser")}
        return self._catalogued(folder=self.link_folder or str(folder), **code)

    def _catalogued(self, **own: Any) -> Link:
        two_layer: dict[str, Any] = {
            "coefficients": self.coefficients or (),
            "activation": self.activation or "",
        }
        return Link(self.link, self.rank or 0, self.noise, **two_layer, **own)


class MultiIndexRecipe(GaussianRecipe, LinkSettings):
    generator: Literal["multi-index"]

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.link_rank > self.dimension:
            raise ValueError(f"a rank of {self.link_rank} needs a dimension at least as large.")
        return self

    @property
    def classes(self) -> tuple[Any, ...]:
        return (-1.0, 1.0) if self.link in ("perceptron", "parity") and not self.noise else ()

    def source(self, draw: Draw) -> "MultiIndexRows":
        return MultiIndexRows(self, draw, self.build(draw.folder))


class MultiIndexRows(GaussianRows):
    def __init__(self, recipe: MultiIndexRecipe, draw: Draw, link: Link) -> None:
        super().__init__(recipe, draw)
        self.link = link
        if not link.catalogued:
            _check_repeatable(link)
        self._level = random_level(draw.teacher_seed, recipe.dimension, link.rank)

    @property
    def basis(self) -> np.ndarray:
        """U [feature, direction], with orthonormal columns. W = √d·U."""
        return self._level.directions

    def truth(self) -> Truth:
        return Truth((self._level,))

    def arrays(self) -> tuple[Array, Array]:
        """x and y, whole and in memory."""
        rows = self.reader()(0, self.rows)
        return rows["x"], rows["y"]

    def labels(self, x: Array, numbers: Array) -> Array:
        z = beside(x, self._level)(x).astype(np.float64)
        return self.link.labels(z, self.unit_noise(numbers))

    def signal_cost(self, rows: int) -> ReadCost:
        return ReadCost(5e-11 * self.basis.size + 5e-8, 48 * rows * self.link.rank)

    def origin(self) -> dict[str, Any]:
        code = self.link.function or self.link.sampler
        return super().origin() | ({} if self.link.catalogued else {"link_source": code.source})


def _check_repeatable(link: Link) -> None:
    """Rows are computed again in every pass, and must come out the same."""
    normal = np.random.default_rng(0).standard_normal((64, link.rank + 1))
    first, second = (link.labels(normal[:, 1:], normal[:, 0]) for _ in range(2))
    if not np.allclose(first, second, rtol=1e-6, atol=0):
        raise InputError(
            f"The link {link.name!r} gives different labels for the same z. Instead of drawing "
            "random numbers in it, set its noise or give a sampler."
        )


def synthetic(
    link: Link | str, dimension: int, rows: int, *, seed: int = 0, test: bool = False
) -> MultiIndexRows:
    """Rows of `link` that are computed as they are read, to pass wherever data is taken.

    They are those of a pipeline with this `seed`. With `test`, they are fresh rows of the same U.
    """
    link = as_link(link)
    values = {
        "generator": "multi-index",
        "dimension": dimension,
        "rows": rows,
        "link": link.name if link.catalogued or ":" in link.name else "python:function",
        "rank": link.rank,
        "noise": link.noise,
        "coefficients": list(link.coefficients) or None,
        "activation": link.activation or None,
    }
    seeds = split_seed(seed, "teacher"), split_seed(seed, "rows")
    recipe = MultiIndexRecipe.parse(values, "")
    return MultiIndexRows(recipe, Draw(*seeds, recipe.count, "test" if test else "train"), link)
