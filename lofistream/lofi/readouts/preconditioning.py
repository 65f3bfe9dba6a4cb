"""The Gram matrix that an iterative readout is preconditioned with, whole or as a sketch."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from lofistream.arrays.device import Array, Device, to_device
from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.planner import Client
from lofistream.engine.resources import client_threads
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.features.draws import Thin
from lofistream.linalg.inverses import Inverse, LowRank, rough_inverse
from lofistream.linalg.penalty_path import Gram
from lofistream.naming import split_seed
from lofistream.sums.gradients import ThinnedQuadratic
from lofistream.sums.moments import Linear, Product, Quadratic
from lofistream.sums.spread import Spread

_FACTORISATIONS = 5  # in a typical fit
_ROWS_A_FEATURE, _LEAST_SAMPLE = 8, 10_000


@dataclass(frozen=True)
class Preconditioning:
    """`maps` below centre x, and add the weights w."""

    rank: int  # of the sketch; 0 for the whole matrix
    seed: int
    share: float  # of the rows that the whole matrix is summed over

    @classmethod
    def of(cls, features: Features, rank: int, seed: int, device: Device) -> "Preconditioning":
        """A sample of the rows guides the steps as well as all do. A GPU would skip none."""
        wanted = max(_ROWS_A_FEATURE * features.fields["x"].width, _LEAST_SAMPLE)
        return cls(rank, seed, 1 if rank or device == "cuda" else min(wanted / features.rows, 1))

    def planned(self, x: Field, maps: tuple[FeatureMap, ...]) -> Pass:
        block = placeholder(x.width, self.rank, dtype=x.dtype)
        return self._summing(block, maps, np.ones(x.width))

    def client(self, x: Field, products: int, columns: int, device: Device) -> Client:
        """For that many products of its inverse with a block of `columns`."""
        width, rank, columns = x.width, self.rank, max(columns, 16)  # thinner ones wait for memory
        if rank:
            held, between = 8 * width * rank, 24 * width * rank + 48 * rank**2
            work = width * rank * (16 * rank + 8 * products * columns)
        else:
            factor = x.dtype.itemsize * width**2
            held, between = 8 * width**2 + factor, factor * (1 + 2 * (device == "cuda"))
            work = factor * (_FACTORISATIONS * width // 2 + 2 * products * columns) // 4
        return Client(held, between, rates.solver_seconds(work, products // 4, device))

    def gram(self, stream: Stream, maps: tuple[FeatureMap, ...], sizes: np.ndarray) -> Gram:
        """One pass. `sizes` has each feature's variance, times about the mean weight."""
        x, rows = stream.features.fields["x"], stream.features.rows
        drawn = np.random.default_rng(self.seed).standard_normal((x.width, self.rank), x.dtype)
        block = to_device(drawn, stream.device)
        summed, linear, weights = stream.run_on_device(self._summing(block, maps, sizes))
        weight = float(weights.mean[0])
        mean = linear[0] / weight
        summed *= rows / weight
        right = rows * (mean @ block if self.rank else mean)
        for start in range(0, x.width, 256):  # so that no second matrix is made
            summed[start : start + 256] -= mean[start : start + 256, None] * right
        if not self.rank:
            return Gram(mean, lru_cache(maxsize=1)(partial(_factorised, summed, x.dtype)))
        with client_threads(16 * block.size * self.rank):
            return Gram(mean, LowRank.from_sketch(block, summed).inverse)

    def _summing(self, block: Array, maps: tuple[FeatureMap, ...], sizes: np.ndarray) -> Pass:
        second: Statistic[Array] = Product(block) if self.rank else Quadratic()
        if self.share < 1:  # rows with a rare feature are far out along it, so they are kept
            gains = self.share / np.where(sizes > 0, sizes * np.count_nonzero(sizes), np.inf)
            gains = gains.clip(0, np.finfo(block.dtype).max).astype(block.dtype)
            maps += (Thin(split_seed(self.seed, "thinning"), gains, self.share / 16),)
            second = ThinnedQuadratic(share=self.share)
        return Pass((second, Linear(), Spread("w")), maps)


def _factorised(matrix: Array, dtype: np.dtype, shift: float) -> Inverse:
    with client_threads(len(matrix) ** 3 / 2):
        return rough_inverse(matrix, shift, dtype)
