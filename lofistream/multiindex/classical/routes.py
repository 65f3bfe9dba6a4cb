"""How SIR, SAVE and pHd are summed: planned from shapes, then solved from rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import eigvalsh

from lofistream.arrays.tile import placeholder
from lofistream.data.selection import Window
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.lofi.settings import SolverSettings
from lofistream.multiindex.classical.matrices import (
    Affine,
    Gram,
    HalfQuadratic,
    SliceQuadratics,
    StreamedVarianceSpread,
    about_the_mean,
    exact_pairs,
    leading_pairs,
    mean_spread,
    variance_spread,
)
from lofistream.multiindex.eigenvectors.search import SCALAR, Problem, Search
from lofistream.multiindex.estimator import Steps
from lofistream.multiindex.whitening import ROOT_WORK, Whitening, find_whitening, plan_whitening
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassMoments
from lofistream.sums.moments import Linear, Quadratic
from lofistream.sums.spread import Covariance, Spread

_PILOT_ROWS, _TYPICAL_STEPS = 4096, 12
_EIGENVALUE_WORK = 4  # operations, in units of the width cubed, at the rate of a product
_DIFFERENCE = np.array([1.0, -1.0])[:, None, None]  # the units of a null weight


@dataclass(frozen=True)
class Solved:
    whitening: Whitening
    pairs: Eigenpairs
    passes: int
    null: float = 0.0  # the largest |λ| under null labels


@dataclass(frozen=True)
class Route(ABC):
    kind: str
    rank: int
    whiten: bool
    slices: int
    labelling: FeatureMap  # which gives the labels' slices or weights
    null: FeatureMap | None  # and the null labels' slices, or halves of those weights
    solver: SolverSettings
    seed: int

    @abstractmethod
    def plan(self, features: Features, resources: Resources) -> Steps: ...

    @abstractmethod
    def solve(self, features: Features, runner: Runner) -> Solved: ...

    def _stream(self, features: Features, runner: Runner) -> Stream:
        return Stream(features, self.plan(features, runner.resources)["estimator"][1], runner)


class Means(Route):
    """SIR: one pass for the slices' means, with x's covariance only if it is whitened."""

    def plan(self, features: Features, resources: Resources) -> Steps:
        width = features.fields["x"].width
        seconds = rates.solver_seconds(ROOT_WORK * width**3 * self.whiten, 1, "cpu")
        client = Client(between=40 * width * (self.slices + width * self.whiten), seconds=seconds)
        plan = plan_passes(features, [(self._pass(features), 1)], resources, client)
        return {"estimator": ("dense", plan)}

    def solve(self, features: Features, runner: Runner) -> Solved:
        x = features.fields["x"]
        with self._stream(features, runner) as stream:
            sums = stream.run(self._pass(features))
        if self.whiten:
            mean, shares = np.split(sums[0].mean, [x.width])
            covariance, cross = np.hsplit(sums[0].matrix[: x.width] / features.rows, [x.width])
            whitening = Whitening.of(mean, covariance, x.dtype, self.rank)
        else:
            mean, shares = sums[0].sum(axis=0), sums[1].mean
            whitening, cross = Whitening(mean), sums[0].T - np.outer(mean, shares)
        factor = mean_spread(whitening.whitened(cross.T).T, shares)
        left, sizes, _ = np.linalg.svd(factor, full_matrices=False)
        return Solved(whitening, exact_pairs(sizes**2, left, self.rank), stream.passes)

    def _pass(self, features: Features) -> Pass:
        both = Covariance(("x", "w"), features.fields["x"].dtype.name)
        return Pass((both,) if self.whiten else (Linear(), Spread("w")), (self.labelling,))


class Formed(Route):
    """SAVE and pHd from d×d sums of (1, x − origin), which are centred and whitened afterwards."""

    @abstractmethod
    def passes(self, origin: np.ndarray) -> list[Pass]: ...

    @abstractmethod
    def from_sums(self, stream: Stream, origin: np.ndarray) -> Solved: ...

    def plan(self, features: Features, resources: Resources) -> Steps:
        x = features.fields["x"]
        origin = placeholder(x.width, dtype=x.dtype)
        seconds = rates.solver_seconds(self._work(origin), 1, "cpu")
        client = Client(between=64 * x.width**2, seconds=seconds)
        passes = [(each, 1) for each in self.passes(origin)]
        return {"estimator": ("dense", plan_passes(features, passes, resources, client))}

    def solve(self, features: Features, runner: Runner) -> Solved:
        first = Window(features.source.only("x"), 0, min(_PILOT_ROWS, features.rows))
        (pilot,) = run_once(Features(first, features.maps), Pass((Spread(),)), runner)
        with self._stream(features, runner) as stream:
            return self.from_sums(stream, pilot.mean.astype(features.fields["x"].dtype))

    def _whitening(self, pooled: np.ndarray, origin: np.ndarray) -> Whitening:
        """From the moment of all rows, or only its first row if x is taken to be white."""
        step = pooled[0, 1:]
        if not self.whiten:
            return Whitening(origin + step)
        return Whitening.of(origin + step, about_the_mean(pooled, step), origin.dtype, self.rank)

    def _work(self, origin: np.ndarray) -> float:
        own = 3 * self.slices if self.kind == "save" else _EIGENVALUE_WORK
        each = (own + 4 * self.whiten + _EIGENVALUE_WORK) * origin.itemsize / 4
        return ((1 + bool(self.null)) * each + ROOT_WORK * self.whiten) * len(origin) ** 3


@dataclass(frozen=True)
class FormedVariances(Formed):
    """SAVE, with a sum for each slice of the labels and of the null labels."""

    apart: bool = False  # whether those take a pass each, in half the memory

    def passes(self, origin: np.ndarray) -> list[Pass]:
        slicings = filter(None, (self.labelling, self.null))
        sums = tuple(SliceQuadratics(len(origin) + 1, self.slices, each) for each in slicings)
        groups = [(each,) for each in sums] if self.apart else [sums]
        return [Pass(group, (Affine(origin),)) for group in groups]

    def from_sums(self, stream: Stream, origin: np.ndarray) -> Solved:
        def spread(moments: ClassMoments, whitening: Whitening) -> np.ndarray:
            return _white(variance_spread(moments, whitening, dtype), whitening, dtype)

        def with_null(solved: Solved, moments: ClassMoments) -> Solved:
            with client_threads(self._work(origin)):
                null = _largest(spread(moments, solved.whitening))
            return replace(solved, passes=stream.passes, null=null)

        def first_pass() -> Solved:
            real, *null = stream.run(first)
            whitening = self._whitening(real.pooled(), origin)
            with client_threads(self._work(origin)):
                pairs = leading_pairs(spread(real, whitening), self.rank, signed=False)
            solved = Solved(whitening, pairs, 1)
            return with_null(solved, *null) if null else solved

        (first, *later), dtype = self.passes(origin), origin.dtype
        solved = stream.once("labels", first_pass)
        return with_null(solved, *stream.run(*later)) if later else solved


class FormedHessian(Formed):
    """pHd: one pass, since the sums of two random halves give the null labels' too."""

    def passes(self, origin: np.ndarray) -> list[Pass]:
        maps = (self.labelling, self.null) if self.null else (self.labelling,)
        weighted = (HalfQuadratic(0), HalfQuadratic(1)) if self.null else (Quadratic(),)
        sums = (Gram() if self.whiten else Spread(), *weighted)
        return [Pass(sums, (*maps, Affine(origin)))]

    def from_sums(self, stream: Stream, origin: np.ndarray) -> Solved:
        plain, *halves = stream.run(*self.passes(origin))
        whitening = self._whitening(plain if self.whiten else plain.mean[None], origin)
        step = whitening.mean - origin
        with client_threads(self._work(origin)):
            halves = [_white(about_the_mean(h, step), whitening, origin.dtype) for h in halves]
            null = _largest(halves[0] - halves[1]) if self.null else 0.0
            return Solved(
                whitening, leading_pairs(np.sum(halves, axis=0), self.rank, signed=True), 1, null
            )


