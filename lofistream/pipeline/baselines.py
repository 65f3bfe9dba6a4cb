"""The public call for baselines. docs/gradient-descent.md says what each is."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import xarray
from pydantic import Field

from lofistream.data.places import reaching_stores
from lofistream.data.writing import output_path
from lofistream.engine.execution import Execution
from lofistream.engine.runner import Runner
from lofistream.errors import InputError, suggest
from lofistream.lofi.model import Model
from lofistream.pipeline.comparing import METHODS, Comparison
from lofistream.pipeline.examining import labelled_rows, parse_options
from lofistream.pipeline.files import Draft, read_pipeline
from lofistream.pipeline.folder import RunFolder, existing_folder, is_run_folder
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.reopening import refuse_code, reopen_job
from lofistream.pipeline.running import checked_job
from lofistream.pipeline.settings import Pipeline
from lofistream.settings import Count, Settings


class _Asked(Settings):
    rows: list[Annotated[Count, Field(ge=2)]] = Field(default=[])
    sgd: dict[str, Any] = Field(default={})
    layerwise: dict[str, Any] = Field(default={})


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
    given = {
        "rows": [rows] if isinstance(rows, Integral) else rows,
        "sgd": sgd,
        "layerwise": layerwise,
    }
    asked, methods = (
        _Asked.parse(given, "baselines"),
        [methods] if isinstance(methods, str) else methods,
    )
    for method in methods or [None]:
        if str(method).lower() not in names:
            raise InputError(f"There is no method {method!r}. {suggest(method, METHODS)}")
    with ExitStack() as stack:
        runner = stack.enter_context(execution.runner())
        rows_given = {
            role: own for role, own in (("train", data), ("test", test)) if own is not None
        }
        job, run = _open_job(
            pipeline, set, rows_given, execution, runner, allow_code=common.allow_code
        )
        if out is None:
            out = stack.enter_context(_scratch_folder(execution))
        finished = run if run and run.read("result.json") else None
        comparison = Comparison(job, runner, output_path(out), finished, asked.sgd, asked.layerwise)
        chosen = dict.fromkeys(names[method.lower()] for method in methods)
        return comparison.table(list(chosen), asked.rows).dataset()


def _open_job(
    given: Any,
    changes: Mapping[str, Any],
    rows: dict[str, Any],
    execution: Execution,
    runner: Runner,
    *,
    allow_code: bool,
) -> tuple[Job, RunFolder | None]:
    """With the run's folder, if that is what was given."""
    if isinstance(model := getattr(given, "model_", given), Model):
        refuse_code(stored := model.result.get("settings", {}), allow_code=allow_code)
        if "layers" not in stored:
            raise InputError("This model holds no pipeline. Give the one that it was trained from.")
        if len(rows) == 1 or not (rows or stored["data"]["train"]):
            raise InputError("Give this model's training rows as data=, and other rows as test=.")
        unset = dict.fromkeys(("test", "test_rows", "test_fraction", "rows"))
        data = stored["data"] | (unset | {"train": {"source": "the given rows"}} if rows else {})
        draft = Draft(stored | {"data": data}, Path(), "The model's settings")
    elif rows or not isinstance(given, str | os.PathLike | Pipeline):
        raise InputError("Give a pipeline or a run's folder, or a fitted model with any data.")
    elif not isinstance(given, Pipeline) and is_run_folder(output_path(os.fspath(given))):
        if changes:
            raise InputError("set changes a pipeline, but this is a run. Give its pipeline.")
        return reopen_job(run := existing_folder(str(given)), runner, allow_code=allow_code), run
    else:
        draft = read_pipeline(given)
    settings = draft.settings(changes)
    sources = {role: labelled_rows(model, each, execution) for role, each in rows.items()}
    sources = sources or open_sources(settings, draft.folder, runner)
    return checked_job(make_job(settings, draft.folder, sources, runner), runner), None


def _scratch_folder(execution: Execution) -> TemporaryDirectory[str]:
    if execution.scratch:
        Path(execution.scratch).mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix="lofistream-", dir=execution.scratch)
