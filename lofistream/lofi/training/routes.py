"""The two routes of gradient descent: a pass for each step, or a loop on one worker."""

import math
from bisect import bisect_right
from collections.abc import Generator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from lofistream.arrays.device import array_bytes, to_host
from lofistream.arrays.tile import placeholder
from lofistream.data.epochs import Epochs
from lofistream.data.selection import Window
from lofistream.data.source import Source
from lofistream.data.trees import content_digest
from lofistream.engine import rates
from lofistream.engine.choosing import all_fitting
from lofistream.engine.lanes import Lanes
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import ROUND_SECONDS, Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import BudgetError, InputError
from lofistream.features.network import Network, weights_of
from lofistream.features.updates import Motion, Updater, UpdateRule
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.naming import digest
from lofistream.sums.backpropagation import NetworkGradient, require_finite
from lofistream.sums.stepping import MOST_LOSSES, Steps, TrainingState, loss_span

_LAUNCH_SECONDS = 2e-4  # of a GPU's kernels, for each step of the network
_THREADED_OPERATIONS = 3e7  # in a step; below this, waking threads costs more than they save


class Training:
    """The frozen layers at the bottom are maps of the rows, which a stream can cache."""

    def __init__(self, network: Network, features: Features, settings: TrainingSettings) -> None:
        trained = _trained_layers(network, settings)
        self._settings, self._network = settings, network
        self.batch = settings.batch or features.rows
        self._lower, self.upper = network.split(trained[0])
        _check_rows(network, features, self.batch)
        frozen = tuple(i for i in range(len(self.upper.layers)) if i + trained[0] not in trained)
        values = {field.name: getattr(settings, field.name) for field in fields(UpdateRule)}
        self.rule = replace(UpdateRule(**values), frozen=frozen)
        self._maps, self._source = (*features.maps, *self._lower), features.source
        self._full = self.batch == features.rows
        self._repeats = settings.steps if self._full else min(settings.repeats, settings.steps)
        self._batches = math.ceil(settings.steps / self._repeats)
        self._order: Source = features.source
        if not self._full:
            seed = settings.seed if settings.shuffle else None
            rows = self._batches * self.batch
            self._order = Epochs(self._source, rows, seed, settings.shuffle_rows, settings.strips)

    def name(self, route: str) -> str:
        parts = (self._order.fingerprint(), content_digest((self._maps, self.upper)))
        return f"{route}-{digest(*parts, self._settings.model_dump(mode='json'))}"

    def whole(self, descent: TrainingState) -> Network:
        return to_host(Network((*self._lower, *descent.motion.network.steps)))

    def plan(self, resources: Resources) -> tuple[str, Plan]:
        planners = {"passes": self._plan_passes, "loop": self._plan_loop}
        asked = self._settings.route
        routes = [asked] if asked != "auto" else ["passes"] if self._full else list(planners)
        plans = all_fitting(routes, lambda route: (route, planners[route](resources)))
        try:
            return min(plans, key=lambda each: each[1].estimate.seconds)
        except BudgetError as error:
            held = isinstance(self._order, Epochs) and self._order.buffer_rows
            fix = f" Or set shuffle_rows, to hold fewer than {held:,} rows." if held else ""
            raise BudgetError("Gradient descent", error.args[1] + fix, error.needed) from None

    def passes(
        self, descent: TrainingState, plan: Plan, runner: Runner
    ) -> Generator[TrainingState, None, None]:
        rule, repeats = self.rule, self._repeats
        seconds = plan.estimate.seconds / self._batches
        plan = replace(plan, estimate=replace(plan.estimate, passes=repeats, seconds=seconds))
        while descent.step < rule.steps:
            index = descent.step // repeats
            with Stream(self._batch(index), plan, runner) as stream:
                while descent.step < min((index + 1) * repeats, rule.steps):
                    gradient = NetworkGradient(descent.motion.network, rule.loss, rule.frozen)
                    descent = self._moved(descent, *stream.run_on_device(Pass((gradient,))))
                    yield descent

    def loop(
        self, descent: TrainingState, plan: Plan, runner: Runner
    ) -> Generator[TrainingState, None, None]:
        """Each round is a stretch of steps, from one saved state to the next."""
        lanes = Lanes(Features(self._order, self._maps), plan, runner, plan.lanes)
        ends, repeats = sorted({*self._settings.snapshots, self.rule.steps}), self._repeats
        most = math.ceil(self.rule.steps * ROUND_SECONDS / plan.estimate.seconds)
        each_row = plan.estimate.seconds / plan.rows
        while (step := descent.step) < self.rule.steps:
            stop = min(ends[bisect_right(ends, step)], step + most)
            rows = step // repeats * self.batch, math.ceil(stop / repeats) * self.batch
            work = Pass((Steps(descent, self.rule, stop, self.batch, repeats),))
            runner.progress.locate(f"step {step + 1:,} of {self.rule.steps:,}")
            (sent,) = lanes.round(work, [], [rows], lambda n: runner.progress.advance(n * each_row))
            yield (descent := sent.open(runner.device)[0])
        del lanes
        runner.release()

    def _moved(self, descent: TrainingState, found: tuple[float, list[Any]]) -> TrainingState:
        rate, motion = self.rule.rate_at(descent.step), descent.motion.copy(self.rule)
        updater, losses = Updater(motion, self.rule), descent.losses.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            for index, gradient in enumerate(found[1]):
                updater.move(index, [-rate * array for array in gradient], rate)
        losses[descent.step // loss_span(self.rule.steps)] += found[0]
        return TrainingState(descent.step + 1, require_finite(motion), losses)

    def _batch(self, index: int) -> Features:
        rows = (index * self.batch, (index + 1) * self.batch)
        return Features(self._order if self._full else Window(self._order, *rows), self._maps)

    def _client(self, seconds: float = 0) -> Client:
        """Snapshots are the caller's to hold."""
        size = array_bytes(self.upper) * (2 if self.rule.momentum else 1)
        return Client(held=2 * size + array_bytes(self._network), between=4 * size, seconds=seconds)

    def _plan_passes(self, resources: Resources) -> Plan:
        size, local = array_bytes(self.upper), resources.in_process
        step = 4 * rates.TASK_SECONDS["threads" if local else "cluster"]
        step += 20 * size / rates.CACHING[resources.device] + 2 * size / rates.NETWORK * (not local)
        seconds = self._repeats * step
        if isinstance(self._order, Epochs) and not local:  # workers fill a buffer for each batch
            seconds += self._order.buffer_rows * self._source.fields["x"].nbytes / rates.NETWORK
        work = Pass((NetworkGradient(self.upper, self.rule.loss, self.rule.frozen),))
        plan = plan_passes(
            self._batch(0), [(work, self._repeats)], resources, self._client(seconds)
        )
        each, count = plan.estimate, self._batches
        whole: dict[str, Any] = {
            "operations": count * each.operations,
            "seconds": count * each.seconds,
        }
        return replace(plan, estimate=replace(each, passes=self.rule.steps, **whole))

    def _plan_loop(self, resources: Resources) -> Plan:
        """One lane, whose products have all of a worker's cores if they are large enough."""
        velocities = [weights_of(layer) for layer in self.upper.layers if self.rule.momentum]
        start = TrainingState(0, Motion(self.upper, velocities), placeholder(MOST_LOSSES))
        work = Pass((Steps(start, self.rule, self.rule.steps, self.batch, self._repeats),))
        on_cpu, features = resources.device == "cpu", Features(self._order, self._maps)
        one = replace(resources, workers=1, threads=1 if on_cpu else resources.threads)
        plan = plan_passes(features, [(work, 1)], one, self._client())
        estimate = replace(plan.estimate, passes=math.ceil(plan.rows / self._source.rows))
        large = estimate.operations / self.rule.steps > _THREADED_OPERATIONS
        threads = resources.threads if on_cpu and large else 1
        saved = estimate.operations / rates.CORE_FLOPS * (1 - 1 / (1 + 0.8 * (threads - 1)))
        launches = self.rule.steps * len(self.upper.steps) * _LAUNCH_SECONDS * (not on_cpu)
        estimate = replace(estimate, seconds=estimate.seconds - saved + launches)
        return replace(plan, blas_threads=threads, estimate=estimate)


def _trained_layers(network: Network, settings: TrainingSettings) -> list[int]:
    count = len(network.layers)
    if odd := [index for index in settings.frozen if not -count <= index < count]:
        raise InputError(
            f"frozen: there is no layer {odd[0]}. The network has {count}, counted from 0, of "
            "which the last is the readout."
        )
    trained = sorted(set(range(count)) - {index % count for index in settings.frozen})
    if not trained:
        raise InputError("Every layer is frozen, so there is nothing to train. Free one.")
    if any(layer.activation == "step" for layer in network.layers[trained[0] :]):
        raise InputError(
            'The activation "step" has no gradient. Freeze its layer and all below, or change it.'
        )
    return trained


def _check_rows(network: Network, features: Features, batch: int) -> None:
    if batch > features.rows:
        raise InputError(f"batch is {batch:,}, but there are {features.rows:,} rows. Lower it.")
    given = features.fields
    wanted, outputs = (given.get("target") or given["y"]).width, network.layers[-1].width
    if wanted != outputs:
        raise InputError(f"The network has {outputs} output(s), but each row has {wanted} to fit.")
