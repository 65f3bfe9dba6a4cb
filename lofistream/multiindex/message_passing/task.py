"""Approximate message passing: the posterior mean of W, at one pass an iteration."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field as Setting

from lofistream.arrays.tile import Field, placeholder
from lofistream.data.generators.link import Link
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.multiindex.assumed_link import (
    NOT_RECOVERED,
    AssumedLinkSettings,
    decoding,
    is_true_link,
    link_functions,
    too_few_rows,
)
from lofistream.multiindex.estimator import (
    EstimatorTask,
    Recovery,
    Setup,
    Steps,
    check_sizes,
    overlap,
)
from lofistream.multiindex.message_passing.iteration import Iterate, Update
from lofistream.multiindex.message_passing.maps import CavityScores, Denoise, Mean
from lofistream.multiindex.message_passing.row_state import (
    MOST_HELD_BYTES,
    StatePasses,
    keeping_state,
    temporary_folder,
)
from lofistream.multiindex.message_passing.start import Start, Starting
from lofistream.multiindex.second_fit import SecondFit
from lofistream.multiindex.theory.evolution import bayes_error, state_evolution
from lofistream.multiindex.theory.recovery import threshold
from lofistream.multiindex.whitening import (
    Whitening,
    find_whitening,
    plan_whitening,
    planned_output,
)
from lofistream.settings import Count
from lofistream.sums.moments import Linear
from lofistream.user_code import UserFunction

_TYPICAL_PASSES = 50
_LEAST_EVIDENCE = 7.0  # a log likelihood ratio that labels unrelated to x reach once in a thousand


class AmpSettings(AssumedLinkSettings):
    start: Literal["random", "spectral", "informed"] = "random"
    """`"spectral"` starts from the optimal eigenvectors. `"informed"` starts from the truth with
    noise; in Python, give an array that was found without these rows."""
    start_overlap: float = Setting(0.95, gt=0, lt=1)
    """Of an informed start."""
    side_information: float = Setting(0.0, ge=0, lt=1)
    """λ in S = √λ·W + √(1 − λ)·noise. S is drawn from the truth, or is `side=` in Python."""
    damping: float = Setting(0.6, gt=0, le=1)
    """The most of each step that is taken. Less is, if the step is longer than the posterior's
    deviation or undoes the last one."""
    tolerance: float = Setting(1e-3, gt=0, lt=1)
    """It stops when no direction moves by more than this share, or when noiseless labels have fixed
    all of them."""
    max_passes: Annotated[Count, Setting(le=10_000)] = 150
    """The most iterations."""
    own_readout: ClassVar[bool] = True

    def task(self, setup: Setup) -> "AmpTask":
        return AmpTask(self, setup, self.assumed_link(setup))


@dataclass(frozen=True)
class AmpTask(EstimatorTask):
    settings: AmpSettings
    setup: Setup
    link: Link
    guess: np.ndarray | None = None  # the user's own informed start
    side: np.ndarray | None = None  # and S

    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        return planned_output(x, self.link.rank, centred=self.settings.whiten)

    def plan(self, features: Features, resources: Resources) -> Steps:
        steps = self._plan_fit(features, resources)
        again = partial(self._without_readout._plan_fit, resources=resources)
        return steps | self._second_fit.plan(features, resources, again)

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        if scratch is None:
            with temporary_folder() as folder:
                return self.fit(features, runner, folder)
        found = self._fit(features, runner, scratch / "first")
        again = partial(self._without_readout._fit, runner=runner, scratch=scratch / "second")
        return self._second_fit.confirmed(found, features, runner, again)

    def _plan_fit(self, features: Features, resources: Resources) -> Steps:
        check_sizes(features, self.setup, self.link.rank, whiten=self.settings.whiten)
        steps, whitening = plan_whitening(features, resources, whiten=self.settings.whiten)
        steps |= self._starting.plan(features, whitening, resources)
        steps["estimator"] = "", self._plan(features, whitening, resources)
        if readout := self.setup.readout:
            x = features.fields["x"]
            scores = features.then(*self.planned(x))
            expanded = scores.then(*readout.planned_expansion(scores.fields["x"]))
            route = readout.plan(expanded, resources, x.dtype)
            steps["estimator readout"] = route.name, route.plan
        return steps

    def _fit(self, features: Features, runner: Runner, scratch: Path) -> Recovery:
        dtype, rank = features.fields["x"].dtype, self.link.rank
        whitening = find_whitening(features, runner, rank, whiten=self.settings.whiten)
        teacher = self.setup.teacher()
        start = self._starting.point(features, whitening, runner)
        update = Update(
            features.rows / len(start.estimate),
            self.settings.damping,
            self.settings.tolerance,
            not (self.link.noise or self.link.levels or self.link.sampler),
            *start.prior,
        )
        plan = self._plan(features, whitening, runner.resources)
        with Stream(self._streamed(features, whitening), plan, runner) as stream:
            state = self._iterate(stream, start, update, whitening, teacher, scratch, runner)
        readout = None
        if self.setup.readout:  # on scores that are distributed as those of new rows
            cavity = replace(_cavity(state, whitening, dtype), alone=True)
            readout = self.setup.readout.fit(whitening.centred(features).then(cavity), runner)
        directions, strengths = state.strengths()
        facts, doubts = self._judged(state, update, strengths, features.rows)
        facts["passes"] = stream.passes
        names = ("estimated_overlap", "variance", "overlap", "overlaps", "overlap_matrix")
        history = dict(zip(names, state.history, strict=False))
        maps = whitening.maps(dtype, state.estimate / math.sqrt(len(state.estimate)))
        return Recovery("amp", maps, whitening.basis(directions), facts, history, doubts, readout)

    def theory(self, dimension: int, rows: int) -> dict[str, Any]:
        settings = self.settings
        if not is_true_link(self.link, self.setup):
            return {}
        start = settings.start_overlap if settings.start == "informed" else settings.start
        return _limits(self.link, rows / dimension, start, settings.side_information)

    def functions(self) -> list[UserFunction]:
        return link_functions(self.link)

    @property
    def _second_fit(self) -> SecondFit:
        return SecondFit(self.link, self.setup, self.settings.whiten, uses_likelihood=True)

    @property
    def _without_readout(self) -> "AmpTask":
        return replace(self, setup=replace(self.setup, readout=None))

    @property
    def _starting(self) -> Starting:
        settings = self.settings
        asked = (settings.start, settings.start_overlap, settings.side_information, settings.whiten)
        return Starting(*asked, self.link, self.setup, self.guess, self.side)

    def _streamed(self, features: Features, whitening: Whitening) -> Features:
        return whitening.centred(features).then(*decoding(self.setup.labels))

    def _plan(self, features: Features, whitening: Whitening, resources: Resources) -> Plan:
        features = self._streamed(features, whitening)
        x, rank = features.fields["x"], self.link.rank
        scores = CavityScores(placeholder(x.width, rank, dtype=x.dtype))
        denoising = partial(Denoise, self.link, placeholder(rank, rank))
        first, later = (
            keeping_state(_summing(scores, denoising(baseline, resources.device)), features)
            for baseline in (True, False)
        )
        passes = [(first, 1), (later, min(self.settings.max_passes, _TYPICAL_PASSES) - 1)]
        states = 3 * min(16 * rank * features.rows, MOST_HELD_BYTES)
        client = Client(held=100 * x.width * rank + whitening.nbytes + states)
        return plan_passes(features, passes, resources, client)

    def _iterate(
        self,
        stream: Stream,
        start: Start,
        update: Update,
        whitening: Whitening,
        teacher: np.ndarray | None,
        scratch: Path,
        runner: Runner,
    ) -> Iterate:
        dtype, rank = stream.features.fields["x"].dtype, self.link.rank

        def recorded(state: Iterate) -> Iterate:
            own = (1 - state.variance.trace() / rank, state.variance)
            if teacher is None:
                return state.recorded(*own)
            basis = whitening.basis(state.estimate)
            matrix = whitening.outward(state.estimate).T @ teacher / math.sqrt(len(state.estimate))
            each = ((basis.T @ teacher) ** 2).sum(axis=0)
            return state.recorded(*own, overlap(basis, teacher), each, matrix)

        with stream.keeping("amp") as keeper:
            state = keeper.recall()
            passes = StatePasses(stream, scratch, runner.checkpoints)
            if state is None or not passes.holds(state.rows):
                stream.passes = 0
                state = recorded(Iterate(start.estimate, start.variance))
            while not update.settled(state) and state.passes < self.settings.max_passes:
                keeper.keep(state)
                scores = _cavity(state, whitening, dtype)
                denoising = Denoise(self.link, state.variance, baseline=not state.passes)
                work = _summing(scores, denoising)
                if not state.passes:
                    work = _summing(*start.weighing, replace(scores, units=start.units), denoising)
                (linear, terms), rows = passes.run(work, state.passes)
                moved = update(state, whitening.whitened(linear), terms)
                state = recorded(replace(moved, rows=rows))
                claimed = f"estimated overlap {state.history[0][-1]:.3f}"
                runner.progress.step(f"estimator: {claimed} after pass {state.passes}")
        return state

    def _judged(
        self, state: Iterate, update: Update, strengths: np.ndarray, rows: int
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """A direction counts if AMP claims more of it than chance does, and if the labels are more
        likely given its scores than without them. Below the threshold none can."""
        settings, gained = self.settings, state.evidence - state.baseline
        found = int((strengths > min(max(4 / math.sqrt(len(state.estimate)), 0.02), 0.5)).sum())
        # The user's own denoiser gives no likelihood.
        predicts = bool(self.link.denoiser) or gained * rows >= _LEAST_EVIDENCE
        misled = not predicts and gained * rows < -_LEAST_EVIDENCE
        helped = settings.side_information or settings.start == "informed"
        least = 0.0
        with suppress(InputError):  # of a rank too high for the theory
            least = 0.0 if helped else threshold(self.link)
        reason = "no direction stands out from chance. More rows, or passes, may reveal some"
        if below := update.alpha <= least:
            reason = too_few_rows(update.alpha, least)
        elif misled:
            reason = (
                "its scores do not predict the labels. Check the link and its noise, and set "
                "whiten = true unless x is white"
            )
        elif found and not predicts:
            reason = (
                f"the evidence for its scores is {gained * rows:.1f}, and {_LEAST_EVIDENCE:g} "
                "would rule out chance. They can still be real, and more rows would tell"
            )
        found *= predicts and not below
        change = max(state.changes[:found], default=0)
        converged = update.settled(state) or change < settings.tolerance
        doubts = [] if found else [f"{NOT_RECOVERED}: {reason}. AMP's directions may be noise."]
        if not converged:
            doubts.append(
                f"AMP did not settle in {state.passes} passes: its last step was "
                f"{change:.2g} of the estimate. Raise max_passes, or lower damping."
            )
        facts = {"converged": converged, "recovered": found > 0, "recovered_rank": found}
        claim = {} if misled else {"estimated_overlap": float(state.history[0][-1])}
        return facts | claim | {"evidence": gained}, tuple(doubts)


def _summing(*maps: FeatureMap) -> Pass:
    return Pass((Linear(), Mean("terms")), maps)


def _cavity(state: Iterate, whitening: Whitening, dtype: np.dtype) -> CavityScores:
    estimate = whitening.outward(state.estimate / math.sqrt(len(state.estimate)))
    return CavityScores(estimate.astype(dtype, "C"), state.rows, state.mixing)


@lru_cache(maxsize=256)  # a sweep asks again for each seed
def _limits(link: Link, alpha: float, start: str | float, side: float) -> dict[str, Any]:
    evolution = state_evolution(link, alpha, start=start, side_information=side)
    return {
        "estimator.overlap": evolution.overlap,
        "estimator.overlaps": evolution.matrix.diagonal(),
        "estimator.history.overlap": evolution.overlaps.trace(axis1=1, axis2=2) / link.rank,
        "estimator.history.overlap_matrix": evolution.overlaps,
        "test.mse_raw": bayes_error(link, evolution.matrix),
        "threshold": threshold(link),
    }
