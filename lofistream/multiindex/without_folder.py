"""Fitting an estimator by a plain call, with no run folder."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lofistream.data.generators.base import Generated
from lofistream.data.generators.link import Link, as_link
from lofistream.data.labels import Encoded, Labels
from lofistream.data.places import absolute
from lofistream.data.source import Source
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import LofiWarning
from lofistream.features.affine import Cast, working_dtype
from lofistream.lofi.labelling import read_labels, target_variance
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.readouts.readout import Readout
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.settings import ReadoutSettings, SolverSettings
from lofistream.multiindex.estimator import (
    EstimatorTask,
    Recovery,
    Setup,
    as_columns,
    hidden_basis,
    nearest_basis,
)
from lofistream.multiindex.kinds import settings_type
from lofistream.multiindex.message_passing.row_state import temporary_folder
from lofistream.multiindex.model import RecoveredModel, describe_recovery
from lofistream.multiindex.truth import known_basis, known_link
from lofistream.naming import split_seed
from lofistream.settings import Natural, Settings


class _Options(Settings):
    """The keywords that every call takes, apart from those of `Execution`."""

    x: str = "x"
    y: str = "y"
    absent: Literal["error", "fill"] = "error"
    task: Literal["auto", "regression", "classification"] = "auto"
    precision: Literal["auto", "float32", "float64"] = "auto"
    seed: Natural = 0
    solver: SolverSettings = SolverSettings()
    readout: ReadoutSettings | None = None


def estimate(
    data: Any,
    settings: Mapping[str, Any],
    caller: str,
    *,
    link: Link | str | None = None,
    truth: Any = None,
    adapt: Callable[[Any], EstimatorTask] = lambda task: task,
    **options: Any,
) -> RecoveredModel:
    """`settings` is an [estimator] table, which `options` may add to.

    `truth` is U [feature, direction]. Generated rows and stores bring their own, and their link.
    `adapt` gives the task what a table cannot hold, such as an array.
    """
    where = Execution(**_taken(options, [field.name for field in fields(Execution)]))
    if isinstance(options.get("readout"), str):
        options["readout"] = {"kind": options["readout"]}
    asked = _Options.parse(_taken(options, _Options.model_fields), caller)
    kind = settings_type(settings["kind"])
    if isinstance(link, str) and "link" in kind.model_fields:  # so that rank= and the like apply
        options["link"], link = link, None
    chosen = kind.parse({**settings, **options}, caller)
    opened = isinstance(data, Source)
    source = data if opened else open_data(data, asked.x, asked.y, absent=asked.absent)
    x, seed = source.fields["x"], partial(split_seed, asked.seed)
    stored = isinstance(data, str | Path) and (asked.x, asked.y) == ("x", "y")
    location = absolute(data) if stored else None
    teacher = known_basis(source, location) if truth is None else _given_basis(truth, x.width)
    made, assumed = known_link(source, location), None if link is None else as_link(link)
    first = Cast(working_dtype(x.dtype, asked.precision).name)

    with where.runner(source.device) as runner:
        labels = _labels(source, asked.task, runner)
        reading = asked.readout or ReadoutSettings()
        if "kind" not in reading.model_fields_set:
            wanted = asked.readout or chosen.own_readout
            reading = reading.model_copy(
                update={"kind": chosen.default_readout if wanted else "none"}
            )
        readout = ReadoutTask(reading, labels, seed("solver", "readout"))
        own, after = (readout, None) if chosen.own_readout else (None, readout)
        if reading.kind == "none":
            own = after = None
        setup = Setup(labels, seed, asked.solver, own, Path(), made or assumed, lambda: teacher)
        generated = bool(made) or isinstance(source, Generated)
        setup = replace(setup, generated=generated, gaussian=bool(made), assumed=assumed)
        task = adapt(chosen.task(setup))
        features = Features(Encoded(source, labels), (first,))
        steps = task.plan(features, runner.resources).values()
        runner.progress.expect(sum(plan.estimate.seconds for _, plan in steps))
        # Without a readout it is of no use, and generated labels cost as much as a pass.
        variance = target_variance(features.source, labels, runner) if own or after else 1.0
        with temporary_folder(where.scratch) as folder:
            recovery, fitted = runner.drive(partial(_fit, task, features, after, folder))

    intake = Intake(asked.x, x.shape, first, labels, variance, source.schema)
    model = RecoveredModel(intake, (), fitted, recovery=recovery)
    doubts = [*recovery.doubts, *filter(None, [fitted and fitted.doubt()])]
    train = {"rows": source.rows} | ({"mse": fitted.train_mse} if fitted else {})
    model.result.update(task=labels.task, train=train, warnings=doubts)
    model.result.update(describe_recovery(model, task, teacher, source.rows))
    for text in doubts:
        warnings.warn(text, LofiWarning, stacklevel=3)
    return model


def _fit(
    task: EstimatorTask,
    features: Features,
    readout: ReadoutTask | None,
    scratch: Path,
    runner: Runner,
) -> tuple[Recovery, Readout | None]:
    recovery = task.fit(features, runner, scratch)
    if not readout:
        return recovery, recovery.readout
    return recovery, readout.fit(features.then(*recovery.maps), runner)


def _taken(options: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _labels(source: Source, task: str, runner: Runner) -> Labels:
    if isinstance(source, Generated):
        declared = Labels(source.fields["y"].shape, source.recipe.classes)
        if task in ("auto", declared.task):
            return declared
    return read_labels(source, task, (), runner)


def _given_basis(truth: Any, width: int) -> np.ndarray:
    basis = hidden_basis(truth)
    return nearest_basis(as_columns(truth, width, "truth")) if basis is None else basis
