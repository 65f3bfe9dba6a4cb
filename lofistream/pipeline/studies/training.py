"""The public calls of gradient descent. docs/methods/gradient-descent.md has their methods.

`model` is a fitted model or estimator, or a run's folder. `data` is a store or a file, an xarray
Dataset, or a pair (x, y); a folder needs none, and then gives the run's own rows. Further keywords
are `allow_code`, and those of `Execution` (`client=`, `cluster=`, `memory=`).
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import xarray
from pydantic import Field

from lofistream.data.labels import Encoded
from lofistream.data.places import is_url, reaching_stores
from lofistream.data.source import Source
from lofistream.data.writing import output_path
from lofistream.diagnostics.aligning import Aligner, twin_alignment
from lofistream.diagnostics.findings import Findings
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.errors import InputError, suggest
from lofistream.lofi.models.model import Model
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.lofi.training.task import Start, TrainedModel, TrainingTask
from lofistream.pipeline.studies.baselines import METHODS, TWINS, Comparison
from lofistream.pipeline.studies.given_job import given_job
from lofistream.pipeline.studies.opened import Opened, apart, opened, parse_options
from lofistream.settings import Count, Settings

_TRAINING_KEYS = (*Start.model_fields, *TrainingSettings.model_fields)


class _Asked(Settings):
    stage: Literal["lifted", "filtered"] = "lifted"
    rows: list[Annotated[Count, Field(ge=2)]] = Field(default=[])
    sgd: dict[str, Any] = Field(default={})
    layerwise: dict[str, Any] = Field(default={})


def train(
    model: Any,
    data: Any = None,
    *,
    test: Any = None,
    checkpoints: str | Path | None = None,
    **options: Any,
) -> TrainedModel:
    """A new model, by gradient descent.

    start: "fitted", from the model's own weights; "random", for ordinary SGD on a network of its
        widths; or "vanishing", for that network trained one layer at a time from small weights.
    steps, batch, rate, schedule, frozen, snapshots, ...: see the docs. Without a rate, one is
        chosen by short trials on the training rows.
    test: rows to score, into `result["test"]`.
    checkpoints: a folder, through which the same call resumes; by default a run's own.
    """
    asked, where = apart(options, _TRAINING_KEYS)
    with opened(model, data, where) as given:
        source = given.subject().source
        scored: Source | None = None
        if test is not None:
            scored = Encoded(given.rows(test), given.model.intake.labels)
        elif data is None:
            scored = given.job.test()
        task = TrainingTask.of(given.model, source.rows, asked, "train")
        home = output_path(checkpoints) if checkpoints else None
        trained = given.resumed(partial(task.fit, source), source, "train", asked, home=home)
        if scored:
            trained.result["test"] = trained.evaluate(scored, given.runner)
    return trained


def alignment(
    model: Any, other: Any, data: Any = None, *, stage: str = "lifted", **options: Any
) -> xarray.Dataset:
    """How alike the model's features and another network's are, as [layer, step].

    Returns `frobenius` and its `gain` since the first step; the mean squared `canonical`
    correlation and its `chance` level; and the `overlap` of a layer's weights with a filter.

    other: "layer-wise GD" or "SGD", to train such a twin with any settings of `train`; a model,
        or one with snapshots; or an outside network's features of the same rows, as an array or a
        store. A dict of models or features gives one for each step.
    stage: the model's features in the Frobenius norm: "lifted" or "filtered".
    """
    stage, (asked, where) = (
        _Asked.parse({"stage": stage}, "alignment").stage,
        apart(options, _TRAINING_KEYS),
    )
    names = {name.lower(): name for name in TWINS}
    twin = names.get(other.lower()) if isinstance(other, str) else None
    if isinstance(other, str) and not (twin or is_url(other) or Path(other).expanduser().exists()):
        raise InputError(f"There is no twin or store {other!r}. {suggest(other, TWINS)}")
    if asked and not twin:
        raise InputError(f'{next(iter(asked))} is for training a twin: "layer-wise GD" or "SGD".')
    with opened(model, data, where) as given:
        if twin:
            return align_twin(given, twin, asked, stage).dataset()
        source = given.subject().source
        aligner, steps = Aligner(given.model, source, given.runner, stage), _by_step(other)
        seen = {
            step: aligner.with_model(each)
            if isinstance(each, Model)
            else aligner.with_features(open_data(each, "x", None))
            for step, each in steps.items()
        }
        last = steps[max(steps)]
        filters = aligner.filters_on(last, source) if isinstance(last, Model) else {}
        return aligner.findings(seen, filters).dataset()


@reaching_stores()
def baselines(
    pipeline: Any,
    methods: Any = METHODS,
    *,
    data: Any = None,
    test: Any = None,
    rows: Any = (),
    sgd: Mapping[str, Any] = {},
    layerwise: Mapping[str, Any] = {},
    set: Mapping[str, Any] = {},
    out: str | Path | None = None,
    **options: Any,
) -> xarray.Dataset:
    """Test `mse`, `error` and training `seconds` [learner, rows] of a pipeline and baselines.

    pipeline: a pipeline or its file, with any overrides in `set`; a run's folder; or a fitted
        model or estimator, which may be given other training `data` and `test` rows.
    methods: some of "LoFi", "ridge", "random features", "layer-wise GD" and "SGD".
    rows: sizes of nested subsets of the training rows; by default the pipeline's own.
    sgd, layerwise: settings of `train` for those two.
    out: a folder that keeps finished entries, and resumes the others.
    """
    (common, execution), names = parse_options(options), {m.lower(): m for m in METHODS}
    sizes = [rows] if isinstance(rows, Integral) else rows
    asked = _Asked.parse({"rows": sizes, "sgd": sgd, "layerwise": layerwise}, "baselines")
    several = isinstance(methods, Iterable) and not isinstance(methods, str)
    methods = (list(methods) or [None]) if several else [methods]
    for method in methods:
        if str(method).lower() not in names:
            raise InputError(f"There is no method {method!r}. {suggest(method, METHODS)}")
    with ExitStack() as stack:
        runner = stack.enter_context(execution.runner())
        rows_given = {
            role: own for role, own in (("train", data), ("test", test)) if own is not None
        }
        job, run = given_job(
            pipeline, set, rows_given, execution, runner, allow_code=common.allow_code
        )
        if out is None:
            out = stack.enter_context(_scratch_folder(execution))
        finished = run if run and run.read("result.json") else None
        comparison = Comparison(job, runner, output_path(out), finished, asked.sgd, asked.layerwise)
        chosen = dict.fromkeys(names[method.lower()] for method in methods)
        return comparison.table(list(chosen), asked.rows).dataset()


def align_twin(given: Opened, twin: str, asked: dict[str, Any], stage: str = "lifted") -> Findings:
    """Train one of TWINS with the settings `asked`, and compare it with the model on the way."""
    source = given.subject().source
    task = TrainingTask.of(given.model, source.rows, {"start": TWINS[twin]} | asked, "alignment")
    follow = partial(twin_alignment, task, source, stage=stage)
    return given.resumed(follow, source, twin, stage, asked)


def _by_step(other: Any) -> dict[int, Any]:
    if isinstance(other, TrainedModel):
        return other.snapshots or {0: other}
    if not isinstance(other, Mapping) or "source" in other:
        return {0: getattr(other, "model_", other)}
    if not (other and all(isinstance(step, Integral) for step in other)):
        raise InputError("A dict of features or models needs step numbers as its keys.")
    return {int(step): getattr(each, "model_", each) for step, each in other.items()}


def _scratch_folder(execution: Execution) -> TemporaryDirectory[str]:
    if execution.scratch:
        Path(execution.scratch).mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix="lofistream-", dir=execution.scratch)
