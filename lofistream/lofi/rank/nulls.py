"""Null labellings, and how far the eigenvalues of their moments reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.device import Array, namespace
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.selection import Subset
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.features.draws import NullWeights
from lofistream.features.views import View
from lofistream.linalg.operator import project_away
from lofistream.linalg.orthogonal import gaussian_like
from lofistream.linalg.quadrature import tridiagonalize
from lofistream.naming import split_seed
from lofistream.sums.moments import Product, Quadratic
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.quotients import Quadratics
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Spread

KINDS = 2  # redrawn and flipped
_POOL_ROWS, _POOL_VALUES = 2**16, 2**21
_MOST_COLUMNS = 512  # of null weights in one pass
_WIDEST_JOINED, _WIDEST_FORMED, _FORMED_VALUES = 64, 192, 2**21
# Lanczos steps. A product with M is two with C, and gains as much.
_STEPS, _SQUARED_STEPS, _FORMED_STEPS = 12, 9, 30

Multiply = Callable[[Array], Array]  # each column of a block by its own null's C


@dataclass(frozen=True)
class Nulls:
    """`draws` labellings of each kind. A labelling has one moment C for each of `labels`."""

    draws: int
    labels: int
    squared: bool  # whether the operator is M = Σ_a C_a²
    order: str
    seed: int
    copies: int
    formed: bool = False  # whether the moments are summed once, and kept

    @property
    def batch(self) -> int:
        """The draws of each kind that share their passes."""
        most = max(_MOST_COLUMNS // (KINDS * self.labels), 1)
        return math.ceil(self.draws / math.ceil(self.draws / most))

    @property
    def batches(self) -> int:
        return math.ceil(self.draws / self.batch)

    @property
    def columns(self) -> int:
        return KINDS * self.batch * self.labels

    @property
    def steps(self) -> int:
        return _FORMED_STEPS if self.formed else _SQUARED_STEPS if self.squared else _STEPS

    def can_form(self, width: int) -> bool:
        return width <= _WIDEST_FORMED and self.batches * self.columns * width**2 <= _FORMED_VALUES

    def held_bytes(self, width: int) -> int:
        return 8 * self.columns * width * (6 + 2 * self.formed * self.batches * width)

    def planned(self, view: View, x: Field, edges: int) -> tuple[Pass, int]:
        """The pass that finds so many `edges`, and how often it runs."""
        pool, shifts = placeholder(self._pool_rows, self.labels), placeholder(self.columns)
        nulls = NullWeights(0, pool, placeholder(self.labels), shifts)
        if self.formed:
            return self._forming(nulls, x.width), self.batches
        block = placeholder(view.feature_count(x), self.columns, dtype=x.dtype)
        products = edges * self.batches * self.steps * (1 + self.squared)
        return Pass((Product(block, view),), (nulls,)), products

    def weights(
        self, real: Features, centre: np.ndarray, mean: np.ndarray, runner: Runner
    ) -> list[NullWeights]:
        """For each batch: the `real` weights redrawn, or flipped about their `centre`.

        Each labelling is shifted to have exactly this `mean`, as a permutation's would be fixed.
        """
        sample = real.source
        if sample.rows > self._pool_rows:
            sample = Subset(sample, self._pool_rows, split_seed(self.seed, "pool"))
        (pool,) = run_once(Features(sample, real.maps), Pass((Collect("w"),)), runner)
        batches = []
        for index in range(self.batches):
            seed = split_seed(self.seed, "batch", index)
            nulls = NullWeights(seed, pool, centre, np.zeros(self.columns), self.copies)
            (drawn,) = run_once(real, Pass((Spread("w"),), (nulls,)), runner)
            batches.append(replace(nulls, shifts=np.tile(mean, KINDS * self.batch) - drawn.mean))
        return batches

    def multiplier(self, moment: StreamedMoment, nulls: NullWeights, width: int) -> Multiply:
        if not self.formed:
            return replace(moment, maps=(nulls,)).__matmul__
        summed = moment.stream.run_on_device(self._forming(nulls, width))
        matrices = namespace(summed[0]).stack(summed).reshape(self.columns, width, width)
        return lambda block: (matrices @ block.T[:, :, None])[:, :, 0].T

    def reaches(
        self, batches: list[Multiply], removed: Array, always: int, stream: Stream
    ) -> np.ndarray:
        """Each labelling's strongest eigenvalue away from the columns `removed`, as [kind, draw].

        The first `always` of those are projected out of every C; the others only out of M.
        """
        reaches = []
        for index, multiply in enumerate(batches):

            def reach(multiply: Multiply = multiply) -> np.ndarray:
                return self._reach(multiply, removed, always, stream).reshape(KINDS, -1)

            reaches.append(stream.once(f"reach-{removed.shape[1]}-{index}", reach))
        return np.concatenate(reaches, axis=1)[:, : self.draws]

    def _reach(self, multiply: Multiply, removed: Array, always: int, stream: Stream) -> np.ndarray:
        def product(block: Array) -> Array:
            block = project_away(block, removed)
            if not self.squared:
                return project_away(multiply(block), removed)
            fanned = project_away(multiply(block.repeat(self.labels, axis=1)), removed[:, :always])
            summed = multiply(fanned).reshape(len(block), -1, self.labels).sum(axis=2)
            return project_away(summed, removed)

        (width, count), columns = removed.shape, KINDS * self.batch
        starts = project_away(gaussian_like(removed, (width, columns), self.seed), removed)
        steps = min(self.steps, width - count)
        with stream.keeping("nulls") as keeper:
            tridiagonal = tridiagonalize(product, starts, steps, keeper)
        reach = self._strongest(tridiagonal)
        if steps < width - count:
            # At the edge of a bulk a Ritz value is short by about 1/steps², so add what it has yet
            # to gain. An edge that is too low would make noise significant.
            early = 3 * steps // 4
            gain = reach - self._strongest(tridiagonal[:, :early, :early])
            reach += gain / ((steps / early) ** 2 - 1)
        return np.sqrt(reach) if self.squared else reach

    def _strongest(self, tridiagonal: np.ndarray) -> np.ndarray:
        values = np.linalg.eigvalsh(tridiagonal, UPLO="L")
        return (np.abs(values) if self.order == "magnitude" else values).max(axis=1)

    def _forming(self, nulls: NullWeights, width: int) -> Pass:
        if width <= _WIDEST_JOINED:  # a Gram product for each would be mostly overhead
            return Pass((Quadratics(),), (nulls,))
        return Pass(tuple(map(Quadratic, range(self.columns))), (nulls,))

    @property
    def _pool_rows(self) -> int:
        return min(_POOL_ROWS, _POOL_VALUES // self.labels)
