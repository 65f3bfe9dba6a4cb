"""A rank and a width that suit the data, chosen from the training rows alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lofistream.arrays.tile import row_bytes
from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner, ThreadRunner
from lofistream.engine.stream import run_once
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.models.model import Intake
from lofistream.lofi.rank.trials import held_losses
from lofistream.lofi.settings import LayerSettings, ReadoutSettings
from lofistream.pipeline.fitting.saved import fit_intake
from lofistream.pipeline.fitting.unsaved import fit_unsaved
from lofistream.pipeline.job import Job
from lofistream.sums.rows import Collect

LEAST_ROWS, _MOST_ROWS = 60, 20_000  # that candidates are compared on
_FOLDS, _ENOUGH_HELD = 4, 250
_LEAST_WIDTH, _MOST_WIDTH, _MOST_RANK = 256, 4096, 256
_SHARED_WORK = 2e9  # operations of a Gram product
_MARGIN = 1.0  # standard errors by which a candidate must beat the first


def suited_width(rows: int) -> int:
    return min(max(rows // 3, _LEAST_WIDTH), _MOST_WIDTH)


def suited_ranks(rows: int, features: int) -> list[int]:
    """Powers of two, up to half of the features; beyond that a filter leaves too little out."""
    most = min(features // 2, 2 * math.isqrt(min(rows, _MOST_ROWS)), _MOST_RANK)
    return [2**power for power in range(1, most.bit_length())]


def suited_resources(source: Source, resources: Resources) -> Resources:
    """One thread for passes of a few milliseconds, which take longer to share than to do."""
    width = max(source.fields["x"].width, suited_width(source.rows))
    small = resources.in_process and source.rows * width**2 < _SHARED_WORK
    return replace(resources, threads=1) if small else resources


def trial_width(rows: int) -> int:
    return min(5 * math.isqrt(rows), 1024)


def best_candidate(job: Job, candidates: Sequence[LayerSettings | None], runner: Runner) -> int:
    """Which layer, or None for no layer, gives ridge the least loss on rows that neither saw.

    The first is kept unless it is clearly beaten.
    """
    x, y = _sample(job.sources["train"], job.pipeline.stream_seed("rows", "sizing"), runner)
    encoded = job.labels.encode(y)
    # Dealt out in the order of their labels, so that each fold has its share of every class.
    shuffled = np.random.default_rng(job.pipeline.stream_seed("rows", "folds")).permutation(len(y))
    order = shuffled[np.argsort(encoded.reshape(len(y), -1)[shuffled, 0], kind="stable")]
    top = max((layer.given_rank for layer in candidates if layer), default=0)
    if not runner.resources.in_process:
        here = replace(runner.resources, workers=1, worker_memory=None, device="cpu")
        runner = ThreadRunner(replace(here, in_process=True), runner.progress)

    losses = []
    for index in range(min(max(round(_ENOUGH_HELD * _FOLDS / len(y)), 1), _FOLDS)):
        held = np.zeros(len(y), bool)
        held[order[index::_FOLDS]] = True
        if np.ptp(encoded[~held], axis=0).any():
            fitted = replace(job, sources={"train": open_data((x[~held], y[~held]))})
            intake, targets = (
                fit_intake(fitted, fitted.train(), runner),
                job.labels.targets(encoded[held]),
            )
            fold = _Fold(fitted, intake, open_data(x[held], y=None), targets, top)
            losses.append([fold.losses(layer, runner) for layer in candidates])
    if not losses:
        return 0
    table = np.concatenate(losses, axis=1)  # [candidate, row]
    gains = table[0] - table
    best = int(gains.mean(axis=1).argmax())
    error = gains[best].std() / math.sqrt(gains.shape[1])
    return best if gains[best].mean() > _MARGIN * error else 0


def _sample(source: Source, seed: int, runner: Runner) -> list[np.ndarray]:
    room = runner.resources.memory // (16 * row_bytes(source.fields))
    if (rows := min(max(room, LEAST_ROWS), _MOST_ROWS)) < source.rows:
        source = Subset(source, rows, seed)
    return run_once(Features(source), Pass((Collect("x"), Collect("y"))), runner, "sampling rows")


@dataclass(frozen=True)
class _Fold:
    job: Job
    intake: Intake
    held: Source
    targets: np.ndarray
    top_rank: int
    solved: list[Filter] = field(default_factory=list)

    def losses(self, layer: LayerSettings | None, runner: Runner) -> np.ndarray:
        """Of each held-out row."""
        if layer and layer.rank:
            layer = layer.model_copy(update={"solve_rank": self.top_rank})
        changes: dict[str, Any] = {"layers": [layer] if layer else [], "readout": ReadoutSettings()}
        job = self.job.with_settings(self.job.pipeline.model_copy(update=changes))
        model = fit_unsaved(job, self.intake, runner, self._solve_once)
        features = Features(self.held, model.scoring_maps())
        (scores,) = run_once(features, Pass((Collect("x"),)), runner)
        return held_losses(scores, self.targets, job.labels)

    def _solve_once(self, solve: Callable[[], Filter]) -> Filter:
        if not self.solved:
            self.solved.append(solve())
        return self.solved[0]
