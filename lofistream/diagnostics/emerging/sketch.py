"""The few dozen directions in which a filter's noise is measured, and that noise."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.device import to_device, to_host
from lofistream.arrays.tile import placeholder, row_bytes
from lofistream.diagnostics.operators import LayerOperator
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.stream import Stream
from lofistream.features.fluctuations import RandomSigns, RowMoments, UnitWeights
from lofistream.linalg.operator import project_away
from lofistream.linalg.orthogonal import gaussian_like
from lofistream.naming import split_seed
from lofistream.sums.contrasts import ClassContrasts
from lofistream.sums.crosses import Cross
from lofistream.sums.moments import MeanSquare, Product
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Spread

_VARIED, _PROBES, _POWERS = 24, 16, 3


@dataclass(frozen=True)
class Sketch:
    """Moments along the head's directions and then along random probes of the tail.

    The probes are scaled so that they have the tail's own total variance, on average.
    """

    head: int
    tail: int  # its true dimension
    mean: np.ndarray
    moment: np.ndarray  # Σ
    weighted: np.ndarray  # each C_a
    noise: np.ndarray  # draws of √n (Ĉ_a − C_a), as [draw, contrast, direction, direction]
    weight_square: float  # Ê‖w‖²
    terms: int
    rows: list[np.ndarray]  # the sample's w and features, where each row is one term w z zᵀ

    @property
    def covariance(self) -> np.ndarray:
        """In the head."""
        return (self.moment - np.outer(self.mean, self.mean))[: self.head, : self.head]

    @property
    def tail_trace(self) -> float:
        return float(self.moment.diagonal()[self.head :].sum())

    @property
    def tail_square(self) -> float:
        """tr Σ² in the tail. Random orthonormal probes see a known share of its uneven part."""
        seen, size, trace = self.moment[self.head :, self.head :], self.tail, self.tail_trace
        if not (probes := len(seen)):
            return 0.0
        share = (size / probes) ** 2 * (probes - 1) * (probes + 2) / ((size - 1) * (size + 2))
        uneven = (float((seen**2).sum()) - trace**2 / probes) / share
        # A sample's Σ is uneven by this much, whatever the population's is.
        return trace**2 / size + max(uneven - trace**2 / self.terms, 0)

    @property
    def tail_variance(self) -> float:
        return self.tail_square / (self.tail_trace or 1)


@dataclass(frozen=True)
class Sketching:
    """Directions are chosen on the rows of `pilot`, so that noise is measured on others."""

    pilot: LayerOperator
    sample: LayerOperator
    leading: np.ndarray  # eigenvectors
    removed: np.ndarray
    draws: int
    seed: int
    copies: int

    @property
    def seconds(self) -> float:
        """As planned."""
        basis = placeholder(len(self.leading), self.leading.shape[1] + sum(self._counts))
        finding = self._finding_plan().estimate.seconds if self._counts[1] else 0
        return finding + self._summing(basis)[2].estimate.seconds

    @property
    def shares(self) -> np.ndarray | None:
        """Of the classes, if each is a contrast."""
        contrasts = self.sample.contrasts
        if not isinstance(contrasts, ClassContrasts):
            return None
        return contrasts.shares / contrasts.shares.sum()

    def run(self) -> Sketch:
        basis, (varied, probes) = self._basis(), self._counts
        head, tail = self.leading.shape[1] + varied, self._free - varied
        basis[:, head:] *= math.sqrt(tail / (probes or 1))
        features, work, plan = self._summing(basis)
        with Stream(features, plan, self.sample.runner) as stream:
            triangles, signs, weight_square, *rows = stream.run(work)
        sums = RowMoments.matrices(triangles)
        plain, contrasts = sums[-1], features.fields["w"].width
        signed = sums[:-1].reshape(-1, contrasts, *plain.shape)
        weighted, noise = signed[0], signed[1:]
        noise = noise - signs.mean[1:, None, None, None] * weighted
        of_mean = noise[..., -1:, -1:].copy()
        if self.sample.task.settings.center:  # each set of rows subtracts its own mean weight
            noise -= of_mean * plain
        if (shares := self.shares) is not None:  # and has its own shares, which are drawn apart
            noise -= of_mean * weighted / np.sqrt(np.where(shares, shares, 1))[:, None, None]
        noise *= math.sqrt(features.rows)
        inner = (..., slice(-1), slice(-1))
        moments = (plain[-1, :-1], plain[inner], weighted[inner], noise[inner])
        return Sketch(head, tail, *moments, float(weight_square[0]), self.sample.terms, rows)

    @property
    def _free(self) -> int:
        return len(self.leading) - self.leading.shape[1] - self.removed.shape[1]

    @property
    def _counts(self) -> tuple[int, int]:
        """Of directions of large variance, and of probes. A small space is all head."""
        return (_VARIED, _PROBES) if self._free > _VARIED + _PROBES else (self._free, 0)

    def _basis(self) -> np.ndarray:
        (varied, probes), taken = self._counts, np.hstack([self.leading, self.removed])
        block = gaussian_like(taken, (len(taken), varied + probes), split_seed(self.seed, "basis"))
        if probes:
            with self.pilot.stream(self._finding_plan(), formed=False) as stream:
                moment = StreamedMoment(stream, self.pilot.view, (UnitWeights(),))
                for _ in range(_POWERS):
                    start = np.linalg.qr(project_away(block[:, :varied], taken))[0]
                    block[:, :varied] = to_host(moment @ to_device(start, stream.device))
        # Householder's basis is orthonormal even where Σ has too low a rank to fill the block.
        others = np.linalg.qr(np.hstack([taken, block]))[0][:, taken.shape[1] :]
        return np.hstack([self.leading, others])

    def _finding_plan(self) -> Plan:
        z = self.pilot.z
        product = Product(placeholder(z.width, _VARIED, dtype=z.dtype), self.pilot.view)
        client = Client(held=40 * z.width * (self.leading.shape[1] + _VARIED + _PROBES))
        return self.pilot.plan(
            [(Pass((product,), (UnitWeights(),)), _POWERS)], client, formed=False
        )

    def _summing(self, basis: np.ndarray) -> tuple[Features, Pass, Plan]:
        features = self.sample.weighted(basis)
        signing = RandomSigns(split_seed(self.seed, "signs"), self.draws, self.copies)
        sums = (Cross("signed", "moments"), Spread("signs"), MeanSquare("w"))
        single = not (self.sample.positions or self.sample.contrasts)
        work = Pass(sums + (Collect("w"), Collect("x")) * single, (signing, RowMoments()))
        client = Client(
            2 * single * features.rows * row_bytes(features.fields),
            8 * work.cost(features.fields).result,
        )
        return (
            features,
            work,
            plan_passes(features, [(work, 1)], self.sample.runner.resources, client),
        )
