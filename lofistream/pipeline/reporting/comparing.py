"""A run's scores, beside those of baselines and of twins trained by gradient descent."""

from dataclasses import replace

import numpy as np

from lofistream.display import Display
from lofistream.errors import InputError, suggest
from lofistream.pipeline.figures import training
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.figures.usage import seconds_text
from lofistream.pipeline.reporting import run_plots, tables
from lofistream.pipeline.reporting.page import Section
from lofistream.pipeline.reporting.run import ReportedRun
from lofistream.pipeline.reporting.settings import TWIN_TABLES
from lofistream.pipeline.studies.baselines import fit_seconds

# When a layer trains, the correlations of all above it jump too, which would hide the staircase.
_MEASURES = {"layer-wise GD": "overlap", "SGD": "gain"}


def scores_section(run: ReportedRun) -> Section:
    section = Section("Scores")
    section.tables += own_scores(run)
    if run.settings.baselines and (scores := section.attempt(method_scores, run)):
        title = "On the test rows, beside the baselines"
        found = {method: section.attempt(run.baseline, method) for method in run.settings.methods}
        notes = [
            f"{m}: {each['note'].item()}"
            for m, each in found.items()
            if each and each["note"].item()
        ]
        section.tables.append(replace(tables.scores_table(scores, title), notes=notes))
        section.draw(baselines, run)
        if "SGD" in scores:
            section.draw(race, run)
    elif "test" in run.result and not run.settings.baselines:
        section.remarks.append("Add --baselines for ridge, random features and gradient descent.")
    if run.result.get("correction", {}).get("held_rows"):
        section.draw(run_plots.correction, run)
    return section


def own_scores(run: ReportedRun) -> list[Display]:
    scores = {r: run.result[r] for r in ("train", "test") if "mse" in run.result.get(r, {})}
    return [tables.scores_table(scores, "This model")] * bool(scores)


def alignment_section(run: ReportedRun) -> Section:
    section = Section(
        "Alignment",
        "Twins of the same widths are trained by gradient descent. Layer by layer, their weights "
        "are compared with the filter of their own input; under SGD, their features with LoFi's.",
    )
    for method in TWIN_TABLES if run.settings.alignment else ():
        section.draw(alignment, run, method)
    return section


def measure_of(run: ReportedRun) -> str:
    if "test" not in run.result:
        raise InputError("Baselines need a finished run with test scores. Give it data.test.")
    return "error" if "error" in run.result["test"] else "mse"


def method_scores(run: ReportedRun) -> dict[str, dict[str, float]]:
    """The test scores and the seconds of this model, and of each baseline that applies."""
    keys = list(dict.fromkeys([measure_of(run), "mse"]))
    scores = {training.OURS: {key: run.result["test"][key] for key in keys}}
    scores[training.OURS]["seconds"] = fit_seconds(run.folder)
    refusals = []
    for method in run.settings.methods:
        try:
            scores[method] = {key: run.baseline(method)[key].item() for key in (*keys, "seconds")}
        except InputError as error:
            refusals.append(error)
    if len(scores) == 1:
        raise refusals[0]
    return scores


def baselines(run: ReportedRun) -> Plot:
    scores = method_scores(run)
    measure = measure_of(run)
    return training.baselines_plot({m: each[measure] for m, each in scores.items()}, measure)


def race(run: ReportedRun) -> Plot:
    measure, found = measure_of(run), run.baseline("SGD")
    seconds, curve = found["curve_seconds"][0], found[f"curve_{measure}"][0]
    shown, ours = (
        np.isfinite(curve) & (seconds > 0),
        (fit_seconds(run.folder), run.result["test"][measure]),
    )
    plot = training.race_plot(seconds[shown], curve[shown], ours, measure)
    search = found["search_seconds"].item()
    return plot.noting(*[f"Choosing SGD's rate took {seconds_text(search)} more."] * (search > 0))


def alignment(run: ReportedRun, method: str, measure: str | None = None) -> Plot:
    if method not in TWIN_TABLES:
        raise InputError(f"There is no twin {method!r}. {suggest(method, TWIN_TABLES)}")
    if measure not in (None, *training.ALIGNMENTS):
        raise InputError(
            f"There is no measure {measure!r}. {suggest(measure, training.ALIGNMENTS)}"
        )
    found = run.alignment(method)
    usual = _MEASURES[method] if np.isfinite(found[_MEASURES[method]]).any() else "gain"
    return training.alignment_plot(found, method, measure or usual)
