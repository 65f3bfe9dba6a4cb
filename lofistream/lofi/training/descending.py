"""Gradient descent on a network, with snapshots, from checkpoint to checkpoint."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lofistream.arrays.device import to_device
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.features.network import Network
from lofistream.features.updates import Motion
from lofistream.lofi.training.routes import Training
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.sums.backpropagation import Diverged
from lofistream.sums.stepping import TrainingState, loss_span
from lofistream.user_code import UserFunction

Observe = Callable[[Network], Any]


@dataclass(frozen=True)
class Trained:
    network: Network
    snapshots: dict[int, Any]  # what was observed after each of the chosen steps
    seconds: dict[int, float]  # of training up to each of those, and to the end
    losses: np.ndarray  # the batches' own, before their steps, averaged over each `span` steps
    span: int
    route: str
    passes: int  # over a batch, or on the loop over all the rows


@dataclass(frozen=True)
class _State:
    descent: TrainingState
    snapshots: dict[int, Any]
    seconds: dict[int, float]
    elapsed: float

    def renamed(self, activations: dict[Any, Any]) -> "_State":
        """A checkpoint holds the names of the user's own activations, and not their code."""

        def swapped(value: Any) -> Any:
            if not isinstance(value, Network):
                return value
            return value.with_layers(
                replace(layer, activation=activations.get(layer.activation, layer.activation))
                for layer in value.layers
            )

        motion = replace(self.descent.motion, network=swapped(self.descent.motion.network))
        snapshots = {step: swapped(value) for step, value in self.snapshots.items()}
        return replace(self, descent=replace(self.descent, motion=motion), snapshots=snapshots)


def plan_training(
    network: Network, features: Features, settings: TrainingSettings, resources: Resources
) -> tuple[str, Plan]:
    """The faster route, with an estimate for all the steps. No row is read."""
    return Training(network, features, settings).plan(resources)


def train_network(
    network: Network,
    features: Features,
    settings: TrainingSettings,
    runner: Runner,
    observe: Observe = lambda network: network,
    label: str = "training",
) -> Trained:
    """Fit the "target" of `features`, or else their y. `observe` sees each snapshot on the host."""
    training, checkpoints = Training(network, features, settings), runner.checkpoints
    route, plan = training.plan(runner.resources)
    runner.progress.step(label, plan.estimate.seconds)
    wanted, rule = set(settings.snapshots), training.rule
    activations = (layer.activation for layer in network.layers)
    names = {code: code.reference for code in activations if isinstance(code, UserFunction)}

    def reached(state: _State, descent: TrainingState, seconds: float) -> _State:
        state, step = replace(state, descent=descent, elapsed=state.elapsed + seconds), descent.step
        if step in wanted:
            state.snapshots[step] = observe(training.whole(descent))
        if step in wanted or step == rule.steps:
            state.seconds[step] = state.elapsed
        return state

    with checkpoints.within(training.name(route) if checkpoints.scope else ""):
        if recalled := checkpoints.recall():
            state = recalled[0].renamed({name: code for code, name in names.items()})
            state = replace(state, descent=_placed(state.descent, runner))
            runner.progress.note(f"{label}: resuming after {state.descent.step:,} steps")
            runner.progress.skip(plan.estimate.seconds * state.descent.step / rule.steps)
        else:
            start = TrainingState.starting(Motion.starting(training.upper, rule), rule.steps)
            state = reached(_State(start, {}, {}, 0.0), _placed(start, runner), 0.0)
        advance = training.loop if route == "loop" else training.passes
        with closing(advance(state.descent, plan, runner)) as descents:
            clock = time.monotonic()
            try:
                for descent in descents:
                    state = reached(state, descent, time.monotonic() - clock)
                    clock = time.monotonic()
                    checkpoints.keep(state.renamed(names) if names else state, 0)
            except Diverged:
                raise diverged(state.descent.step, settings.rate) from None
    span, losses = loss_span(rule.steps), state.descent.losses
    losses = losses / np.minimum(span, rule.steps - span * np.arange(len(losses)))
    final = training.whole(state.descent)
    return Trained(final, state.snapshots, state.seconds, losses, span, route, plan.estimate.passes)


def diverged(step: int, rate: float) -> Diverged:
    return Diverged(
        f"Gradient descent diverged{f' after step {step:,}' if step else ''} at rate = {rate:.3g}. "
        "Lower the rate, add a warmup, or standardize the data."
    )


def _placed(descent: TrainingState, runner: Runner) -> TrainingState:
    return replace(descent, motion=to_device(descent.motion, runner.device))
