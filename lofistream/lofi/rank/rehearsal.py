"""A rehearsal: the network fitted without some rows, which then judge it.

They choose each rank that is "auto", and show which directions of a deeper layer are real. The
model itself is still fitted on every row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.rank.noise import LEVEL
from lofistream.lofi.rank.replication import most_held, plan_replication, replication
from lofistream.lofi.rank.trials import Trials
from lofistream.naming import split_seed

LEAST_EXAMPLES = 40
HELD_SHARE = 0.25
_SHARE_OF_LOSS, _SHARE_OF_RANGE, _STANDARD_ERRORS = 0.02, 0.1, 2
_EXAMPLES_A_RANK = 16  # with fewer, a rank is chosen only if it is clearly better
_LEAST_TOP, _MOST_RANK, _TRIAL_ROWS = 32, 256, 20_000
_MOST_HERMITE_RANK = {2: 128, 3: 32}  # so that the lift has under 10,000 features


# A layer, and the p-values of its eigenvectors on the held-out rows.
Rehearsed = tuple[Layer, np.ndarray]
# Runs the fit that it is given for a layer, or returns what an earlier one left.
Keep = Callable[[int, Callable[[], Rehearsed]], Rehearsed]


def top_rank(task: LayerTask, features: Features) -> int:
    """The highest rank that "auto" tries on these features."""
    settings = task.settings
    top = _MOST_HERMITE_RANK[settings.degree] if settings.lift == "hermite" else _MOST_RANK
    examples = features.rows // task.copies
    fourth = 2 ** examples.bit_length() // 8  # rounded down to a power of two
    top = min(top, max(fourth, min(_LEAST_TOP, examples // 2), 1))
    return min(settings.solve_rank or top, task.most_rank(features))


def chosen_rank(ranks: Sequence[int], losses: np.ndarray, examples: int) -> int:
    """Of the ranks that so many `examples` afford, the highest whose loss is nearly the least.

    `losses` is [rank, held-out example]. A trial has fewer rows and a narrower lift than the layer
    will, and both favour low ranks. The draw of its lift alone moves a loss by a percent or two.
    """
    means, tried = losses.mean(axis=1), np.array(ranks)
    excess = losses - losses[means.argmin()]
    by_draw = min(_SHARE_OF_LOSS * means.min(), _SHARE_OF_RANGE * np.ptp(means))
    by_chance = _STANDARD_ERRORS * excess.std(axis=1) / math.sqrt(losses.shape[1])
    by_chance[tried > max(math.sqrt(examples), _LEAST_TOP)] = 0  # noise alone lifts no rank far
    near = tried[excess.mean(axis=1) <= np.maximum(by_draw, by_chance)]
    afforded = near[near <= max(examples // _EXAMPLES_A_RANK, _LEAST_TOP)]
    return int(afforded[-1]) if afforded.size else ranks[means.argmin()]


@dataclass(frozen=True)
class Rehearsal:
    tasks: Sequence[LayerTask]
    train: Source  # with encoded labels
    begin: Callable[[Source], tuple[FeatureMap, ...]]  # fits the maps before the first layer
    share: float = HELD_SHARE
    keep: Keep = lambda _, fit: fit()
    _done: list[Rehearsed] = field(default_factory=list)

    @property
    def possible(self) -> bool:
        return self._examples >= LEAST_EXAMPLES

    def rehearsed(self, index: int, runner: Runner) -> Rehearsed:
        """Layers are fitted when first needed."""
        for task in self.tasks[len(self._done) : index + 1]:
            with runner.checkpoints.within(f"rehearsal-{task.index}"):
                self._done.append(self.keep(task.index, partial(self._fit, task, runner)))
        return self._done[index]

    def plans(self, last: int, resources: Resources) -> dict[str, tuple[str, Plan]]:
        """For the forecast of the layers up to `last`, by name, with "auto" at its top rank."""
        steps, maps = {}, self._first_maps
        for task in self.tasks[: last + 1]:
            fitted, held = (Features(rows, maps) for rows in self._split)
            solving, name = self._solving(task, fitted), f"layer {task.index}"
            layer = solving.planned(fitted.fields["x"], fitted.rows)
            if solving.reads_rows:
                route, plan = solving.plan(fitted, resources)
                steps[f"{name} rehearsal"] = route.name if route else "", plan
            if rank := solving.settings.given_rank:
                steps[f"{name} held-out"] = "", plan_replication(task, held, rank, resources)
            if task.settings.rank == "auto":
                assert layer.basis is not None
                trials = _trials(task, _ranks(rank, min(rank, 3)), layer.basis.shape[1] - rank)
                sample = self._sample(fitted, layer, _TRIAL_ROWS)
                steps[f"{name} ranks"] = "", trials.plan(sample, resources)
            maps += layer.maps
        return steps

    def _fit(self, task: LayerTask, runner: Runner) -> Rehearsed:
        maps = sum((layer.maps for layer, _ in self._done), self._first_maps)
        fitted, held = (Features(rows, maps) for rows in self._split)
        solving = self._solving(task, fitted)
        runner.progress.enter(f"layer {task.index} rehearsal")
        runner.progress.step(f"layer {task.index}: rehearsing on {fitted.rows:,} rows")
        if task.settings.rank != "auto":
            layer = solving.fit(fitted, runner)
            return layer, _replication(task, held, layer, runner)

        widest = solving.changed(refine=0).fit_filter(fitted, runner)
        found, basis = widest.filter, widest.basis
        assert found
        assert basis is not None
        p_values = _replication(task, held, widest, runner)
        real = int((np.maximum.accumulate(p_values) <= LEVEL).sum())
        top = max(min(solving.settings.given_rank, found.pairs.numerical_rank), 1)
        ranks = _ranks(top, min(real, top))
        runner.progress.enter(f"layer {task.index} ranks")
        runner.progress.step(f"layer {task.index}: trying {len(ranks)} ranks")
        linear = max(found.linear.shape[1], task.settings.linear)  # or an eigenvector in its place
        trials = _trials(task, ranks, linear, basis.shape[1])
        scored = trials.most_scored(held.rows)
        projected = self._sample(fitted, widest, _TRIAL_ROWS), self._sample(held, widest, scored)
        losses = trials.losses(*projected, runner)
        chosen = task.like(widest).at_rank(chosen_rank(ranks, losses, fitted.rows // task.copies))
        runner.progress.enter(f"layer {task.index} rehearsal")
        with runner.checkpoints.within("chosen"):
            layer = chosen.fit(fitted, runner, remember=lambda _: found)
        table = np.stack([ranks, losses.mean(axis=1)])
        return replace(layer, rank_losses=table), p_values

    @staticmethod
    def _solving(task: LayerTask, fitted: Features) -> LayerTask:
        """At a rank that the fewer rows allow."""
        if task.settings.rank == "auto":
            return task.at_rank(top_rank(task, fitted))
        if not (rank := task.settings.given_rank):
            return task
        return task.changed(rank=min(rank, task.most_rank(fitted)), solve_rank=None)

    def _sample(self, features: Features, layer: Layer, most: int) -> Features:
        """Some of the rows, through the layer's projection."""
        first, rows = self.tasks[0], features.source
        if rows.rows > most:
            seed = split_seed(first.held_seed, "trials")
            rows = Subset(rows, most, seed, copies=first.copies)
        return Features(rows, (*features.maps, *_projection(layer)))

    @property
    def _examples(self) -> int:
        return self.train.rows // self.tasks[0].copies

    @cached_property
    def _first_maps(self) -> tuple[FeatureMap, ...]:
        return self.begin(self._split[0])

    @cached_property
    def _split(self) -> tuple[Source, Source]:
        first, examples = self.tasks[0], self._examples
        if not self.possible:
            raise InputError(
                f"Testing a deeper layer holds rows out, so it needs at least {LEAST_EXAMPLES} "
                f"training rows, but there are {examples}. Keep null_draws to the first filter."
            )
        held = int(self.share * examples)
        if self.share <= HELD_SHARE:  # a larger share is asked for to make the fit cheaper
            held = min(held, most_held(first.labels.outputs))
        how = (self.train, held * first.copies, split_seed(first.held_seed, "rehearsal"))
        return Subset(*how, rest=True, copies=first.copies), Subset(*how, copies=first.copies)


def _ranks(top: int, real: int) -> list[int]:
    """Powers of two, and the count of directions that hold on the held-out rows."""
    return sorted({top, real or top, *(2**power for power in range(top.bit_length()))})


def _trials(task: LayerTask, ranks: list[int], linear: int, most: float = math.inf) -> Trials:
    return Trials(task, tuple(int(min(rank + linear, most)) for rank in ranks))


def _projection(layer: Layer) -> tuple[FeatureMap, ...]:
    stages = layer.stages()
    return stages.get("unpooled", stages["projected"])


def _replication(task: LayerTask, held: Features, layer: Layer, runner: Runner) -> np.ndarray:
    if not (layer.filter and layer.filter.pairs.values.size):
        return np.ones(0)
    runner.progress.enter(f"layer {task.index} held-out")
    return replication(task.like(layer), held, layer.filter.pairs.vectors, runner, task.copies)
