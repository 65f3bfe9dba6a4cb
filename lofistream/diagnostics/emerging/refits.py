"""Emergence as measured: fit again on nested subsets, and compare with the fit on all the rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import row_bytes
from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.diagnostics.emerging.spiked import FEWEST_ROWS, MEASURES, half_point
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.operators import LayerOperator
from lofistream.diagnostics.samples import gathered, room, some_rows
from lofistream.diagnostics.subject import Subject, layer_task
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.positions import InSlabs, PerPosition, position_count
from lofistream.features.views import View
from lofistream.lofi.layers.task import LayerTask
from lofistream.naming import split_seed
from lofistream.sums.rows import Collect

_LARGEST = 2**17  # of the default sizes
_SETTLED = 0.75  # they end once every direction agrees this well
_HELD_ROWS, _HELD_MAPS = 1024, 64
_TOLERANCE = 3e-3


@dataclass(frozen=True)
class _Refits:
    rows: Features  # what enters the first layer that is fitted again
    earlier: tuple[LayerTask, ...]  # from that layer on
    task: LayerTask
    reference: tuple[FeatureMap, ...]  # the model's own maps for `earlier`
    vectors: np.ndarray
    positional: bool
    held: int
    copies: int
    runner: Runner

    def agreements(self, sizes: list[int], seeds: list[int], *, until_settled: bool) -> np.ndarray:
        """As [size, draw, measure, direction]. Checkpoints hold those that are done."""
        checkpoints, draws = self.runner.checkpoints, len(seeds)
        with checkpoints.within("refits"):
            done = list((checkpoints.recall() or ([], 0))[0])
            while (count := len(done)) < len(sizes) * draws:
                may_end = until_settled and count and not count % draws
                if may_end and np.nanmin(np.mean(done[-draws:], axis=0)) > _SETTLED:
                    break
                with checkpoints.within(f"subset{count}"):
                    done.append(self._agreement(sizes[count // draws], seeds[count % draws]))
                checkpoints.keep(np.array(done), 0)
        return np.reshape(done, (-1, draws, *done[0].shape))

    def _agreement(self, size: int, seed: int) -> np.ndarray:
        """Of one subset's directions with the reference's, as [measure, direction]."""
        source, count = self.rows.source, self.vectors.shape[1]
        features = Features(some_rows(source, size, seed, self.copies), self.rows.maps)
        maps: tuple[FeatureMap, ...] = ()
        for task in self.earlier:
            entering = features.then(*maps)
            terms = LayerOperator(task, entering, self.runner).terms
            with self.runner.checkpoints.within(f"layer{task.index}"):
                maps += _within(task, terms).fit(entering, self.runner).maps
        operator = LayerOperator(self.task, features.then(*maps), self.runner)
        vectors = operator.leading(count, _TOLERANCE).pairs.vectors[:, :count]
        # A kernel has as many features as its subset gave it landmarks.
        overlaps = np.full((count, count), np.nan)
        if vectors.shape == self.vectors.shape:
            overlaps = (self.vectors.T @ vectors) ** 2
        # These have the largest keys, so no subset of this seed has them.
        held = Subset(source, source.rows - self.held, seed, rest=True, copies=self.copies)
        if self.earlier:
            found, own = self._values(held, maps, vectors), self._values(held, self.reference)
        else:
            found, own = np.hsplit(
                self._values(held, (), np.hstack([vectors, self.vectors])), [-count]
            )
        correlation = np.zeros(count)
        correlation[: found.shape[1]] = (found * own[:, : found.shape[1]]).sum(axis=0) ** 2
        return np.array([overlaps.diagonal(), correlation, overlaps.sum(axis=1)])

    def _values(
        self, held: Source, maps: tuple[FeatureMap, ...], vectors: np.ndarray | None = None
    ) -> np.ndarray:
        """Each direction's feature on the held rows, centred and of unit length."""
        features = Features(held, self.rows.maps + maps)
        vectors = self.vectors if vectors is None else vectors
        projection = Project(vectors.astype(features.fields["x"].dtype, order="C"))
        features = features.then(PerPosition(projection) if self.positional else projection)
        (values,) = run_once(features, Pass((Collect("x"),)), self.runner)
        values = values.reshape(-1, vectors.shape[1]).astype(np.float64)
        values -= values.mean(axis=0)
        return values / np.linalg.norm(values, axis=0).clip(np.finfo(float).tiny)


