"""Choosing a layer's rank before it is fitted, and testing its directions afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.rank.noise import DRAWS, NoiseTask
from lofistream.lofi.rank.rehearsal import Rehearsal, top_rank
from lofistream.lofi.rank.replication import weighted_squares
from lofistream.naming import split_seed
from lofistream.sums.quotients import WeightedPowers

# What a quick test may take at the planner's rates: a share of the layer's own time.
_QUICK_SHARE, _QUICK_SECONDS = 0.35, 0.25
_AMPLE_MEMORY = 2**36
REFITTED = "Each direction also had to hold on rows left out of a refit."


@dataclass(frozen=True)
class Vetting:
    """For the layers of one network, in order."""

    rehearsal: Rehearsal
    fitted_input: bool = False  # whether the first layer's input depends on the labels

    def is_deep(self, task: LayerTask) -> bool:
        """Whether the layer's input, or its weights, were fitted to the labels."""
        earlier = self.rehearsal.tasks[: task.index]
        fitted = self.fitted_input or task.settings.weights == "learned"
        return fitted or any(each.settings.rank is not None for each in earlier)

    def rehearses(self, task: LayerTask) -> bool:
        settings = task.settings
        chooses = settings.rank == "auto" and self.rehearsal.possible
        return chooses or (bool(settings.null_draws) and self.is_deep(task))

    def rehearsal_plans(self, resources: Resources) -> dict[str, tuple[str, Plan]]:
        needing = [task.index for task in self.rehearsal.tasks if self.rehearses(task)]
        return self.rehearsal.plans(needing[-1], resources) if needing else {}

    def fit(
        self,
        task: LayerTask,
        features: Features,
        runner: Runner,
        fit: Callable[[LayerTask], Layer],
    ) -> Layer:
        """`fit` fits a layer whose rank is known."""
        if not is_tested(task):
            return fit(task)
        held, losses = None, None
        if self.rehearses(task):
            rehearsed, held = self.rehearsal.rehearsed(task.index, runner)
            runner.progress.enter(f"layer {task.index}")
            if (losses := rehearsed.rank_losses) is not None:
                rank = task.like(rehearsed).settings.given_rank
                task = task.at_rank(min(rank, task.most_rank(features)))
        layer = fit(task := widest(task, features))
        if held is None and self.is_deep(task):  # too few rows to hold any out
            return layer
        assert layer.filter
        runner.progress.enter(f"layer {task.index} noise")
        found = beyond_noise(task.like(layer), features, layer.filter, runner, self.is_deep(task))
        if held is not None and self.is_deep(task):
            found = found.confirmed(held, REFITTED)
        return replace(layer, filter=layer.filter.tested(found), rank_losses=losses)


def is_tested(task: LayerTask) -> bool:
    return task.settings.rank == "auto" or bool(task.settings.null_draws)


def widest(task: LayerTask, features: Features) -> LayerTask:
    """With "auto" at the highest rank that it can take."""
    return task.at_rank(top_rank(task, features)) if task.settings.rank == "auto" else task


def plan_noise(task: LayerTask, features: Features, resources: Resources) -> Plan:
    noise, streamed = _noise(task, features, resources)
    return noise.plan(streamed, task.settings.given_rank + 1, resources, task.contrasts)


def beyond_noise(
    task: LayerTask, features: Features, found: Filter, runner: Runner, deep: bool
) -> Significance:
    """The filter's eigenvalues against null labels: on all rows if the layer has `null_draws`,
    and otherwise on a sample. A `deep` layer has yet to be confirmed on other rows."""
    settings = task.settings
    runner.progress.step(f"layer {task.index}: finding the noise edge from null labels")
    noise, streamed = _noise(task, features, runner.resources)
    noise = replace(noise, tensor_cores=found.tensor_cores)
    weigh, contrasts = task.weighing(features, runner)
    deflated = found.linear if settings.deflate else None
    with runner.checkpoints.within("noise"):
        values, vectors = found.pairs.values, found.pairs.vectors
        test = noise.test(streamed, weigh, values, vectors, runner, contrasts, deflated)
        if deep or not test.count or test.rows == features.rows:
            return test
        weighing = task.changed(center=True).weighing(features, runner)
        squares = weighted_squares(task, features, vectors, *weighing)
        return _with_unsampled_rows(test, squares, task.copies, runner)


def _with_unsampled_rows(
    test: Significance, squares: Features, copies: int, runner: Runner
) -> Significance:
    """A few huge rows make an eigenvalue of their own, which nulls on a sample may never see.

    An eigenvalue is a sum of one term an example. It must clear the edge without its largest terms,
    which their 4-norm bounds, and stand out from what those terms give under random signs.
    """
    (powers,) = run_once(squares, Pass((WeightedPowers(),)), runner)
    examples, mean = squares.rows / copies, powers[1, 0]

    def norm(order: int) -> np.ndarray:
        """Of the terms ‖w‖ (q − Ê q) / n: centred weights cancel the mean of the square q."""
        parts = (
            math.comb(order, j) * powers[j, order // 2] * (-mean) ** (order - j)
            for j in range(order + 1)
        )
        return (examples * np.maximum(sum(parts), 0)) ** (1 / order) / examples

    # Nearly the length that a normal vector passes at 5%, over its usual one.
    deviations = 1 + 0.96 / math.sqrt(squares.fields["w"].width)
    return test.raised(np.maximum(test.edges + norm(4), deviations * norm(2)))


def _noise(task: LayerTask, features: Features, resources: Resources) -> tuple[NoiseTask, Features]:
    settings, (streamed, positions) = task.settings, task.streamed(features)
    seed = split_seed(task.solver_seed, "null")
    noise = NoiseTask(settings.null_draws or DRAWS, settings.order, seed, task.copies, positions)
    noise = replace(noise, flips=settings.weights != "learned")
    if settings.null_draws:
        return noise, streamed
    # Costed on one roomy worker, so that a job's budget and workers do not change its sample.
    on_device = _AMPLE_MEMORY * (resources.device == "cuda")
    alone = Resources(1, 1, _AMPLE_MEMORY, device=resources.device, device_memory=on_device)
    own = task.changed(refine=0).plan(features, alone)[1].estimate.seconds
    seconds = max(_QUICK_SHARE * own, _QUICK_SECONDS)
    return noise.within(seconds, streamed, settings.given_rank, alone, task.contrasts), streamed
