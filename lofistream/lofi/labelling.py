"""Deciding what the labels mean, and what weights they give."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lofistream.data.labels import Label, Labels
from lofistream.data.source import Source
from lofistream.data.trees import content_digest
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError, some_of, suggest
from lofistream.features.weights import Transform, Weigh
from lofistream.lofi.outputs import Targets
from lofistream.sums.classes import ClassShares
from lofistream.sums.contrasts import ClassContrasts, Contrasts
from lofistream.sums.rows import Distinct
from lofistream.sums.spread import Columns, Covariance, Spread

MOST_CLASSES = 1000
# A combination of standardised labels with less variance is rounding error, in float32 at least.
_LEAST_VARIANCE = 1e-10
_SUMS: WeakKeyDictionary[Source, dict[Any, Any]] = WeakKeyDictionary()


def distinct_labels(source: Source, runner: Runner) -> list[Label]:
    """The sorted label values; one more than MOST_CLASSES of them means that there are more."""
    return run_once(Features(source.only("y")), Pass((Distinct(MOST_CLASSES + 1),)), runner)[0]


def read_labels(source: Source, task: str, positive: Sequence[Label], runner: Runner) -> Labels:
    """Text, booleans, two-valued numbers and a few integers are classes, unless `task` says."""
    field, values = source.fields["y"], distinct_labels(source, runner)
    text, few = field.dtype.kind in "UTS", len(values) <= MOST_CLASSES
    if len(values) == 1:
        raise constant_label(values[0])
    if task == "auto":
        counted = field.width == 1 and (len(values) == 2 or (field.dtype.kind in "iu" and few))
        task = "classification" if text or positive or counted else "regression"
    if task == "regression":
        if text or positive:
            cause = "the labels are text" if text else "data.positive is set"
            raise InputError(f'data.task is "regression", but {cause}. Remove data.task.')
        return Labels(field.shape)
    if field.width > 1:
        raise InputError(
            f"Classes need one label a row, but y has {field.width}. Store the class itself."
        )
    if not few:
        raise InputError(
            f"y has more than {MOST_CLASSES:,} distinct values, the limit for classes."
        )
    for name in positive:
        if name not in values:
            raise InputError(
                f"data.positive: no row has the label {name!r}. {suggest(name, values)}"
            )
    chosen = tuple(value for value in values if value in positive)
    if len(chosen) == len(values):
        raise InputError(
            "data.positive lists every class, so the label is constant. Leave some out."
        )
    return Labels(field.shape, tuple(values), chosen)


def check_test_labels(source: Source, labels: Labels, runner: Runner) -> None:
    field, values = source.fields["y"], distinct_labels(source, runner)
    if field.width != math.prod(labels.shape) or (not labels.classes and field.dtype.kind in "UTS"):
        raise InputError(
            f"The test labels ({field.dtype}, {field.width} a row) are not of the training labels' "
            "kind. Store both in the same way."
        )
    if labels.classes and (unseen := [value for value in values if value not in labels.classes]):
        raise InputError(
            f"The test set has labels that the training set lacks: {some_of(map(repr, unseen))}. "
            + suggest(unseen[0], labels.classes)
        )


def constant_label(value: object) -> InputError:
    return InputError(
        f"The label is constant: every training row has {value!r}, so there is nothing to learn. "
        "Check data.y and data.rows."
    )


def target_spread(encoded: Source, labels: Labels, runner: Runner) -> Columns:
    if labels.classes and not labels.binary:
        shares = _summed(encoded, Pass((ClassShares(labels.outputs),)), runner)
        return Columns(encoded.rows, shares, shares * (1 - shares))
    return _summed(encoded, Pass((Spread("target"),), (Targets(labels),)), runner)


def target_variance(encoded: Source, labels: Labels, runner: Runner) -> float:
    """Of the rows that are trained on: a subset can have a constant label too."""
    targets = target_spread(encoded, labels, runner)
    if not targets.variance.any():
        raise constant_label(labels.decode(targets.mean[None]).tolist()[0])
    return float(targets.variance.mean())


def label_spread(source: Source, runner: Runner, weigh: Weigh = Weigh()) -> Columns:
    """The mean and variance of the weights; by default, of the labels themselves."""
    return _summed(source, Pass((Spread("w"),), (weigh,)), runner)


def fit_weights(source: Source, transform: Transform, center: bool, runner: Runner) -> Weigh:
    """The map from labels to weights, centred after the transform."""
    if transform == "learned":
        raise InputError('Only a filter can learn its weights. Give weights="raw" or "tanh" here.')
    weigh = Weigh(transform)
    if transform == "tanh":
        labels = label_spread(source, runner)
        deviation = np.sqrt(np.where(labels.variance > 0, labels.variance, 1))
        weigh = Weigh(transform, _each(labels.mean), _each(deviation))
    if center:
        weigh = replace(weigh, offset=_each(label_spread(source, runner, weigh).mean))
    return weigh


def planned_contrasts(labels: Labels, center: bool) -> Contrasts | None:
    """As many as there can be. One label, or two classes, need none."""
    count = labels.outputs
    if count == 1:
        return None
    if labels.classes:
        return ClassContrasts(count, np.full(count, 1 / count), center)
    return Contrasts(count)


def fit_contrasts(
    encoded: Source, labels: Labels, transform: Transform, center: bool, runner: Runner
) -> tuple[Weigh, Contrasts | None]:
    """A filter's weights. Those of vector labels are whitened, so that no unit or class leads."""
    if labels.outputs == 1:
        return fit_weights(encoded, transform, center, runner), None
    if labels.classes:
        shares = target_spread(encoded, labels, runner).mean
        return Weigh(), ClassContrasts(len(shares), shares, center)
    weigh = fit_weights(encoded, transform, center, runner)
    scatter = _summed(encoded, Pass((Covariance(("w",), "float64"),), (weigh,)), runner)
    moment = scatter.matrix / scatter.rows + np.outer(scatter.mean, scatter.mean) * (not center)
    sizes = np.sqrt(moment.diagonal().clip(0))
    if not sizes.any():
        raise InputError("The weights are the same in every row. Choose other `weights`.")
    gains = 1 / np.where(sizes > 0, sizes, np.inf)
    values, vectors = np.linalg.eigh(moment * np.outer(gains, gains))
    kept = values > _LEAST_VARIANCE
    mixing = gains[:, None] * vectors[:, kept] / np.sqrt(values[kept])
    return replace(weigh, mixing=mixing), Contrasts(mixing.shape[1])


def _summed(source: Source, work: Pass, runner: Runner) -> Any:
    """Once for each source: every layer asks again, and generated labels cost as much as rows."""
    resources, known = runner.resources, _SUMS.setdefault(source, {})
    key = content_digest(work), resources.workers, resources.threads, resources.device
    if key not in known:
        (known[key],) = run_once(Features(source.only("y")), work, runner)
    return known[key]


def _each(values: np.ndarray) -> np.ndarray | float:
    return values if len(values) > 1 else float(values[0])
