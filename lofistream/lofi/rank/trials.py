"""Trying a filter's ranks under a narrow lift and ridge, and scoring them on held-out rows.

The filters of all ranks are the leading columns of one basis, so three passes serve them all.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from lofistream.arrays.device import namespace, to_host
from lofistream.arrays.tile import Field
from lofistream.data.labels import Labels
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.features.logistic import logistic_loss
from lofistream.features.positions import Pool
from lofistream.features.views import fuse
from lofistream.linalg.inverses import rough_inverse
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.outputs import Scores, Targets
from lofistream.lofi.rank.replication import most_held
from lofistream.lofi.whitening import fit_whitening, whitening_statistic
from lofistream.sums.positions import OverPositions, OverSlabs
from lofistream.sums.rows import Collect
from lofistream.sums.spread import Covariance, Scatter

_WIDTH, _CHANNELS, _LEAST_WIDTH = 1024, 256, 128
PENALTIES = np.logspace(-3, 1.5, 10)  # times the Gram matrix's mean eigenvalue
_TEMPERATURES = np.geomspace(1, 64, 13).tolist()


def held_losses(scores: np.ndarray, targets: np.ndarray, labels: Labels) -> np.ndarray:
    """The loss of a ridge readout on each row."""
    if not labels.classes:
        return ((scores - targets) ** 2).mean(axis=1)
    # Squared error would punish a score for being far on the right side of a boundary.
    scores, targets = scores.astype(np.float32), targets.astype(np.float32)

    @cache
    def losses(index: int) -> np.ndarray:
        return logistic_loss(_TEMPERATURES[index] * scores, targets)[0].astype(np.float64)

    def rises_after(index: int) -> bool:
        return bool(losses(index + 1).sum() >= losses(index).sum())

    # The loss is convex in the temperature.
    return losses(bisect_left(range(len(_TEMPERATURES) - 1), True, key=rises_after))


@dataclass(frozen=True)
class Trials:
    """Of the layer of `task`. Its features here have been projected on the widest filter."""

    task: LayerTask
    columns: tuple[int, ...]  # that each candidate keeps

    def most_scored(self, rows: int) -> int:
        """Of so many rows, those whose scores at every penalty can be held."""
        return min(rows, most_held(self.task.labels.outputs * len(PENALTIES)) * self.task.copies)

    def plan(self, projected: Features, resources: Resources) -> Plan:
        x, trial = projected.fields["x"], self._trial(projected)
        layers = [
            trial.changed(rank=count, linear=False).planned(x, projected.rows)
            for count in self.columns
        ]
        grams = self._grams([self._maps(layer, x) for layer in layers], x)
        width = trace_maps(self._maps(layers[-1], x), {"x": x})[0]["x"].width
        work, between = len(layers) * len(PENALTIES) * width**3 / 2, 24 * width**2
        paths = len(layers) * len(PENALTIES) * self.task.labels.outputs
        between += 8 * paths * (2 * self.most_scored(projected.rows) + width)
        client = Client(0, between, rates.solver_seconds(work, len(layers), resources.device))
        return plan_passes(projected, [(self._scales(trial, x), 1), (grams, 1)], resources, client)

    def losses(self, fitted: Features, held: Features, runner: Runner) -> np.ndarray:
        """The losses on `held`, as [candidate, example], with readouts from `fitted`."""
        x, trial, labels = fitted.fields["x"], self._trial(fitted), self.task.labels
        with Stream(fitted, self.plan(fitted, runner.resources), runner) as stream:
            summaries = stream.run(self._scales(trial, x))
            networks = []
            for count, (summary,) in zip(self.columns, summaries, strict=True):
                whitening, scale = fit_whitening(trial.settings.whiten, summary, x.dtype)
                layer = Layer(None, _leading(count, x), whitening, scale, None)
                networks.append(
                    self._maps(trial.lifting.added(layer, count, x.dtype, trial.geometry(x)), x)
                )
            sums = stream.run_on_device(self._grams(networks, x))
        readouts = [self._ridge(scatter, x.dtype) for (scatter,) in sums]
        del sums
        scoring = [
            OverSlabs((Collect("x"),), (*maps, readout))
            for maps, readout in zip(networks, readouts, strict=True)
        ]
        work = Pass((Collect("target"), *scoring), (Targets(labels),))
        targets, *scores = run_once(held, work, runner)
        # Each takes its best penalty. GCV is erratic on features that were fitted to the labels.
        paths = (np.split(path, len(PENALTIES), axis=1) for (path,) in scores)
        best = [min((held_losses(s, targets, labels) for s in p), key=np.sum) for p in paths]
        return np.reshape(best, (len(best), -1, self.task.copies)).mean(axis=2)

    def _trial(self, projected: Features) -> LayerTask:
        """The layer with a narrow lift. One that has no random lift is given ReLU features."""
        task, settings = self.task, self.task.settings
        width = min(max(projected.rows, _LEAST_WIDTH), _WIDTH)
        if settings.lift == "conv":
            return task.changed(width=min(settings.width or 0, _CHANNELS))
        if settings.lifts and settings.lift != "hermite":
            return task.changed(lift="random", width=min(settings.width or width, width))
        task = replace(task, activation="relu").changed(lift="random", width=width, bias=0.5)
        if task.geometry(projected.fields["x"]):
            return task.changed(lift="conv", kernel_size=1, width=_CHANNELS)
        return task

    def _scales(self, trial: LayerTask, x: Field) -> Pass:
        summing, geometry = (whitening_statistic(trial.settings.whiten),), trial.geometry(x)
        statistics: list[Statistic[Any]] = []
        for count in self.columns:
            layer = Layer(None, _leading(count, x), (), 1.0, None)
            if geometry:
                maps = geometry.placed(layer).maps
                statistics.append(OverPositions(summing, maps, math.prod(geometry.sides)))
            else:
                statistics.append(OverSlabs(summing, layer.maps))
        return Pass(tuple(statistics))

    @staticmethod
    def _maps(layer: Layer, x: Field) -> tuple[FeatureMap, ...]:
        """A map of positions is averaged over a coarse grid, so that ridge stays small."""
        *sides, channels = trace_maps(layer.maps, {"x": x})[0]["x"].shape
        if math.prod(sides) * channels <= _WIDTH:
            return fuse(layer.maps)
        cells = int((_WIDTH // channels) ** (1 / len(sides)))
        window = tuple(max(side // cells, 1) + (cells < side < 2 * cells) for side in sides)
        return fuse((*layer.maps, Pool(window, "mean")))

    def _grams(self, networks: list[tuple[FeatureMap, ...]], x: Field) -> Pass:
        summing = (Covariance(("x", "target"), x.dtype.name),)
        return Pass(
            tuple(OverSlabs(summing, maps) for maps in networks), (Targets(self.task.labels),)
        )

    def _ridge(self, scatter: Scatter, dtype: np.dtype) -> Scores:
        """The scores at every penalty, side by side."""
        width = len(scatter.mean) - self.task.labels.outputs
        gram, cross = scatter.matrix[:width, :width], scatter.matrix[:width, width:]
        unit = float(gram.trace()) / width or 1.0
        # At this width threads gain little, and on a busy machine take ten times as long.
        with client_threads(0):
            path = [rough_inverse(gram, a * unit, dtype)(cross) for a in PENALTIES.tolist()]
        coefficients = namespace(gram).concatenate(path, axis=1)
        mean, coefficients = to_host((scatter.mean, coefficients.astype(dtype)))
        return Scores(mean[:width].astype(dtype), coefficients, np.tile(mean[width:], len(path)))


def _leading(count: int, x: Field) -> Project:
    return Project(np.eye(x.shape[-1], count, dtype=x.dtype))