def measure_emergence(
    subject: Subject,
    layer: int | None = None,
    *,
    directions: int = 6,
    sizes: Sequence[int] | None = None,
    draws: int = 10,
    earlier: str = "fixed",
) -> Findings:
    """`earlier` says whether the filters before the layer's stay as fitted, or are "refit" too."""
    model, operator, total = subject.model, subject.operator(layer), subject.source.rows
    index, copies = operator.task.index, subject.copies
    first = subject.layer_index(None) if earlier == "refit" else index
    if first < index and model.correction:
        raise InputError('A backward correction cannot be refitted here. Use earlier="fixed".')
    wide = operator.positions and position_count(operator.features.fields["x"]) >= 16
    held = min(_HELD_MAPS if wide else _HELD_ROWS, total // (4 * copies) * copies)
    chosen = _sizes(sizes, total, held, copies)
    pairs = operator.leading(directions, _TOLERANCE).pairs
    # Draws that hardly overlap need no more rows than this, however many there are.
    pool = subject.sample(draws * (chosen[-1] + held), "pool")
    with _cached(Features(pool, model.maps_before(first)), subject.runner) as rows:
        refits = _Refits(
            rows,
            tuple(layer_task(model, each, subject.code_folder) for each in range(first, index)),
            operator.task,
            sum((each.maps for each in model.layers[first:index]), ()),
            pairs.vectors[:, :directions],
            bool(operator.positions),
            held,
            copies,
            subject.runner,
        )
        seeds = [split_seed(subject.seed, "subset", draw) for draw in range(draws)]
        points = refits.agreements(chosen, seeds, until_settled=sizes is None)
    facts = {"layer": index, "rows": total, "draws": draws, "earlier": earlier}
    return Findings(_summary(points, np.array(chosen[: len(points)]), total), facts)


def _summary(
    points: np.ndarray, sizes: np.ndarray, total: int
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """From the agreement [size, draw, measure, direction]."""
    # A subset differs from the whole that holds it as so many fresh rows differ from the limit.
    independent, draws = sizes / (1 - sizes / total), points.shape[1]
    variables = along("n", n=independent, subset_rows=sizes)
    variables |= along("direction", direction=1 + np.arange(points.shape[-1]))
    for name, values in zip(MEASURES, points.transpose(2, 3, 0, 1), strict=True):
        mean, error = values.mean(axis=2), values.std(axis=2, ddof=1) / np.sqrt(draws)
        halves = [half_point(independent, curve) for curve in mean]
        variables |= along("direction", "n", **{name: mean, f"{name}_error": error})
        variables |= along("direction", **{f"{name}_rows": halves})
    ordered = -np.sort(-points[:, :, 0], axis=-1)
    return variables | along("direction", "n", sorted_overlap=ordered.mean(axis=1).T)


def _sizes(asked: Sequence[int] | None, total: int, held: int, copies: int) -> list[int]:
    if total < 4 * FEWEST_ROWS:
        raise InputError(f"Subsets need at least {4 * FEWEST_ROWS} rows, but there are {total}.")
    if asked is None:
        most = min(total // 2, _LARGEST)
        return [FEWEST_ROWS << power for power in range((most // FEWEST_ROWS).bit_length())]
    if max(asked) > total - held:
        raise InputError(
            f"sizes has {max(asked):,}, but of the {total:,} rows only {total - held:,} are left "
            "after holding some out. Lower it."
        )
    return sorted({max(size // copies, 1) * copies for size in asked})


def _within(task: LayerTask, terms: int) -> LayerTask:
    """With no more directions than so many rows give. The lift keeps the weights of the first."""
    rank = task.settings.rank and min(task.settings.given_rank, terms - 1)
    return task.changed(rank=rank, solve_rank=None, null_draws=0)


@contextmanager
def _cached(features: Features, runner: Runner) -> Iterator[Features]:
    """Every refit reads the same rows, so keep them mapped as far as there is room.

    Lifts that are cheaper unformed stay so.
    """
    maps = features.maps
    for count in range(len(maps), 0, -1) if runner.resources.in_process else ():
        mapped = Features(features.source, maps[:count])
        fits = mapped.rows * row_bytes(mapped.fields) <= room(runner)
        if fits and not isinstance(maps[count - 1], View | InSlabs):
            with gathered(mapped, runner) as rows:
                yield Features(rows, maps[count:])
            return
    yield features
