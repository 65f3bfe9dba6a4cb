"""The planted hierarchy: h¹ = A₁ H_q(x), h² = A₂ H₂(h¹), ..., down to one score."""

import math
import threading
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.device import Array, beside, device_of, namespace
from lofistream.arrays.hermite import Hermite, monomial_count
from lofistream.arrays.tile import aligned_ranges
from lofistream.data.generators.base import Draw
from lofistream.data.generators.gaussian import (
    SLAB_ROWS,
    Level,
    ScoreRecipe,
    ScoreRows,
    Truth,
    slab_rows,
)
from lofistream.data.source import ReadCost
from lofistream.errors import InputError
from lofistream.naming import split_seed
from lofistream.settings import Count

MOST_TEACHER_VALUES = 2**30
_ROW_FLOPS = 100e9


class HierarchyRecipe(ScoreRecipe):
    generator: Literal["hierarchy"]
    degree: Annotated[Count, Setting(ge=2, le=3)] = 2
    """q, the degree of the first level's Hermite features."""
    epsilon: float = Setting(0.5, ge=0, le=3)
    """The first level has d₁ = round(d^ε) entries. It becomes recoverable near n = d^(q + ε)."""
    levels: Annotated[Count, Setting(ge=2, le=8)] = 2
    """Each further level is narrower by the same power ε, and the last is one number."""
    widths: list[Count] | None = Setting(None, min_length=1, max_length=7)
    """The width of every level but the last, in place of `epsilon`."""
    spectrum: Literal["gaussian", "flat"] = "gaussian"
    """The last matrix is a symmetrised Gaussian one, or `"flat"`: diagonal, with alternating
    signs."""
    scale: Literal["unit", "small"] = "unit"
    """Its Frobenius norm is 1, or `"small"`: √(2/d₁), as in the authors' code."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.widths and self.levels not in (2, len(self.widths) + 1):
            raise ValueError("widths lists every level but the last. Remove levels, or match it.")
        for hermite, width in self.shapes():
            if width > hermite.width:
                raise ValueError(
                    f"a level cannot have {width:,} directions among {hermite.width:,} features. "
                    "Lower epsilon or widths."
                )
            if width * hermite.width > MOST_TEACHER_VALUES:
                raise ValueError(
                    f"{width:,} directions among {hermite.width:,} features are more than the "
                    f"limit of {MOST_TEACHER_VALUES:,} values. Lower dimension or epsilon."
                )
        return self

    def shapes(self) -> list[tuple[Hermite, int]]:
        """Each level's features, and how many directions it has among them."""
        widths = [self.dimension, *(self.widths or ())]
        while not self.widths and len(widths) < self.levels:
            widths.append(max(1, round(min(widths[-1], 2**31) ** self.epsilon)))
        features = [Hermite(width, 2 if i else self.degree) for i, width in enumerate(widths)]
        return list(zip(features, [*widths[1:], 1], strict=True))

    def source(self, draw: Draw) -> "Hierarchy":
        return Hierarchy(self, draw)


class Hierarchy(ScoreRows):
    """The teacher is drawn where it is first needed, so planning and pickling cost nothing."""

    recipe: HierarchyRecipe
    costly_labels = True
    _lock = threading.Lock()

    def __init__(self, recipe: HierarchyRecipe, draw: Draw) -> None:
        super().__init__(recipe, draw)
        self._drawn: dict[str, Any] = {}  # shared with this source's copies

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_drawn": {}}

    def __copy__(self) -> "Hierarchy":
        other = object.__new__(Hierarchy)
        vars(other).update(vars(self))
        return other

    def truth(self) -> Truth:
        with self._lock:
            if "truth" not in self._drawn:
                self._drawn["truth"] = self._draw_truth()
            return self._drawn["truth"]

    def signal(self, x: Array) -> Array:
        truth = self.truth()
        with self._lock:
            if device_of(x) not in self._drawn:
                truth = beside(x, truth)
                self._drawn[device_of(x)] = truth, *self._calibrate(truth)
        truth, mean, deviation = self._drawn[device_of(x)]
        return (self._linked(truth, x) - mean) / deviation

    def signal_cost(self, rows: int) -> ReadCost:
        gpu = self.device == "cuda"
        sizes = [
            (
                h.packed_size(k),
                h.scratch_size(k) * min(slab_rows(h, k, gpu), max(rows, SLAB_ROWS)),
                k,
            )
            for h, k in self.recipe.shapes()
        ]
        packed, scratch, hidden = map(sum, zip(*sizes, strict=True))
        memory = 4 * (4 * packed + scratch + 3 * rows * hidden)
        return ReadCost(2 * packed / _ROW_FLOPS, memory)

    def _draw_truth(self) -> Truth:
        levels = []
        for index, (hermite, width) in enumerate(shapes := self.recipe.shapes()):
            rng = np.random.default_rng([self.draw.teacher_seed, index])
            directions = rng.standard_normal((hermite.width, width), np.float32)
            if self.recipe.spectrum == "flat" and index == len(shapes) - 1:
                squares = [monomial_count(j + 1, 2) - 1 for j in range(hermite.inputs)]
                directions[:] = 0
                directions[squares, 0] = (-1) ** np.arange(hermite.inputs)
            levels.append(Level(hermite.inputs, hermite.degree, _orthonormal(directions)))
        return Truth(tuple(levels))

    def _linked(self, truth: Truth, x: Array) -> Array:
        gain = math.sqrt(2 / truth.levels[-1].inputs) if self.recipe.scale == "small" else 1
        return self.link(gain * truth.hidden(x)[-1][:, 0].astype(np.float64))

    def _calibrate(self, truth: Truth) -> tuple[float, float]:
        """The signal's mean and deviation, from rows of the teacher's own. Signs stay ±1."""
        if self.recipe.link == "sign":
            return 0.0, 1.0
        slabs = min(max(round(0.5 / self.signal_cost(1).seconds / SLAB_ROWS), 8), 64)
        seed = split_seed(self.draw.teacher_seed, "calibration")
        xp, width = namespace(truth.levels[0].directions), self.recipe.dimension
        numbers = xp.arange(slabs * SLAB_ROWS).reshape(slabs, -1)
        signal = xp.concatenate([self._linked(truth, normal_rows(seed, n, width)) for n in numbers])
        if not signal.std():
            raise InputError(f"The link {self.recipe.link!r} gives a constant label. Change it.")
        return float(signal.mean()), float(signal.std())


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """Gram–Schmidt through a Cholesky factor: unlike QR's, its signs are the same everywhere."""
    slabs = aligned_ranges(0, len(columns), 8192)
    gram = sum((part := columns[low:high].astype(np.float64)).T @ part for low, high in slabs)
    inverse = np.linalg.inv(np.linalg.cholesky(gram)).T
    for low, high in slabs:
        columns[low:high] = columns[low:high] @ inverse
    return columns
