"""How much of a generator's truth each filter found. Nothing here reaches the learner."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.generators.gaussian import Level, Truth
from lofistream.data.source import Source
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.affine import Cast, Project
from lofistream.features.base import FeatureMap, apply_maps, trace_maps
from lofistream.features.hermite import HermiteLift
from lofistream.features.views import fuse
from lofistream.lofi.layers.filter import filter_basis
from lofistream.lofi.models.model import Model
from lofistream.multiindex.estimator import overlap
from lofistream.sums.spread import Covariance

Overlap = dict[str, float | None]


@dataclass(frozen=True)
class _Beside(FeatureMap):
    """Adds the array `name`: what `maps` make of x."""

    name: str
    maps: tuple[FeatureMap, ...]

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(**{self.name: apply_maps(self.maps, tile)["x"]})

    def fields(self, before: Fields) -> Fields:
        return {**before, self.name: trace_maps(self.maps, before)[0]["x"]}

    def cost(self, before: Fields) -> Cost:
        return trace_maps(self.maps, before)[1]


def overlaps(
    model: Model, truth: Truth, test: Source | None, runner: Runner
) -> dict[int, dict[str, Overlap]]:
    """By layer: the i-th filter against the i-th level, as it is used and before refinement."""
    filtering = [index for index, layer in enumerate(model.layers) if layer.filter]
    hidden: tuple[FeatureMap, ...] = (Cast("float32"),)
    found = {}
    for index, level in zip(filtering, truth.levels, strict=False):
        layer, before = model.layers[index], model.maps_before(index)
        assert layer.filter
        assert layer.basis is not None
        hidden += (*_lift_of(level), Project(level.directions))
        # Directions can be compared only where they lie among the same features.
        comparable = index == filtering[0] and _same_lift(before[1:], level)
        # Backward correction leaves a filter's columns neither unit nor orthogonal.
        bases = [np.linalg.qr(layer.basis)[0] if model.correction else layer.basis]
        if layer.refined:
            spectral = layer.filter
            bases.append(filter_basis(spectral.linear, spectral.pairs.vectors, bases[0].dtype))
        scores = [
            {
                "subspace": overlap(basis, level.directions) if comparable else None,
                **_on_rows((*before, Project(basis)), hidden, test, runner),
            }
            for basis in bases
        ]
        found[index] = {"overlap": scores[0], "spectral_overlap": scores[-1]}
    return found


def correlation_overlaps(scatter: np.ndarray, count: int) -> Overlap:
    """From the scatter matrix of (ĥ, h), where h has `count` columns: ‖Corr(ĥ, h)‖²/count, and the
    mean of the squared canonical correlations, of which any that ĥ lacks count as 0."""
    deviations = np.sqrt(scatter.diagonal().clip(0))
    gains = 1 / np.where(deviations > 0, deviations, np.inf)
    correlation = scatter * np.outer(gains, gains)
    cross = correlation[:-count, -count:]
    found, true = (
        np.linalg.pinv(block, rtol=1e-10, hermitian=True)
        for block in (correlation[:-count, :-count], correlation[-count:, -count:])
    )
    return {
        "pearson": float((cross**2).sum() / count),
        "canonical": float(((found @ cross @ true) * cross).sum() / count),
    }


def _lift_of(level: Level) -> tuple[FeatureMap, ...]:
    return (HermiteLift(level.inputs, level.degree),) if level.degree > 1 else ()


def _same_lift(maps: tuple[FeatureMap, ...], level: Level) -> bool:
    return all(isinstance(m, HermiteLift) for m in maps) and maps == _lift_of(level)


def _on_rows(
    found: tuple[FeatureMap, ...],
    hidden: tuple[FeatureMap, ...],
    test: Source | None,
    runner: Runner,
) -> Overlap:
    if test is None:
        return {"pearson": None, "canonical": None}
    maps = _Beside("found", fuse(found)), _Beside("hidden", fuse(hidden))
    features = Features(test.only("x"), maps)
    (scatter,) = run_once(features, Pass((Covariance(("found", "hidden"), "float64"),)), runner)
    return correlation_overlaps(scatter.matrix, features.fields["hidden"].width)
