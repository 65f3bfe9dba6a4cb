"""The noise edge: how large an eigenvalue gets when the labels say nothing about the rows."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, to_device
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.selection import Subset
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.draws import NullWeights
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.linalg.operator import Deflated
from lofistream.linalg.orthogonal import gaussian_like
from lofistream.linalg.quadrature import tridiagonalize
from lofistream.lofi.routes import Sequel
from lofistream.naming import split_seed
from lofistream.sums.moments import Product, Trace
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Spread

_STEPS = 16
_POOL_ROWS = 2**16


@dataclass(frozen=True)
class NoiseTask:
    """One Lanczos vector for each null labelling, `draws` of both kinds, in the same passes."""

    draws: int
    order: str
    seed: int
    copies: int = 1  # consecutive rows that are one example

    def sequel(self, view: View, x: Field) -> Sequel:
        block = placeholder(view.feature_count(x), 2 * self.draws, dtype=x.dtype)
        nulls = NullWeights(0, placeholder(_POOL_ROWS), 0, placeholder(2 * self.draws))
        work = Pass((Product(block, view),), (nulls,))
        passes = [(work, _STEPS), (Pass((Trace(view),)), 1)]
        return Sequel(passes, Client(held=6 * 8 * block.size), rounds_too=True)

    def edge(
        self, moment: StreamedMoment, weigh: Weigh, removed: np.ndarray, runner: Runner
    ) -> float:
        """How far noise reaches, with the orthonormal columns `removed` deflated."""
        stream, view = moment.stream, moment.view
        nulls = self.null_weights(Features(stream.features.source.only("y"), (weigh,)), runner)
        moment, removed = replace(moment, maps=(nulls,)), to_device(removed, stream.device)
        reach = stream.once("reach", lambda: self._reach(moment, removed))
        # Weights that lean on the rows' norms move the whole bulk, which no null does. A move
        # beyond the bulk's own reach comes from a few strong eigenvalues, which must still count.
        move = abs(float(stream.sum(Trace(view, nulls.centre))[0])) / len(removed)
        return reach + min(move, reach)

    def _reach(self, nulls: StreamedMoment, removed: Array) -> float:
        """The strongest eigenvalue of any draw."""
        operator = Deflated(nulls, removed)
        starts = gaussian_like(removed, (len(removed), 2 * self.draws), self.seed)
        steps = min(_STEPS, len(removed))
        with nulls.stream.keeping("nulls") as keeper:
            tridiagonal = tridiagonalize(operator.__matmul__, starts, steps, keeper)
        if steps == len(removed):
            return float(self._strongest(tridiagonal).max())
        # At the edge of a bulk a Ritz value is short by about 1/steps², so add what it has yet to
        # gain. An edge that is too low would make noise significant.
        late, early = (self._strongest(tridiagonal[:, :m, :m]) for m in (steps, steps - 4))
        return float((late + (late - early) / ((steps / (steps - 4)) ** 2 - 1)).max())

    def null_weights(self, weights: Features, runner: Runner) -> NullWeights:
        """Shifted to the exact mean of the real weights, as a permutation would be."""
        sample = weights.source
        if sample.rows > _POOL_ROWS:
            sample = Subset(sample, _POOL_ROWS, split_seed(self.seed, "pool"))
        (pool,) = run_once(Features(sample, weights.maps), Pass((Collect("w"),)), runner)

        def mean(*maps: NullWeights) -> np.ndarray:
            return run_once(weights, Pass((Spread("w"),), maps), runner)[0].mean

        shifts = np.zeros(2 * self.draws)
        nulls = NullWeights(self.seed, pool[:, 0], float(mean()[0]), shifts, self.copies)
        return replace(nulls, shifts=nulls.centre - mean(nulls))

    def _strongest(self, tridiagonal: np.ndarray) -> np.ndarray:
        values = np.linalg.eigvalsh(tridiagonal, UPLO="L")
        return (np.abs(values) if self.order == "magnitude" else values).max(axis=1)
