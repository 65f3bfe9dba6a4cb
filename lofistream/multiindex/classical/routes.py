"""How SIR, SAVE and pHd are summed: planned from shapes, then solved from rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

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
    StreamedVarianceSpread,
    about_the_mean,
    exact_pairs,
    frame_of,
    in_frame,
    mean_spread,
    variance_spread,
)
from lofistream.multiindex.eigenvectors.search import SCALAR, Applied, Problem, Search
from lofistream.multiindex.estimator import Steps
from lofistream.multiindex.whitening import Frame, fit_frame, plan_frame, spanning
from lofistream.sums.classes import ClassFanIn, ClassFanOut, ClassQuadratics
from lofistream.sums.moments import Linear, Quadratic
from lofistream.sums.spread import Covariance, Spread

_PILOT_ROWS, _TYPICAL_STEPS = 4096, 12
# The maps that give the real labels' slices or weights, and then any null labels'.
Labellings = list[tuple[FeatureMap, ...]]


@dataclass(frozen=True)
class Solved:
    frame: Frame
    pairs: tuple[Eigenpairs, ...]  # for each labelling
    passes: int


@dataclass(frozen=True)
class Route(ABC):
    kind: str
    rank: int
    whiten: bool
    slices: int
    labellings: Labellings
    solver: SolverSettings
    seed: int

    @abstractmethod
    def plan(self, features: Features, resources: Resources) -> Steps: ...

    @abstractmethod
    def solve(self, features: Features, runner: Runner) -> Solved: ...

    def _problem(self, index: int) -> Problem:
        order = "magnitude" if self.kind == "phd" else "largest"
        return Problem(self.labellings[index], SCALAR, 1 if index else self.rank, order)


class Means(Route):
    """SIR: one pass for the slices' means, with x's covariance only if it is whitened."""

    def plan(self, features: Features, resources: Resources) -> Steps:
        width = features.fields["x"].width
        client = Client(between=40 * width * (self.slices + width * self.whiten))
        return {
            "estimator": (
                "dense",
                plan_passes(features, [(self._pass(features), 1)], resources, client),
            )
        }

    def solve(self, features: Features, runner: Runner) -> Solved:
        x, (_, plan) = features.fields["x"], self.plan(features, runner.resources)["estimator"]
        with Stream(features, plan, runner) as stream:
            sums = stream.run(self._pass(features))
        if self.whiten:
            frame = spanning(frame_of(sums[0], x.width, x.dtype), self.rank)
            cross = frame.root.T @ sums[0].matrix[: x.width, x.width :] / features.rows  # type: ignore[union-attr]
            shares = sums[0].mean[x.width :]
        else:
            frame, shares = Frame(sums[0].sum(axis=0)), sums[1].mean
            cross = sums[0].T - np.outer(frame.mean, shares)  # type: ignore[arg-type]
        left, sizes, _ = np.linalg.svd(mean_spread(cross, shares), full_matrices=False)
        return Solved(frame, (exact_pairs(sizes**2, left, self.rank),), stream.passes)

    def _pass(self, features: Features) -> Pass:
        both = Covariance(("x", "w"), features.fields["x"].dtype.name)
        return Pass((both,) if self.whiten else (Linear(), Spread("w")), self.labellings[0])


class Formed(Route):
    """SAVE and pHd, with one pass for each labelling. Whitening is done on the sums."""

    def plan(self, features: Features, resources: Resources) -> Steps:
        x = features.fields["x"]
        work = self._work(x.width)
        client = Client(between=64 * x.width**2, seconds=rates.solver_seconds(work, 0, "cpu"))
        passes = [(each, 1) for each in self._passes(placeholder(x.width, dtype=x.dtype))]
        return {"estimator": ("dense", plan_passes(features, passes, resources, client))}

    def solve(self, features: Features, runner: Runner) -> Solved:
        x, (_, plan) = features.fields["x"], self.plan(features, runner.resources)["estimator"]
        pilot = Features(
            Window(features.source.only("x"), 0, min(_PILOT_ROWS, features.rows)), features.maps
        )
        origin = run_once(pilot, Pass((Spread(),)), runner)[0].mean.astype(x.dtype)
        solved = Solved(Frame(), (), 0)
        with Stream(features, plan, runner) as stream:
            for index, work in enumerate(self._passes(origin)):
                solve = partial(self._add, solved, stream, work, origin)
                solved = stream.once(f"labelling-{index}", solve)
        return solved

    def _passes(self, origin: np.ndarray) -> list[Pass]:
        slices = ClassQuadratics(len(origin) + 1, self.slices)
        sums: list[Any] = [(slices if self.kind == "save" else Quadratic(),)] * len(self.labellings)
        if self.kind == "phd":
            sums[0] += (Gram(),)
        return [
            Pass(each, (*labelling, Affine(origin)))
            for each, labelling in zip(sums, self.labellings, strict=True)
        ]

    def _add(self, earlier: Solved, stream: Stream, work: Pass, origin: np.ndarray) -> Solved:
        moments, *plain = stream.run(work)
        frame = earlier.frame
        with client_threads(self._work(len(origin))):
            if frame.mean is None:
                pooled = plain[0] if plain else moments.pooled()
                frame = Frame(origin + pooled[0, 1:])
                if self.whiten:
                    covariance = about_the_mean(pooled, pooled[0, 1:])
                    frame = Frame.whitening(origin + pooled[0, 1:], covariance, origin.dtype)
            if self.kind == "save":
                matrix = variance_spread(moments, spanning(frame, self.rank))
            else:
                matrix = in_frame(about_the_mean(moments, frame.mean - origin), frame)
            pairs = exact_pairs(*np.linalg.eigh(matrix), self.rank)
        return Solved(spanning(frame, self.rank), (*earlier.pairs, pairs), stream.passes)

    def _work(self, width: int) -> float:
        return len(self.labellings) * (30 + 10 * self.slices * (self.kind == "save")) * width**3


class Streamed(Route):
    """SAVE and pHd by Lanczos, on features that have been centred and perhaps whitened."""

    def plan(self, features: Features, resources: Resources) -> Steps:
        x = features.fields["x"]
        steps, white = plan_frame(features, resources, whiten=self.whiten)
        if not self.whiten:
            steps = {
                "estimator mean": ("", plan_passes(features, [(Pass((Spread(),)), 1)], resources))
            }
            white = features.then(*Frame(placeholder(x.width)).maps(x.dtype))
        return steps | {"estimator": ("matrix-free", self._plan(white, resources))}

    def solve(self, features: Features, runner: Runner) -> Solved:
        frame = fit_frame(features, runner, self.rank, whiten=self.whiten)
        if not self.whiten:
            frame = Frame(run_once(features, Pass((Spread(),)), runner)[0].mean)
        white = features.then(*frame.maps(features.fields["x"].dtype))
        search, plan = self._search(white), self._plan(white, runner.resources)

        def solve(stream: Stream, problem: Problem) -> Eigenpairs:
            operator = StreamedVarianceSpread(stream, problem.weighing[0], self.slices)
            return search.iterate(stream, Applied(operator.__matmul__), problem)

        with Stream(self._streamed(white), plan, runner) as stream:
            pairs = tuple(
                search.solve(stream, problem, f"labelling-{index}")
                if self.kind == "phd"
                else stream.once(f"labelling-{index}", partial(solve, stream, problem))
                for index, problem in enumerate(map(self._problem, range(len(self.labellings))))
            )
        return Solved(frame, pairs, stream.passes + 1)

    def _search(self, white: Features) -> Search:
        return Search("matrix-free", white, View(), self.solver, self.seed)

    def _streamed(self, white: Features) -> Features:
        x = white.fields["x"]
        return white.then(Affine(np.zeros(x.width, x.dtype))) if self.kind == "save" else white

    def _plan(self, white: Features, resources: Resources) -> Plan:
        search, problems = (
            self._search(white),
            list(map(self._problem, range(len(self.labellings)))),
        )
        if self.kind == "phd":
            return search.plan(problems, [], resources)
        lanczos, x = search.lanczos(problems[0]), white.fields["x"]
        blocks = placeholder(self.slices, x.width + 1, lanczos.block, dtype=x.dtype)
        steps = len(problems) * min(_TYPICAL_STEPS, math.ceil(x.width / lanczos.block))
        both = (ClassFanOut(blocks[0], self.slices), ClassFanIn(blocks))
        passes = [(Pass((each,), problems[0].weighing), steps) for each in both]
        client = Client(held=lanczos.nbytes + 40 * blocks.size)
        return plan_passes(self._streamed(white), passes, resources, client)
