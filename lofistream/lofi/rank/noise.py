"""The noise edge: how large an eigenvalue gets when the labels say nothing about the rows.

Directions are tested strongest first. Once some have passed they are projected out of the nulls,
so that the noise along a strong direction does not hide a weak one.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.device import to_device
from lofistream.arrays.tile import placeholder, row_bytes
from lofistream.data.selection import Subset
from lofistream.engine.choosing import first_fitting
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.rank.nulls import Nulls
from lofistream.naming import split_seed
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.operators import StreamedMoment
from lofistream.sums.positions import Positions, PositionStream
from lofistream.sums.quotients import Quotients
from lofistream.sums.spread import Spread

DRAWS, LEVEL = 19, 0.05
_MOST_EDGES = 8  # that are found by passes
_LEAST_SAMPLE = 256  # examples, or positions
_SAMPLE_BYTES, _SPARSE_SAMPLE = 2**27, 64
_CENTRED = 1e-6  # of the weights' deviation


@dataclass(frozen=True)
class _Route:
    features: Features
    view: View
    nulls: Nulls
    plan: Plan


@dataclass(frozen=True)
class NoiseTask:
    draws: int
    order: str
    seed: int
    copies: int = 1  # consecutive rows that are one example
    positions: Positions | None = None  # if the filter sums over them
    rows: int | None = None  # a sample under the nulls, whose reach is then scaled to all rows
    tensor_cores: bool = False
    flips: bool = True  # false for weights whose long tail is on the harmless side

    @property
    def level(self) -> float:
        return max(LEVEL, 1 / (self.draws + 1))

    def plan(
        self,
        features: Features,
        rank: int,
        resources: Resources,
        contrasts: Contrasts | None = None,
    ) -> Plan:
        return self._route(self._sample(features), rank, resources, contrasts).plan

    def within(
        self,
        seconds: float,
        features: Features,
        rank: int,
        resources: Resources,
        contrasts: Contrasts | None = None,
    ) -> "NoiseTask":
        """On as many rows as take about `seconds` at the planner's rates."""
        whole = replace(self, rows=None).plan(features, rank, resources, contrasts).estimate.seconds
        least = max(_LEAST_SAMPLE // (self.positions.count if self.positions else 1), 64)
        examples = max(int(features.rows // self.copies * seconds / whole), least)
        # A sample that is not cached takes as long to read as all the rows, in every pass.
        most = max(_SAMPLE_BYTES // (self.copies * row_bytes(features.source.fields)), least)
        return replace(self, rows=min(examples, most) * self.copies)

    def test(
        self,
        features: Features,
        weigh: FeatureMap,
        values: np.ndarray,
        vectors: np.ndarray,
        runner: Runner,
        contrasts: Contrasts | None = None,
        deflated: np.ndarray | None = None,
    ) -> Significance:
        """Test the leading eigenpairs of the moment of `features` under the weights of `weigh`.

        `deflated` holds any orthonormal columns that were projected out of that moment.
        """
        weighing = (weigh, *(contrasts.maps if contrasts else ()))
        labels = Features(features.source.only("y"), weighing)
        (spread,) = run_once(labels, Pass((Spread("w"),)), runner)
        centre = spread.mean
        centred = bool((centre**2 <= _CENTRED**2 * spread.variance).all())
        # The mean weight adds a multiple of Σ. The order "largest" means to use it, so its nulls
        # have it too, and do not scale with the rows. Otherwise it is taken out of both sides.
        with_mean = not centred and self.order == "largest"
        sample = features if with_mean else self._sample(features)
        route = self._route(sample, len(values), runner.resources, contrasts)
        real = Features(sample.source.only("y"), weighing)
        weights = route.nulls.weights(real, centre, centre * with_mean, runner)

        always = 0 if deflated is None else deflated.shape[1]
        basis = vectors if deflated is None else np.concatenate([deflated, vectors], axis=1)
        quotients = Quotients(basis.astype(features.fields["x"].dtype), centre, route.view)
        strengths, summed = np.abs(values) if self.order == "magnitude" else values, None
        # A sparse sample would know the bulk's move less well than its edge.
        if not (centred or with_mean) or features.rows > _SPARSE_SAMPLE * sample.rows:
            summed = self._over_all_rows(features, weighing, quotients, runner)
            if not centred:
                strengths = np.linalg.norm(summed[:, always:-1], axis=0)

        scale = math.sqrt(sample.rows / features.rows)
        with self._stream(route, weighing, runner) as stream, client_threads(0):
            if summed is None:
                summed = stream.once("quotients", partial(stream.sum, quotients))
            moves = _moves(summed, len(basis))
            moment = StreamedMoment(stream, route.view, tensor_cores=self.tensor_cores)
            batches = [route.nulls.multiplier(moment, each, len(basis)) for each in weights]
            removed = to_device(basis.astype(np.float64), stream.device)

            edges, p_values, passed = np.zeros(len(values)), np.ones(len(values)), 0
            for _ in range(len(values) if route.nulls.formed else _MOST_EDGES):
                kept = always + passed
                reaches = scale * route.nulls.reaches(batches, removed[:, :kept], always, stream)
                reaches = reaches[: 1 + self.flips]
                # A move beyond the bulk's own reach comes from a few strong eigenvalues, which
                # must still count.
                reaches += min(moves[kept], max(reaches.max(), 0))
                edges[passed:], p_values[passed:] = self._compare(strengths[passed:], reaches)
                p_values = np.maximum.accumulate(p_values)
                before, passed = passed, int((p_values <= self.level).sum())
                if passed in (before, len(values)):
                    break
        note = f"Tested against {reaches.size} null labellings on {sample.rows:,} rows"
        note += f" of the {features.rows:,}, which tends to count too few" * (scale < 1) + "."
        return Significance(strengths, edges, p_values, self.level, sample.rows, note)

    def _over_all_rows(
        self,
        features: Features,
        weighing: tuple[FeatureMap, ...],
        quotients: Quotients,
        runner: Runner,
    ) -> np.ndarray:
        features, view = Features(features.source, (*weighing, *features.maps)).viewed()
        work = Pass((replace(quotients, view=view),))
        if self.positions:
            return run_once(features, self.positions.over(work), runner)[0][0]
        return run_once(features, work, runner)[0]

    def _compare(self, strengths: np.ndarray, reaches: np.ndarray) -> tuple[float, np.ndarray]:
        """The edge and each p-value, against the kind of null that is harder to beat."""
        allowed = int(self.level * (self.draws + 1) + 1e-9)
        beaten_by = (reaches[:, :, None] >= strengths).sum(axis=1).max(axis=0)
        return float(np.sort(reaches)[:, -allowed].max()), (1 + beaten_by) / (1 + self.draws)

    def _sample(self, features: Features) -> Features:
        if not self.rows or self.rows >= features.rows:
            return features
        seed = split_seed(self.seed, "sample")
        return Features(Subset(features.source, self.rows, seed, copies=self.copies), features.maps)

    def _stream(self, route: _Route, weighing: tuple[FeatureMap, ...], runner: Runner) -> Stream:
        features = Features(route.features.source, (*weighing, *route.features.maps))
        if self.positions:
            return PositionStream(features, route.plan, runner, self.positions)
        return Stream(features, route.plan, runner)

    def _route(
        self, features: Features, rank: int, resources: Resources, contrasts: Contrasts | None
    ) -> _Route:
        """Narrow moments are formed if they fit, and then every edge comes from one pass."""
        labels = contrasts.count if contrasts else 1
        nulls = Nulls(self.draws, labels, bool(contrasts), self.order, self.seed, self.copies)
        width = (self.positions.row if self.positions else features.fields["x"]).width
        ways = [replace(nulls, formed=True)] * nulls.can_form(width) + [nulls]
        return first_fitting(ways, partial(self._planned, features, rank, resources, contrasts))

    def _planned(
        self,
        features: Features,
        rank: int,
        resources: Resources,
        contrasts: Contrasts | None,
        nulls: Nulls,
    ) -> _Route:
        features, view = (features, View()) if nulls.formed else features.viewed()
        x = self.positions.row if self.positions else features.fields["x"]
        width, over = view.feature_count(x), self.positions.over if self.positions else lambda p: p
        basis = placeholder(width, rank + nulls.labels, dtype=x.dtype)
        work, repeats = nulls.planned(view, x, min(rank.bit_length(), _MOST_EDGES))
        passes = [
            (over(Pass((Quotients(basis, placeholder(nulls.labels), view),))), 1),
            (over(replace(work, tensor_cores=self.tensor_cores and not nulls.formed)), repeats),
        ]
        weighing = (Weigh(), *(contrasts.maps if contrasts else ()))
        weighted = Features(features.source, (*weighing, *features.maps))
        client = Client(held=nulls.held_bytes(width) + 20 * basis.size)
        return _Route(features, view, nulls, plan_passes(weighted, passes, resources, client))


def _moves(quotients: np.ndarray, width: int) -> np.ndarray:
    """The size of the mean eigenvalue, once 0, 1, ... of the directions are projected away.

    Weights that lean on the rows' norms move the whole bulk by it, which no null does.
    """
    along, trace = quotients[:, :-1], quotients[:, -1:]
    left = trace - (along.cumsum(axis=1) - along)
    return np.linalg.norm(left, axis=0) / (width - np.arange(along.shape[1]))
