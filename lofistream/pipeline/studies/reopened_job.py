"""The job of an earlier run, from its folder alone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lofistream.engine.runner import Runner
from lofistream.errors import InputError, some_of
from lofistream.pipeline.cleaning import drop_bad_rows
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.job import Job, make_job, open_sources
from lofistream.pipeline.settings import Pipeline

_RECIPE_CODE = ("link", "sampler", "denoiser")


def reopen_job(folder: RunFolder, runner: Runner, *, allow_code: bool = False) -> Job:
    """Raises unless the training rows are still the very ones that were fitted.

    Test rows that are gone or have changed are left out, and the job's `doubts` say only that.
    """
    run = folder.read("run.json")
    if not (settings := folder.read("result.json").get("settings") or run.get("settings")):
        raise InputError(
            f"The run in {folder.path} has not recorded its settings. Finish it first."
        )
    refuse_code(settings, allow_code=allow_code)
    if not (began := run.get("inputs", {}).get("intake", {}).get("the training data")):
        raise InputError(
            f"{folder.path / 'run.json'} is missing or damaged. Run the command again."
        )
    settings = settings | {"data": stored_data(settings)}
    pipeline, home = Pipeline.parse(settings, str(folder.path)), code_folder(folder)
    # The stored task is resolved, but a table's fingerprint depends on whether it was given.
    for task in ("auto", pipeline.data.task):
        try:
            job = _with_any_test(_changed(pipeline, task=task), home, run, runner)
        except (InputError, OSError) as error:
            refusal = f"The training data cannot be opened. {error}"
            continue
        if job.train().fingerprint() == began:
            return job
        refusal = (
            f"The training data, {some_of(job.train().locations()) or 'from a generator'}, has "
            "changed or been rewritten since the run. Run the pipeline again."
        )
    raise InputError(refusal)


def stored_data(settings: dict[str, Any]) -> dict[str, Any]:
    """The [data] of a run's `settings`. One that does not record `stratify` was split uniformly."""
    return {"stratify": False, **settings["data"]}


def refuse_code(settings: dict[str, Any], *, allow_code: bool) -> None:
    """Making a job of these settings would import any code that they name."""
    if (code := sorted(set(_code_in(settings)))) and not allow_code:
        raise InputError(
            f"This run uses the code {some_of(map(repr, code))}. If you trust it, give "
            "--allow-code (allow_code=True in Python)."
        )


def code_folder(folder: RunFolder) -> Path:
    """Where the run looked for the user's own functions, if that is still there."""
    home = Path(folder.read("run.json").get("folder", "."))
    return home if home.is_dir() else Path()


def _with_any_test(pipeline: Pipeline, home: Path, run: dict[str, Any], runner: Runner) -> Job:
    try:
        job = _job(pipeline, home, runner)
        now = job.sources["test"].fingerprint() if "test" in job.sources else None
        if run.get("test", now) == now:
            return replace(job, doubts=())
        lost = "They have changed since the run."
    except (InputError, OSError) as error:
        job, lost = _job(_changed(pipeline, test=None, test_rows=None), home, runner), str(error)
    doubt = f"The test rows cannot be used. {lost}"
    return replace(job, sources={"train": job.sources["train"]}, doubts=(doubt,))


def _changed(pipeline: Pipeline, **data: Any) -> Pipeline:
    return pipeline.model_copy(update={"data": pipeline.data.model_copy(update=data)})


def _job(pipeline: Pipeline, home: Path, runner: Runner) -> Job:
    job = make_job(pipeline, home, open_sources(pipeline, home, runner), runner)
    if not pipeline.data.drops_rows:
        return job
    clean = {role: drop_bad_rows(source, "x", runner) for role, source in job.sources.items()}
    return replace(job, sources=clean)


def _code_in(node: Any, *, in_data: bool = False) -> Iterator[str]:
    """Each "module:function" of the settings. Under `data`, other text is the user's own names."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from _code_in(value, in_data=in_data or key == "data")
        elif isinstance(value, str) and ":" in value and (key in _RECIPE_CODE or not in_data):
            yield value
