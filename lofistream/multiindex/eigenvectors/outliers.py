"""Eigenvectors under a known link's optimal weights, and which of them are beyond the bulk."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import namespace
from lofistream.arrays.tile import Field, Fields, Tile, placeholder
from lofistream.data.generators.link import Link
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap, apply_maps
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.multiindex.assumed_link import decoding
from lofistream.multiindex.eigenvectors.bulk import Bulk, Pulls, least_separation
from lofistream.multiindex.eigenvectors.search import (
    SCALAR,
    Problem,
    Search,
    choose_search,
    symmetric_units,
    weight_matrices,
)
from lofistream.multiindex.estimator import Setup
from lofistream.multiindex.slices import sorted_labels
from lofistream.multiindex.theory.preprocessing import CLIP, OptimalWeights, optimal_weights
from lofistream.multiindex.theory.recovery import threshold
from lofistream.multiindex.whitening import Whitening

_NODES = 1024  # quantiles of the label that stand for its law


@dataclass(frozen=True)
class OptimalWeigh(FeatureMap):
    """Adds w: T(y) as one number, along the axes that all T share, or as its upper triangle."""

    weights: OptimalWeights
    form: str  # "scalar", "axes" or "entries"
    width: int

    def __call__(self, tile: Tile) -> Tile:
        y = tile["y"]
        if self.form != "entries":
            w = self.weights(y)[:, None] if self.form == "scalar" else self.weights.along_axes(y)
            return tile.updated(w=w)
        matrices = self.weights.matrices(y)
        rows = [matrices[:, index, index:] for index in range(matrices.shape[1])]
        return tile.updated(w=namespace(y).concatenate(rows, axis=1))

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((self.width,), np.dtype(np.float64))}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=1000 * self.width, scratch=100 * self.width)


@dataclass(frozen=True)
class Outliers:
    """The leading eigenpairs, of which the first `count` are clearly beyond the bulk."""

    problem: Problem
    pairs: Eigenpairs
    separations: np.ndarray
    count: int
    overlaps: np.ndarray  # that each beyond it is estimated to have with U
    reaction: np.ndarray  # Q at the first
    rank: int
    route: str
    passes: int

    @property
    def directions(self) -> int:
        """How many directions of x those first eigenvectors span."""
        if not self.count:
            return 0
        width = len(self.pairs.vectors) // self.problem.units.shape[1]
        sizes = np.linalg.svd(self.pairs.vectors[:, : self.count].reshape(width, -1), False)[1]
        return min(int((sizes > 0.3 * sizes[0]).sum()), self.rank)

    def posterior_mean(self) -> np.ndarray:
        """Ŵ/√d: each eigenvector, at the size that its overlap warrants."""
        scaled = self.pairs.vectors[:, : len(self.overlaps)] * np.sqrt(self.overlaps)
        if self.problem.units.size == 1:
            return np.pad(scaled, ((0, 0), (0, self.rank - scaled.shape[1])))
        left, sizes, right = np.linalg.svd(scaled.sum(axis=1).reshape(-1, self.rank), False)
        return left * sizes.clip(0, np.sqrt(self.overlaps.max())) @ right


@dataclass(frozen=True)
class OptimalSearch:
    link: Link
    setup: Setup
    form: str = "matrix"
    clip: float = CLIP
    whitened: bool = False

    @cached_property
    def problem(self) -> Problem:
        if not threshold(self.link):
            raise InputError(
                f"The link {self.link.name!r} has a direction that E[z | y] shows at any n, which "
                'the optimal spectral weights are not made for. Use "sir", or AMP from a random '
                "start."
            )
        weights, rank = optimal_weights(self.link, self.clip), self.link.rank
        form, units, count = "entries", symmetric_units(rank), rank**2
        if weights.scalar or self.form == "scalar":
            form, units, count = "scalar", SCALAR, rank
        elif weights.axes is not None:
            form, units = "axes", weights.axes.T[:, :, None] * weights.axes.T[:, None]
        weighing = (*decoding(self.setup.labels), OptimalWeigh(weights, form, len(units)))
        return Problem(weighing, units, count)

    def choose(
        self, features: Features, whitening: Whitening, resources: Resources
    ) -> tuple[Search, Plan]:
        problem = self.problem

        def plan(search: Search) -> Plan:
            coordinates, count = problem.units.shape[1], problem.count
            vectors = placeholder(search.width * coordinates, count)
            checking = self._pulling(search, vectors, placeholder(count, coordinates, coordinates))
            return search.plan([problem], [(checking, 1)], resources)

        return choose_search(
            features, whitening, self.setup.solver, self.setup.seed("solver"), plan
        )

    def fit(self, features: Features, whitening: Whitening, runner: Runner) -> Outliers:
        search, plan = self.choose(features, whitening, runner.resources)
        with Stream(search.features, plan, runner) as stream:
            return stream.once("outliers", partial(self._find, stream, search, runner))

    def _find(self, stream: Stream, search: Search, runner: Runner) -> Outliers:
        problem, alpha = self.problem, stream.features.rows / search.width
        runner.progress.step(f"estimator: finding eigenvectors, {search.name} route")
        # First, so that its buffers do not come on top of the stream's caches.
        labels = sorted_labels(stream.features.source, self.setup.seed("rows", "labels"), runner)
        pairs = search.solve(stream, problem, "optimal")
        nodes = labels[((np.arange(_NODES) + 0.5) * len(labels) / _NODES).astype(int)]
        w = apply_maps(problem.weighing, Tile(0, {"y": nodes}))["w"]
        shares = np.full(_NODES, 1 / _NODES)
        bulk = Bulk(weight_matrices(w, problem.units), shares, alpha, self.whitened)
        cavities = bulk.cavities(pairs.values)
        separations = np.zeros(len(pairs.values))
        separations[: len(cavities)] = [each.separation for each in cavities]
        count = int((separations > least_separation(search.width)).sum())
        count *= alpha > threshold(self.link)
        reactions = np.array([each.reaction for each in cavities])
        overlaps = np.zeros(0)
        if count:
            (sizes,) = stream.run(
                self._pulling(search, pairs.vectors[:, : len(cavities)], reactions)
            )
            overlaps = (1 - alpha * sizes[0] / sizes[1].clip(np.finfo(float).tiny)).clip(0)
        facts = (overlaps, reactions[:1].sum(axis=0), self.link.rank, search.name)
        return Outliers(problem, pairs, separations, count, *facts, stream.passes)

    def _pulling(self, search: Search, vectors: np.ndarray, reactions: np.ndarray) -> Pass:
        scoring = search.scoring(vectors.reshape(search.width, -1))
        return Pass((Pulls(self.problem.units, reactions),), (*self.problem.weighing, scoring))