class Streamed(Route):
    """SAVE and pHd by Lanczos on the rows."""

    def plan(self, features: Features, resources: Resources) -> Steps:
        steps, whitening = plan_whitening(features, resources, whiten=self.whiten)
        if not self.whiten:
            plan = plan_passes(features, [(Pass((Spread(),)), 1)], resources)
            steps = {"estimator mean": ("", plan)}
            whitening = Whitening(placeholder(features.fields["x"].width))
        search = self._search(features, whitening)
        return steps | {"estimator": ("matrix-free", self._plan(search, resources))}

    def solve(self, features: Features, runner: Runner) -> Solved:
        whitening = find_whitening(features, runner, self.rank, whiten=self.whiten)
        if not self.whiten:
            whitening = Whitening(run_once(features, Pass((Spread(),)), runner)[0].mean)
        search = self._search(features, whitening)

        def of_variances(stream: Stream, problem: Problem) -> Eigenpairs:
            operator = StreamedVarianceSpread(stream, problem.weighing[0], self.slices, whitening)
            return search.iterate(stream, operator, problem)

        with Stream(self._streamed(search), self._plan(search, runner.resources), runner) as stream:
            pairs, *nulls = (
                search.solve(stream, problem, name)
                if self.kind == "phd"
                else stream.once(name, partial(of_variances, stream, problem))
                for name, problem in zip(("labels", "null"), self._problems, strict=False)
            )
        null = max((abs(each.values[0]) for each in nulls), default=0.0)
        return Solved(whitening, pairs, stream.passes + 1, null)

    @property
    def _problems(self) -> list[Problem]:
        order = "magnitude" if self.kind == "phd" else "largest"
        real = Problem((self.labelling,), SCALAR, self.rank, order)
        if not self.null:
            return [real]
        if self.kind == "phd":
            return [real, Problem((self.labelling, self.null), _DIFFERENCE, 1, order)]
        return [real, Problem((self.null,), SCALAR, 1, order)]

    def _search(self, features: Features, whitening: Whitening) -> Search:
        centred = whitening.centred(features)
        return Search("matrix-free", centred, View(), self.solver, self.seed, whitening)

    def _streamed(self, search: Search) -> Features:
        x = search.features.fields["x"]
        return search.features.then(*[Affine(np.zeros(x.width, x.dtype))] * (self.kind == "save"))

    def _plan(self, search: Search, resources: Resources) -> Plan:
        problems = self._problems
        if self.kind == "phd":
            return search.plan(problems, [], resources)
        lanczos, x = search.lanczos(problems[0]), search.features.fields["x"]
        blocks = placeholder(self.slices, x.width + 1, lanczos.block, dtype=x.dtype)
        steps = len(problems) * min(_TYPICAL_STEPS, math.ceil(x.width / lanczos.block))
        both = (ClassFanOut(blocks[0], self.slices), ClassFanIn(blocks))
        passes = [(Pass((each,), problems[0].weighing), steps) for each in both]
        client = Client(held=lanczos.nbytes + 56 * blocks.size + search.whitening.nbytes)
        return plan_passes(self._streamed(search), passes, resources, client)


def _white(moment: np.ndarray, whitening: Whitening, dtype: np.dtype) -> np.ndarray:
    return whitening.whitened(whitening.whitened(moment.astype(dtype, copy=False)).T)


def _largest(matrix: np.ndarray) -> float:
    return float(abs(eigvalsh(matrix, driver="evd")).max())
