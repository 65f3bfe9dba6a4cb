"""Pairs of features of the same rows, and how alike they are, from one pass of moments."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.source import Source
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.features.branch import Branch
from lofistream.features.positions import Pool
from lofistream.linalg.roots import any_inverse_root
from lofistream.sums.correlations import CrossCovariance, Paired
from lofistream.sums.positions import OverSlabs

_LEAST_SHARE = 1e-10  # of the largest eigenvalue of a correlation matrix; less is rounding


@dataclass(frozen=True)
class Agreement:
    frobenius: float = math.nan  # the norm of the matrix of Pearson correlations
    canonical: float = math.nan  # the mean squared canonical correlation
    chance: float = math.nan  # what that would be for independent features


class Pairing:
    """The pairs are named arrays, which `maps` add to the tiles of `source`."""

    def __init__(self, source: Source, maps: list[FeatureMap]) -> None:
        self._source, self._maps = source, maps
        self._sums: list[list[CrossCovariance]] = []

    def field(self, name: str) -> Field:
        return trace_maps(self._maps, self._source.fields)[0][name]

    def branch(self, start: str, step: FeatureMap) -> str:
        """The name of a new array."""
        self._maps.append(Branch(start, (step,), name := f"{start} {len(self._maps)}"))
        return name

    def add(self, pearson: tuple[str, str], canonical: tuple[str, str] | None) -> None:
        sums = [CrossCovariance(*self._matched(*pearson), self.field(pearson[0]).dtype.name)]
        if canonical:
            a, b = self._matched(*canonical)
            sums += [CrossCovariance(*pair, "float64") for pair in ((a, b), (a, a), (b, b))]
        self._sums.append(sums)

    def measure(self, runner: Runner) -> list[Agreement]:
        distinct = tuple(dict.fromkeys(each for sums in self._sums for each in sums))
        work = Pass((OverSlabs(distinct, tuple(self._maps)),))
        (totals,) = run_once(Features(self._source), work, runner)
        found = dict(zip(distinct, totals, strict=True))
        return [_agreement(*(found[each] for each in sums)) for sums in self._sums]

    def _matched(self, left: str, right: str) -> tuple[str, str]:
        """Maps with different positions are compared by their means."""
        sides = [self.field(name).shape[:-1] for name in (left, right)]
        if sides[0] == sides[1]:
            return left, right
        return self.branch(left, Pool(sides[0], "mean")), self.branch(right, Pool(sides[1], "mean"))


def _agreement(pearson: Paired, *canonical: Paired) -> Agreement:
    norm = float(np.linalg.norm(pearson.correlations))
    if not canonical:
        return Agreement(norm)
    cross, *own = canonical
    left, right = (any_inverse_root(each.correlations, _LEAST_SHARE) for each in own)
    # The squared canonical correlations add up to this.
    total = float(((left.T @ cross.correlations @ right) ** 2).sum())
    count = max(min(left.shape[1], len(right)), 1)
    chance = left.shape[1] * right.shape[1] / max(cross.left.rows - 1, 1)
    return Agreement(norm, total / count, chance / count)
