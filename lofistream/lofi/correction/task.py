"""Backward correction: rounds of swaps, each judged on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.device import array_bytes
from lofistream.arrays.tile import Field, placeholder
from lofistream.data.selection import Subset
from lofistream.engine.passes import Features
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.features.affine import Project
from lofistream.features.backward import Backward
from lofistream.features.base import FeatureMap
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.features.reversible import DenseLift, Reversible, Weights
from lofistream.features.reversible_positions import Convolving, Flattening
from lofistream.features.structured import StructuredLift
from lofistream.lofi.correction.settings import CorrectionSettings
from lofistream.lofi.correction.swapping import LEAST_COLUMNS, Swapping
from lofistream.lofi.labelling import target_spread, target_variance
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.outputs import Pull, Scores, planned_scores, scoring
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.settings import SolverSettings
from lofistream.naming import split_seed

_LEAST_HELD, _MOST_HELD = 10, 20_000
_PATIENCE = 2  # rejected rounds in a row


@dataclass(frozen=True)
class Round:
    """The forward fit counts as the first. Without the guard, nothing is held out."""

    kept: bool
    step: float
    held_loss: float | None  # the log loss of a logistic readout, or else the mean squared error
    held_error: float | None  # of classes


@dataclass(frozen=True)
class Correction:
    weights: tuple[Weights, ...]  # of the last layers; none if no round was kept
    rounds: tuple[Round, ...]
    held_rows: int

    def applied(self, layers: Sequence[Layer]) -> tuple[Layer, ...]:
        return (*layers[: len(layers) - len(self.weights)], *_changed(layers, self.weights))

    def doubt(self) -> str | None:
        if self.weights:
            return None
        return (
            "No round of backward correction lowered the held-out loss, so the model is the "
            "forward fit. Lower correction.step or correction.fraction, or remove the correction."
        )


@dataclass(frozen=True)
class _Search:
    """The state between two steps. A step makes a `trial`, or judges it."""

    trial: tuple[Weights, ...]
    step: float
    best: tuple[Weights, ...] = ()
    scores: Scores | None = None  # the readout of the best
    rounds: tuple[Round, ...] = ()


@dataclass(frozen=True)
class CorrectionTask:
    """Its `features` are the input of the `first` layer that it changes, and `layers` are all."""

    settings: CorrectionSettings
    first: int
    solver: SolverSettings
    readout: ReadoutTask
    center: bool  # the labels, where they are the signal
    lift_seed: int
    solver_seed: int
    held_seed: int

    def held_bytes(self, layers: Sequence[Layer]) -> int:
        """The weights at the start and at their best, and a trial while it is copied twice."""
        return 5 * array_bytes(self._start(layers, planned=True))

    def plan(
        self, features: Features, layers: Sequence[Layer], resources: Resources
    ) -> tuple[str, Plan]:
        """A round's plan, with the estimate of them all."""
        (fitted, held), weights = self._split(features), self._start(layers, planned=True)
        maps = _maps(layers, weights)
        x, rounds = fitted.then(*maps).fields["x"], self.settings.rounds
        scores = planned_scores(x, self.readout.labels)
        search = _Search((), 1, weights, scores)
        route, plan = self._swapping(fitted, layers, search, scores.intercept).plan(resources)
        judging = self.readout.plan(fitted.then(*maps), resources).plan.estimate
        if held:
            work = scoring(self.readout.labels, scores, logistic=self._logistic)
            judging += plan_passes(held.then(*maps), [(work, 1)], resources).estimate
        estimates = [plan.estimate] * rounds + [judging] * (rounds + bool(held))
        return route, replace(plan, estimate=sum(estimates, Estimate()))

    def planned_output(self, features: Features, layers: Sequence[Layer]) -> Features:
        return features.then(*_maps(layers, self._start(layers, planned=True)))

    def fit(self, features: Features, layers: Sequence[Layer], runner: Runner) -> Correction:
        (fitted, held), start = self._split(features), self._start(layers)
        labels, checkpoints = self.readout.labels, runner.checkpoints
        target_variance(fitted.source, labels, runner)
        centre = target_spread(fitted.source, labels, runner).mean * self.center
        with checkpoints.within("rounds"):
            search, _ = checkpoints.recall() or (_Search(start, self.settings.step), 0)
            while search.trial or not self._ended(search.rounds):
                count = len(search.rounds)
                with checkpoints.within(f"{'judge' if search.trial else 'swap'}{count}"):
                    if search.trial:
                        search = self._judged(search, layers, fitted, held, runner)
                    else:
                        runner.progress.step(f"correction: round {count}")
                        trial = self._swapping(fitted, layers, search, centre).run(runner)
                        search = replace(search, trial=trial)
                checkpoints.keep(search, 0)
        changed = any(each.kept for each in search.rounds[1:])
        return Correction(search.best * changed, search.rounds, held.rows if held else 0)

    def _judged(
        self,
        search: _Search,
        layers: Sequence[Layer],
        fitted: Features,
        held: Features | None,
        runner: Runner,
    ) -> _Search:
        maps, labels, count = _maps(layers, search.trial), self.readout.labels, len(search.rounds)
        scores, verdict = None, Round(True, search.step * bool(count), None, None)
        if held or count < self.settings.rounds:  # the last readout is a stage of its own
            scores = self.readout.fit(fitted.then(*maps), runner).scores
        if held and scores:
            work = scoring(labels, scores, logistic=self._logistic)
            losses = run_once(held.then(*maps), work, runner)[0].mean.tolist()
            loss, error = losses[2 * self._logistic], losses[1] if labels.classes else None
            kept = all(loss < (each.held_loss or 0) for each in search.rounds)
            verdict = Round(kept, verdict.step, loss, error)
            outcome = f"round {count} {'kept' if kept else 'undone'}" if count else "forward fit"
            runner.progress.note(f"correction: {outcome}, held-out loss {loss:.4g}")
        rounds = (*search.rounds, verdict)
        if verdict.kept:
            return _Search((), search.step, search.trial, scores, rounds)
        return replace(search, trial=(), step=search.step / 2, rounds=rounds)

    def _ended(self, rounds: tuple[Round, ...]) -> bool:
        return len(rounds) > self.settings.rounds or not any(r.kept for r in rounds[-_PATIENCE:])

    def _swapping(
        self, fitted: Features, layers: Sequence[Layer], search: _Search, centre: np.ndarray
    ) -> Swapping:
        assert search.scores
        settings, count = self.settings, len(search.rounds)
        against = search.scores if settings.signal == "residual" else centre
        pull = Pull(self.readout.labels, against, self._logistic)
        lifts, features = [], fitted
        for layer in layers[self.first :]:
            lifts.append(_reversible(layer, features.fields["x"]))
            features = features.then(*layer.maps)
        lowest = int(self.first == settings.first_layer)
        # A readout may need float64 where the features do not, and would make every signal so.
        coefficients = search.scores.coefficients.astype(features.fields["x"].dtype, copy=False)
        backward = Backward(tuple(lifts), search.best, pull, coefficients, lowest)
        seeds = split_seed(self.lift_seed, count), split_seed(self.solver_seed, count)
        return Swapping(backward, fitted, settings.fraction, search.step, self.solver, *seeds)

    @property
    def _logistic(self) -> bool:
        return self.readout.settings.kind == "logistic"

    def _split(self, features: Features) -> tuple[Features, Features | None]:
        if not self.settings.guard:
            return features, None
        share = min(self.settings.held_fraction, _MOST_HELD / features.rows)
        copies = self.readout.copies
        if (count := round(share * (features.rows // copies))) < _LEAST_HELD:
            raise InputError(
                f"Backward correction would be judged on {count} held-out rows, and needs "
                f"{_LEAST_HELD}. Raise correction.held_fraction, or give more rows."
            )
        part = partial(Subset, features.source, count * copies, self.held_seed, copies=copies)
        return Features(part(rest=True), features.maps), Features(part(), features.maps)

    def _start(self, layers: Sequence[Layer], *, planned: bool = False) -> tuple[Weights, ...]:
        weights = []
        for index, layer in list(enumerate(layers))[self.first :]:
            lift, basis = _unit_lift(layer), layer.basis
            assert basis is not None
            if (columns := basis.shape[1]) < LEAST_COLUMNS:
                raise InputError(
                    f"Backward correction needs filters of {LEAST_COLUMNS} directions, so that it "
                    f"can keep half, but layer {index} has {columns}. Raise layers.{index}.rank."
                )
            if isinstance(lift, RandomLift):
                matrix = lift.matrix
            elif planned:
                matrix = placeholder(lift.inputs, lift.width, dtype=basis.dtype)
            else:
                matrix = lift.dense().matrix
            weights.append(Weights(basis, matrix, layer.scale, np.ones(columns, bool)))
        return tuple(weights)


def _unit_lift(layer: Layer) -> RandomLift | StructuredLift:
    """Of a whole row, or of one patch."""
    lift = layer.lift.lift if isinstance(layer.lift, ConvLift) else layer.lift
    assert isinstance(lift, RandomLift | StructuredLift)
    return lift


def _dense(layer: Layer) -> DenseLift:
    lift = _unit_lift(layer)
    return DenseLift(lift.bias, lift.activation, lift.gain)


def _reversible(layer: Layer, x: Field) -> Reversible:
    if layer.after_filter is None:
        return _dense(layer)
    parts, lift = (_dense(layer), x.shape[:-1], layer.after_filter), layer.lift
    if isinstance(lift, ConvLift):
        return Convolving(*parts, lift.patches, lift.pool, lift.patches.table(lift.pool.window))
    return Flattening(*parts)


def _changed(layers: Sequence[Layer], weights: Sequence[Weights]) -> list[Layer]:
    """The last of the layers, with these weights."""
    changed = []
    for layer, own in zip(layers[len(layers) - len(weights) :], weights, strict=True):
        unit = _dense(layer).map(own)
        lift = replace(layer.lift, lift=unit) if isinstance(layer.lift, ConvLift) else unit
        changed.append(replace(layer, projection=Project(own.basis), scale=own.scale, lift=lift))
    return changed


def _maps(layers: Sequence[Layer], weights: Sequence[Weights]) -> tuple[FeatureMap, ...]:
    return sum((layer.maps for layer in _changed(layers, weights)), ())
