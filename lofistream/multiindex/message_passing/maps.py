"""The maps of one AMP iteration. `estimate` is Ŵ/√d, so that its scores are those of z."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, sum_cost
from lofistream.arrays.device import Array, Device, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile
from lofistream.data.generators.link import Link
from lofistream.engine.planner import CHUNK_BYTES, CHUNK_ROWS
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.multiindex.denoisers import denoise, denoiser_cost
from lofistream.multiindex.eigenvectors.search import weight_matrices
from lofistream.multiindex.message_passing.row_state import STATE, RowState
from lofistream.sums.moments import ArraySum

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class CavityScores(FeatureMap):
    """Adds "cavity", ω = xᵀ estimate − c: the scores that a row would have, had it not been seen.

    The "correction" c is the `earlier` state (c, g) times `mixing` [2r, r]. At a spectral start
    it is T(y) times the scores, for T = Σ w_a units_a. With `alone`, ω takes the place of x.
    """

    estimate: Array
    earlier: RowState | None = None
    mixing: Array | None = None
    units: Array | None = None
    alone: bool = False

    def __call__(self, tile: Tile) -> Tile:
        x = tile.flat()
        scores = matmul(x, self.estimate).astype(_DOUBLE)
        if self.earlier:
            correction = self.earlier.of(tile) @ self.mixing
        elif self.units is not None:
            correction = (weight_matrices(tile["w"], self.units) * scores[:, None]).sum(axis=2)
        else:
            correction = namespace(x).zeros_like(scores)
        if self.alone:
            return tile.updated(x=(scores - correction).astype(x.dtype))
        return tile.updated(cavity=scores - correction, correction=correction)

    def fields(self, before: Fields) -> Fields:
        shape = self.estimate.shape[1:]
        if self.alone:
            return {**before, "x": Field(shape, before["x"].dtype)}
        return {**before, "cavity": Field(shape, _DOUBLE), "correction": Field(shape, _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        rank = self.estimate.shape[1]
        chunks = 3 * min(CHUNK_BYTES, 16 * rank * CHUNK_ROWS)  # of the state, as it is read
        own = Cost(traffic=200 * rank, scratch=48 * rank + 16 * rank**2, accumulator=chunks)
        return View().product_cost(before["x"], rank) + own


@dataclass(frozen=True)
class Denoise(FeatureMap):
    """Adds w = g_out(y, ω, V), the "state" (c, g), and the "terms" ∂g and log Z(y, ω, V).

    With `baseline`, a last term is log Z(y, 0, I), that of knowing nothing of x.
    """

    link: Link
    variance: Array
    baseline: bool = False
    planned_for: Device = "cpu"

    def __call__(self, tile: Tile) -> Tile:
        y, cavity, xp = tile["y"], tile["cavity"], namespace(tile["y"])
        found = denoise(self.link, y, cavity, self.variance)
        terms = [found.jacobian.reshape(len(y), -1), found.log_evidence[:, None]]
        if self.baseline:
            blind = denoise(self.link, y, xp.zeros_like(cavity), xp.eye(self.link.rank))
            terms.append(blind.log_evidence[:, None])
        if self.link.denoiser:  # which gives no log Z
            terms[1:] = map(xp.zeros_like, terms[1:])
        state = xp.concatenate([tile["correction"], found.g], axis=1)
        return tile.updated(w=found.g, terms=xp.concatenate(terms, axis=1), **{STATE: state})

    def fields(self, before: Fields) -> Fields:
        rank = self.link.rank
        widths = {"w": rank, "terms": rank**2 + 1 + self.baseline, STATE: 2 * rank}
        return {**before, **{name: Field((width,), _DOUBLE) for name, width in widths.items()}}

    def cost(self, before: Fields) -> Cost:
        size, once = 8 * (self.link.rank + 2) ** 2, denoiser_cost(self.link, self.planned_for)
        again = Cost(once.operations, once.work, once.traffic) if self.baseline else Cost()
        return once + again + Cost(traffic=2 * size, scratch=2 * size)


@dataclass(frozen=True)
class Mean(ArraySum):
    """Ê[a] for the array `name`."""

    name: str

    def term(self, tile: Tile) -> Array:
        return tile.flat(self.name).sum(axis=0)

    def cost(self, fields: Fields) -> Cost:
        return sum_cost(fields[self.name].width) + Cost(traffic=fields[self.name].nbytes)
