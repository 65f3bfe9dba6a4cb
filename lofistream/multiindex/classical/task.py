"""SIR, SAVE and pHd: their settings, and the verdict on their eigenvalues."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field as Setting

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.choosing import first_fitting
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.features.weights import Weigh
from lofistream.lofi.labelling import constant_label, label_spread
from lofistream.lofi.layers.routes import route_names
from lofistream.multiindex.classical.matrices import RandomHalves
from lofistream.multiindex.classical.routes import (
    FormedHessian,
    FormedVariances,
    Means,
    Route,
    Streamed,
)
from lofistream.multiindex.eigenvectors.search import unconverged
from lofistream.multiindex.estimator import (
    EstimatorSettings,
    EstimatorTask,
    Recovery,
    Setup,
    Steps,
    check_sizes,
)
from lofistream.multiindex.slices import (
    MOST_SLICES,
    SliceNumbers,
    SliceWeights,
    slice_count,
    slice_edges,
    sorted_labels,
)
from lofistream.multiindex.whitening import planned_output
from lofistream.settings import Count

_NAMES = {"sir": "SIR", "save": "SAVE", "phd": "pHd"}
_POOL = 4096
_SLACK = 3.0  # standard deviations, by which noise's top singular value may be above its mean


class ClassicalSettings(EstimatorSettings):
    kind: Literal["sir", "save", "phd"]
    rank: Count = 1
    """Directions to find. For SIR, fewer than the slices."""
    slices: Annotated[Count, Setting(ge=2, le=MOST_SLICES)] = 10
    """Ranges of the label, by quantile of at most a million sampled labels. Classes, or so few
    values, have one each."""
    whiten: bool = True
    """Whiten x, and drop constant and dependent columns. With false, x is taken to be white."""
    null_labels: bool = True
    """SAVE and pHd solve again with null labels, to measure their noise edge. False saves up to
    half the work, but heavy tails can then pass for directions."""

    def task(self, setup: Setup) -> "ClassicalTask":
        return ClassicalTask(self, setup)


@dataclass(frozen=True)
class ClassicalTask(EstimatorTask):
    settings: ClassicalSettings
    setup: Setup

    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        return planned_output(x, self.settings.rank, centred=True)

    def plan(self, features: Features, resources: Resources) -> Steps:
        settings, labels = self.settings, self.setup.labels
        check_sizes(features, self.setup, settings.rank, whiten=settings.whiten)
        if settings.kind == "phd" and labels.classes and not labels.binary:
            raise InputError(
                f"pHd multiplies by y, but y has {len(labels.classes)} classes. "
                'Use "save", list some in data.positive, or set the task to "regression".'
            )
        edges = placeholder(slice_count(labels, settings.slices) - 1)
        self._check_slices(len(edges) + 1)
        return self._route(features, resources, edges, placeholder(_POOL), 0.0)[1]

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        settings, setup, kind = self.settings, self.setup, self.settings.kind
        edges, pool, mean, scale = np.zeros(1), np.zeros(1), 0.0, 1.0
        if kind == "phd":
            spread = label_spread(features.source, runner)
            mean, scale = float(spread.mean[0]), math.sqrt(spread.variance[0])
            if not scale:
                raise constant_label(mean)
        else:
            ordered = sorted_labels(features.source, setup.seed("rows", "labels"), runner)
            edges = slice_edges(ordered, setup.labels, settings.slices)
            pool = ordered[(2 * np.arange(_POOL) + 1) * len(ordered) // (2 * _POOL)]
            self._check_slices(len(edges) + 1)
        route, steps = self._route(features, runner.resources, edges, pool, mean)
        runner.progress.step(f"estimator: {_NAMES[kind]}, {steps['estimator'][0]} route")
        solved = route.solve(features, runner)
        pairs, width = solved.pairs, len(solved.pairs.vectors)
        edge = scale * _gaussian_edge(kind, width, features.rows, len(edges) + 1)
        # Two draws of a largest eigenvalue differ by about d^(−2/3).
        margin = math.exp((3 if kind == "phd" else 5) * max(width, 8) ** (-2 / 3))
        edge = max(edge, margin * solved.null)
        found = int((abs(pairs.values) > edge).sum())
        facts: dict[str, Any] = {
            "route": steps["estimator"][0],
            "passes": solved.passes,
            "converged": pairs.converged,
            "recovered": found > 0,
            "recovered_rank": found,
            "eigenvalues": pairs.values,
            "noise_edge": edge,
        } | ({} if kind == "phd" else {"slices": len(edges) + 1})
        doubts = unconverged(pairs)
        if not found:
            doubts += (
                f"Not recovered: {_NAMES[kind]}'s leading eigenvalue, {pairs.values[0]:.3g}, is "
                f"inside the noise edge, {edge:.3g}. Its directions may be noise; more rows, or "
                "another estimator, may reveal some.",
            )
        maps = solved.whitening.maps(features.fields["x"].dtype, pairs.vectors)
        return Recovery(kind, maps, solved.whitening.basis(pairs.vectors), facts, doubts=doubts)

    def _check_slices(self, slices: int) -> None:
        if self.settings.kind == "sir" and self.settings.rank >= slices:
            raise InputError(
                f"SIR finds at most {slices - 1} direction(s) from {slices} slices of the label, "
                f'but the rank is {self.settings.rank}. Lower it, or use "save".'
            )

    def _route(
        self,
        features: Features,
        resources: Resources,
        edges: np.ndarray,
        pool: np.ndarray,
        mean: float,
    ) -> tuple[Route, Steps]:
        """Dense, where that fits."""
        settings, solver, seed = self.settings, self.setup.solver, self.setup.seed("solver")
        slices, random = len(edges) + 1, (self.setup.seed("rows", "null"), self.setup.copies)
        kinds: dict[str, tuple[Any, ...]] = {
            "sir": (Means, Means, SliceWeights(edges, np.eye(slices)), None),
            "save": (
                FormedVariances,
                Streamed,
                SliceNumbers(edges),
                SliceNumbers(edges, pool, *random),
            ),
            "phd": (FormedHessian, Streamed, Weigh(offset=mean), RandomHalves(*random)),
        }
        dense, matrix_free, labelling, null = kinds[settings.kind]
        null = null if settings.null_labels else None
        how = (settings.kind, settings.rank, settings.whiten, slices, labelling, null, solver, seed)
        routes = {"dense": [dense(*how)], "matrix-free": [matrix_free(*how)]}
        if dense is FormedVariances:
            routes["dense"].append(dense(*how, apart=True))
        ways = [route for name in route_names(solver.route) for route in routes[name]]
        return first_fitting(ways, lambda route: (route, route.plan(features, resources)))


def _gaussian_edge(kind: str, width: int, rows: int, slices: int) -> float:
    """What the leading eigenvalue stays under if x is Gaussian, and y, of variance 1, is apart."""
    root, groups = math.sqrt(width), slices - 1
    if kind == "phd":
        return (2 * root + math.sqrt(2) * _SLACK) / math.sqrt(rows)
    if kind == "sir":
        return (root + math.sqrt(groups) + _SLACK) ** 2 / rows
    return (root + math.sqrt(groups * (width + 1)) + math.sqrt(2) * _SLACK) ** 2 / rows
