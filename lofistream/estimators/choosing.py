"""A rank and a width that suit the data, chosen from the training rows alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.linalg import qr

from lofistream.arrays.tile import Tile, row_bytes
from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner, ThreadRunner
from lofistream.engine.stream import run_once
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.rank.trials import held_losses
from lofistream.lofi.settings import LayerSettings, ReadoutSettings
from lofistream.pipeline.fitting.saved import fit_intake
from lofistream.pipeline.fitting.unsaved import fit_unsaved
from lofistream.pipeline.job import Job
from lofistream.pipeline.settings import Pipeline
from lofistream.sums.rows import Collect

_LEAST_ROWS, _MOST_ROWS = 60, 20_000  # that candidates are compared on
_FOLDS, _ENOUGH_HELD = 4, 250
_LEAST_WIDTH, _MOST_WIDTH, _MOST_RANK = 256, 4096, 256
_SHARED_WORK = 2e9  # operations of a Gram product
_MARGIN = 1.0  # standard errors by which a candidate must beat the first


def suited_width(rows: int) -> int:
    return min(max(rows // 3, _LEAST_WIDTH), _MOST_WIDTH)


def _suited_ranks(rows: int, features: int) -> list[int]:
    """Powers of two, up to half of the features; beyond that a filter leaves too little out."""
    most = min(features // 2, 2 * math.isqrt(min(rows, _MOST_ROWS)), _MOST_RANK)
    return [2**power for power in range(1, most.bit_length())]


def suited_resources(source: Source, resources: Resources) -> Resources:
    """One thread for passes of a few milliseconds, which take longer to share than to do."""
    width = max(source.fields["x"].width, suited_width(source.rows))
    small = resources.in_process and source.rows * width**2 < _SHARED_WORK
    return replace(resources, threads=1) if small else resources


def open_networks(
    source: Source, rank: Any, width: Any, lift: dict[str, Any], *, reads_out: bool
) -> list[list[dict[str, Any]]]:
    """The networks that a rank or a width of "auto" leaves open, the simplest first."""
    rows, features = source.rows, source.fields["x"].width
    lift = lift | {"width": suited_width(rows) if width == "auto" else width}
    if rank != "auto":
        return [[{"rank": rank, **lift}] if (rank, width) != (None, None) else []]
    ranks = [*_suited_ranks(rows, features), None if width else min(features, rows)]
    if rows < _LEAST_ROWS:
        return [[{"rank": ranks[-1], **lift}]]
    linear = width == "auto" and reads_out
    return [[]] * linear + [[{"rank": each, **lift}] for each in ranks]


def best_pipeline(job: Job, pipelines: Sequence[Pipeline], runner: Runner) -> Pipeline:
    """Of pipelines with at most one layer, each judged under a narrow lift."""
    if len(pipelines) == 1:
        return pipelines[0]
    width = min(5 * math.isqrt(job.sources["train"].rows), 1024)

    def narrowed(layer: LayerSettings) -> LayerSettings:
        # A transformer's filtered features are judged by what a lift can make of them.
        lifts = layer.width or not job.readout
        return layer.model_copy(update={"width": lifts and min(layer.width or width, width)})

    layers = [narrowed(each.layers[0]) if each.layers else None for each in pipelines]
    return pipelines[_best_candidate(job, layers, runner)]


def _best_candidate(job: Job, candidates: Sequence[LayerSettings | None], runner: Runner) -> int:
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
    if x[0].size > 2 * len(x):
        job, x = _in_row_span(job, x, y, runner)

    losses = []
    for index in range(min(max(round(_ENOUGH_HELD * _FOLDS / len(y)), 1), _FOLDS)):
        held = np.zeros(len(y), bool)
        held[order[index::_FOLDS]] = True
        if np.ptp(encoded[~held], axis=0).any():
            fitted = replace(job, sources={"train": open_data((x[~held], y[~held]))})
            intake = fit_intake(fitted, fitted.train(), runner)
            targets = job.labels.targets(encoded[held])
            fold = _Fold(fitted, intake, open_data(x[held], y=None), targets, top)
            losses.append([fold.losses(layer, runner) for layer in candidates])
    if not losses:
        return 0
    table = np.concatenate(losses, axis=1)  # [candidate, row]
    gains = table[0] - table
    best = int(gains.mean(axis=1).argmax())
    error = gains[best].std() / math.sqrt(gains.shape[1])
    return best if gains[best].mean() > _MARGIN * error else 0


def _in_row_span(job: Job, x: np.ndarray, y: np.ndarray, runner: Runner) -> tuple[Job, np.ndarray]:
    """A few wide rows, standardised and rotated into as many columns. No candidate can tell: a
    filter, a Gaussian lift and ridge all see only the rows' inner products."""
    job = replace(job, sources={"train": open_data((x, y))})
    z = fit_intake(job, job.train(), runner).first_map(Tile(0, {"x": x})).flat()
    data = job.pipeline.data.model_copy(update={"standardize": False})
    job = replace(job, pipeline=job.pipeline.model_copy(update={"data": data}))
    with client_threads(4 * len(z) * z.size):
        return job, qr(z.T, mode="r", check_finite=False)[0][: len(z)].T


def _sample(source: Source, seed: int, runner: Runner) -> list[np.ndarray]:
    room = runner.resources.memory // (16 * row_bytes(source.fields))
    if (rows := min(max(room, _LEAST_ROWS), _MOST_ROWS)) < source.rows:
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
