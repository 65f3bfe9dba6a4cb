"""Opening a folder for its report, and writing the page."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lofistream.data.places import put, reaching_stores
from lofistream.data.writing import output_path
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.lofi.models.model import Model
from lofistream.pipeline.folders.folder import RunFolder, existing_folder
from lofistream.pipeline.reporting.run import ReportedRun
from lofistream.pipeline.reporting.run_page import run_page
from lofistream.pipeline.reporting.settings import ReportSettings
from lofistream.pipeline.studies.opened import Opened, apart, parse_options

if TYPE_CHECKING:
    from lofistream.pipeline.reporting.sweep import ReportedSweep


class _NoRunner(Exception):
    """Takes a refusal of the execution options past the sections, which would print it."""


def report(folder: str | Path, *, out: str | Path | None = None, **options: Any) -> Path:
    """Write one HTML page on the run or sweep in `folder`, and return its path.

    out: the file to write, instead of report.html in the folder.
    baselines, emergence, alignment: add these, each of which trains or refits.
    all_rows: use every row, where the default takes a subset to stay quicker than the fit.
    spectra: numbers of rows at which to draw each spectrum too.
    feature: the column of each filter that the activation maps show.
    allow_code: import the run's own "module:function" code.

    Further keywords (`client=`, `cluster=`, `memory=`) say where to run; see `Execution`.
    """
    return write(folder, out=out, **options)[0]


@reaching_stores()
def write(
    folder: str | Path, *, out: str | Path | None = None, **options: Any
) -> tuple[Path, list[str]]:
    """The page's path, and why anything is missing from it."""
    if out is not None and not str(out).lower().endswith((".html", ".htm")):
        raise InputError(f"--out is the page's own file, so end it with .html, not {str(out)!r}.")
    path = None if out is None else output_path(out)
    with for_report(folder, **options) as found:
        if isinstance(found, ReportedRun):
            page = run_page(found)
        else:
            from lofistream.pipeline.reporting.sweep_page import sweep_page

            page = sweep_page(found)
        put(path := path or found.folder.path / "report.html", page.html())
    return path, list(dict.fromkeys(text for each in page.sections for text in each.absent))


@contextmanager
def for_report(location: str | Path, **options: Any) -> Iterator["ReportedRun | ReportedSweep"]:
    if not isinstance(location, str | os.PathLike):
        raise InputError(
            f"Reports and plots need a run's folder, not a {type(location).__name__}. Give the "
            "folder that was `out=` to `run`. For a model with none, use lofistream.diagnostics."
        )
    asked, options = apart(options, ReportSettings.model_fields)
    settings, (common, execution) = ReportSettings.parse(asked, "report"), parse_options(options)
    with reaching_stores(), ExitStack() as stack:

        @cache
        def runner() -> Runner:
            try:
                return stack.enter_context(execution.runner())
            except InputError as error:
                raise _NoRunner(error) from None

        def examine(folder: RunFolder) -> ReportedRun:
            def open_rows(model: Model) -> Opened:
                return Opened(model, folder, None, common, execution, runner())

            run = ReportedRun(folder, settings, common, open_rows)
            stack.enter_context(run.held)
            return run

        folder = existing_folder(location)
        try:
            if (folder.path / "sweep.json").exists():
                from lofistream.pipeline.reporting.sweep import ReportedSweep  # and xarray with it

                yield ReportedSweep(folder, settings, examine)
            else:
                yield examine(folder)
        except _NoRunner as refusal:
            raise refusal.args[0] from None
