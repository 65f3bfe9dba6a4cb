"""Deciding what the labels mean, and what weights they give."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lofistream.data.labels import Label, Labels
from lofistream.data.source import Source
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError, some_of, suggest
from lofistream.features.weights import Weigh
from lofistream.lofi.outputs import Targets
from lofistream.sums.rows import Distinct
from lofistream.sums.spread import Columns, Spread
from lofistream.user_code import UserFunction

MOST_CLASSES = 1000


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


def target_variance(encoded: Source, labels: Labels, runner: Runner) -> float:
    """Of the rows that are trained on: a subset can have a constant label too."""
    work = Pass((Spread("target"),), (Targets(labels),))
    (targets,) = run_once(Features(encoded.only("y")), work, runner)
    if not targets.variance.any():
        raise constant_label(labels.decode(targets.mean[None]).tolist()[0])
    return float(targets.variance.mean())


def label_spread(source: Source, runner: Runner, weigh: Weigh = Weigh()) -> Columns:
    """The mean and variance of the weights; by default, of the labels themselves."""
    return run_once(Features(source.only("y"), (weigh,)), Pass((Spread("w"),)), runner)[0]


def fit_weights(
    source: Source, transform: str | UserFunction, center: bool, runner: Runner
) -> Weigh:
    """The map from one label a row to weights, centred after the transform."""
    weigh = Weigh(transform)
    if transform == "tanh":
        labels = label_spread(source, runner)
        deviation = math.sqrt(labels.variance[0]) or 1.0
        weigh = Weigh(transform, float(labels.mean[0]), deviation)
    if center:
        weigh = replace(weigh, offset=float(label_spread(source, runner, weigh).mean[0]))
    return weigh
