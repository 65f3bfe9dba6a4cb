"""Learning the optimal weights T(y) = I − E[z zᵀ | y]⁻¹ from the rows, with the link unknown.

Each round finds directions without one fold of the rows, and measures E[s sᵀ | y] on that fold.
A direction of overlap m shows m·G(y) there, and m follows from its eigenvalue.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.tile import placeholder
from lofistream.data.labels import Labels
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.linalg.lanczos import Eigenpairs
from lofistream.lofi.settings import SolverSettings
from lofistream.multiindex.eigenvectors.bulk import Bulk, leading_span, least_separation
from lofistream.multiindex.eigenvectors.held_out import Fold, HeldProfile, Profile
from lofistream.multiindex.eigenvectors.search import (
    SCALAR,
    Problem,
    Search,
    choose_search,
    symmetric_units,
)
from lofistream.multiindex.estimator import nearest_basis
from lofistream.multiindex.slices import (
    SliceWeights,
    slice_count,
    slice_edges,
    slice_shares,
    sorted_labels,
)
from lofistream.multiindex.theory.preprocessing import CLIP
from lofistream.multiindex.whitening import Whitening
from lofistream.naming import split_seed

ROUNDS, MOST_MATRIX_RANK = 4, 4
_MOST_WATCHED, _MOST_SLICES, _LEAST_FOLDS = 8, 64, 4
_LEAST_OVERLAP = 0.2
_FEW_ROWS = 2.0  # a slice with so many is believed by half
_SURE = 4.0  # standard errors


@dataclass(frozen=True)
class Round:
    basis: np.ndarray  # found without its fold
    profile: Profile  # of that basis, on the fold
    overlap: float
    agreement: np.ndarray  # of the fold with the weights that found the basis; none at first


@dataclass(frozen=True)
class Learned:
    edges: np.ndarray
    shares: np.ndarray
    matrices: np.ndarray  # T [slice, r, r]
    rounds: tuple[Round, ...]

    @property
    def confirmed(self) -> int:
        """How many directions held on rows that neither they nor their weights had seen."""
        tests = [each.agreement for each in self.rounds[1:]]
        return int((sum(tests) / np.sqrt(len(tests)) > _SURE).sum())

    @property
    def weigh(self) -> SliceWeights:
        return SliceWeights(self.edges, self.matrices[:, *np.triu_indices(self.matrices.shape[1])])


@dataclass(frozen=True)
class Learning:
    rank: int
    labels: Labels
    solver: SolverSettings
    seed: int
    scalar: bool = True
    rounds: int = ROUNDS
    slices: int | None = None
    whitened: bool = False
    copies: int = 1  # consecutive rows that are one example

    def __post_init__(self) -> None:
        if (count := self.labels.encoded.width) > 1:
            raise InputError(
                f"Learned weights need one label a row, but y has {count}. Choose one."
            )

    @classmethod
    def for_filter(
        cls, rank: int, labels: Labels, solver: SolverSettings, seed: int, copies: int = 1
    ) -> "Learning":
        """The rounds need only rough directions, whatever is asked of the filter's own."""
        rough = solver.model_copy(update={"tolerance": None})
        return cls(max(rank, 1), labels, rough, split_seed(seed, "learning"), copies=copies)

    def plan(self, features: Features, resources: Resources) -> Plan:
        return self.choose(features, resources, Whitening())[1]

    def table(self, features: Features, runner: Runner) -> tuple[np.ndarray, np.ndarray]:
        """The edges of the slices, and a filter's weight in each. Weights that are not centred go
        astray on features that are far from white, and only then are centred ones returned."""
        search, plan = self.choose(features, runner.resources, Whitening())
        with Stream(search.features, plan, runner) as stream:
            learned = self.learn(stream, search, runner)
        first, *later = (each.profile.energy.trace() for each in learned.rounds)
        if np.mean(later) >= 0.5 * first:
            return learned.edges, learned.matrices.ravel()
        runner.progress.note("learned weights: centred, since they did worse on held-out rows")
        weights = self._matrices(learned.rounds[:1]).ravel()
        return learned.edges, weights - learned.shares @ weights

    def choose(
        self,
        features: Features,
        resources: Resources,
        whitening: Whitening,
        *,
        last: bool = False,
    ) -> tuple[Search, Plan]:
        """With `last`, for one more solve on all the rows."""
        edges = placeholder(slice_count(self.labels, self._wanted(features.rows)) - 1)
        size = 1 if self.scalar else self.rank
        scalar, learned = (
            Learned(edges, edges, placeholder(len(edges) + 1, each, each), ()) for each in (1, size)
        )
        problems = [self.problem(scalar, 0)] * 2 + [self.problem(learned, 1)] * (self.rounds - 1)
        problems += [self.problem(learned)] * last

        def plan(search: Search) -> Plan:
            basis = placeholder(search.width, min(2 * self._watched, search.width))
            measuring = _measuring(search, problems[0], basis, edges)
            return search.plan(problems, [(measuring, self.rounds)], resources)

        return choose_search(features, whitening, self.solver, self.seed, plan)

    def learn(self, stream: Stream, search: Search, runner: Runner) -> Learned:
        ordered = sorted_labels(stream.features.source, split_seed(self.seed, "labels"), runner)
        edges = slice_edges(ordered, self.labels, self._wanted(stream.features.rows))
        learned = Learned(edges, slice_shares(ordered, edges), np.zeros(0), ())
        for index in range(self.rounds):
            runner.progress.step(f"learning the weights: round {index + 1} of {self.rounds}")
            play = partial(self._next if index else self._first, stream, search, learned)
            rounds = (*learned.rounds, stream.once(f"round-{index}", play))
            learned = replace(learned, matrices=self._matrices(rounds), rounds=rounds)
        return learned

    def problem(self, learned: Learned, fold: int | None = None) -> Problem:
        size, count = learned.matrices.shape[1], self.rank if fold is None else self._watched
        held = () if fold is None else (Fold(self.seed, fold, self._folds, self.copies),)
        units = SCALAR if size == 1 else symmetric_units(size)
        return Problem((learned.weigh, *held), units, max(count, size**2))

    def span(self, pairs: Eigenpairs, bulk: Bulk, width: int, rank: int) -> np.ndarray:
        strengths = np.zeros(len(pairs.values))
        for index, cavity in enumerate(bulk.cavities(pairs.values) if not self.scalar else ()):
            strengths[index] = cavity.separation * (cavity.separation > least_separation(width))
        return leading_span(pairs.vectors, strengths, width, rank)[0]

    def bulk(self, learned: Learned, alpha: float, *, held: bool = True) -> Bulk:
        """The last node is the held-out rows."""
        share = held / self._folds
        matrices = np.concatenate([learned.matrices, 0 * learned.matrices[:1]])
        return Bulk(matrices, np.r_[(1 - share) * learned.shares, share], alpha, self.whitened)

    @property
    def _watched(self) -> int:
        return min(self.rank, _MOST_WATCHED)

    @property
    def _folds(self) -> int:
        return max(self.rounds, _LEAST_FOLDS)

    def _wanted(self, rows: int) -> int:
        return self.slices or min(max(round(rows ** (1 / 3)), 3), _MOST_SLICES)

    def _first(self, stream: Stream, search: Search, learned: Learned) -> Round:
        """From weights that rise with y, and that rise towards both of its ends."""
        places, shares = np.cumsum(learned.shares) - learned.shares / 2 - 0.5, learned.shares
        trials = []
        for power in (1, 2)[: len(learned.edges)]:
            weights = places**power - shares @ places**power
            trial = replace(learned, matrices=weights[:, None, None])
            problem = replace(self.problem(trial, 0), order="magnitude")
            trials.append((trial, search.solve(stream, problem, f"power-{power}")))
        basis = np.linalg.qr(np.hstack([pairs.vectors for _, pairs in trials]))[0]
        (profile,) = stream.run(_measuring(search, problem, basis, learned.edges))
        axes = np.linalg.eigh(profile.energy)[1][:, ::-1][:, : self._watched]
        alpha, overlaps = stream.features.rows / search.width, []
        for trial, pairs in trials:
            signed = replace(trial, matrices=np.sign(pairs.values[0]) * trial.matrices)
            overlaps.append(_overlap(self.bulk(signed, alpha), abs(pairs.values[0]), profile))
        return Round(basis @ axes, profile.along(axes), max(overlaps), np.zeros(0))

    def _next(self, stream: Stream, search: Search, learned: Learned) -> Round:
        problem = self.problem(learned, len(learned.rounds))
        pairs = search.solve(stream, problem, "learned")
        bulk = self.bulk(learned, stream.features.rows / search.width)
        basis = self.span(pairs, bulk, search.width, self._watched)
        if not self.scalar:  # T has the coordinates of the earlier basis
            basis = basis @ nearest_basis(basis.T @ learned.rounds[-1].basis)
        (profile,) = stream.run(_measuring(search, problem, basis, learned.edges))
        overlap = _overlap(bulk, pairs.values[0], profile)
        return Round(basis, profile, overlap, profile.agreement(learned.matrices))

    def _matrices(self, rounds: tuple[Round, ...]) -> np.ndarray:
        """T, from the G that fits every round's m·G best."""
        sums, weights = 0.0, np.array(_FEW_ROWS)
        for each in rounds:
            profile = each.profile.as_scalar() if self.scalar else each.profile
            overlap, counts = max(each.overlap, _LEAST_OVERLAP), profile.counts[:, None, None]
            sums, weights = sums + overlap * counts * profile.excess, weights + overlap**2 * counts
        values, axes = np.linalg.eigh(sums / weights)
        values /= max(1, -values.min())  # no variance is below zero
        values = 1 - 1 / (1 + values).clip(1 / (1 - CLIP))
        return (axes * values[:, None]) @ axes.transpose(0, 2, 1)


def _measuring(search: Search, problem: Problem, basis: np.ndarray, edges: np.ndarray) -> Pass:
    return Pass((HeldProfile(edges),), (*problem.weighing, search.scoring(basis)))


def _overlap(bulk: Bulk, value: float, profile: Profile) -> float:
    """An outlier's equation is α‖Ê[G ⊗ F]‖ = 1, so with m·G in it, it gives m."""
    if not (cavity := bulk.cavity(value)):
        return 0.0
    excess = np.concatenate([profile.excess, 0 * profile.excess[:1]])
    return min(max(bulk.gain(excess, cavity.pulls), 0.0), 1.0)
