"""A run's scores, beside those of baselines and of twins trained by gradient descent."""

from typing import Any

import numpy as np

from lofistream.display import Display
from lofistream.errors import InputError, suggest
from lofistream.pipeline.figures import training
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.figures.usage import seconds_text
from lofistream.pipeline.reporting import run_plots, tables
from lofistream.pipeline.reporting.examined import Examined
from lofistream.pipeline.reporting.page import Section
from lofistream.pipeline.reporting.settings import TWIN_TABLES

_NOT_FITTING = ("test", "truth")


def scores_section(run: Examined) -> Section:
    section = Section("Scores")
    section.tables += own_scores(run)
    if run.settings.baselines and (scores := section.attempt(method_scores, run)):
        section.tables.append(_baselines_table(run, scores))
        section.draw(baselines, run)
        if "SGD" in scores:
            section.draw(race, run)
    elif "test" in run.result and not run.settings.baselines:
        section.remarks.append("Add --baselines for ridge, random features and gradient descent.")
    if run.result.get("correction", {}).get("held_rows"):
        section.draw(run_plots.correction, run)
    return section


def own_scores(run: Examined) -> list[Display]:
    scores = {r: run.result[r] for r in ("train", "test") if "mse" in run.result.get(r, {})}
    return [tables.scores_table(scores, "This model")] * bool(scores)


def alignment_section(run: Examined) -> Section:
    section = Section(
        "Alignment",
        "Twins of the same widths are trained by gradient descent. The gain is how far the "
        "correlation of their features with LoFi's has risen since the start.",
    )
    for method in TWIN_TABLES if run.settings.alignment else ():
        section.draw(alignment, run, method)
    return section


def measure_of(run: Examined) -> str:
    return "error" if "error" in run.result["test"] else "mse"


def method_scores(run: Examined) -> dict[str, dict[str, float]]:
    """The test scores and the seconds of this model, and of each baseline that applies."""
    if "test" not in run.result:
        raise InputError("Baselines need a finished run with test scores. Give it data.test.")
    keys = [key for key in ("error", "mse") if key in run.result["test"]]
    scores = {training.OURS: {key: run.result["test"][key] for key in keys}}
    scores[training.OURS]["seconds"] = _fit_seconds(run)
    for method in run.settings.methods:
        found = run.baseline(method)
        if np.isfinite(found["mse"].item()):
            scores[method] = {key: found[key].item() for key in (*keys, "seconds")}
    return scores


def baselines(run: Examined) -> Plot:
    scores = method_scores(run)
    measure = measure_of(run)
    return training.baselines_plot({m: each[measure] for m, each in scores.items()}, measure)


def race(run: Examined) -> Plot:
    if "test" not in run.result:
        raise InputError("Baselines need a finished run with test scores. Give it data.test.")
    if not np.isfinite((found := run.baseline("SGD"))["mse"].item()):
        raise InputError(f"SGD: {found['note'].item()}")
    measure = measure_of(run)
    seconds, curve = found["curve_seconds"][0], found[f"curve_{measure}"][0]
    shown, ours = (
        np.isfinite(curve) & (seconds > 0),
        (_fit_seconds(run), run.result["test"][measure]),
    )
    plot = training.race_plot(seconds[shown], curve[shown], ours, measure)
    search = found["search_seconds"].item()
    return plot.noting(*[f"Choosing SGD's rate took {seconds_text(search)} more."] * (search > 0))


def alignment(run: Examined, method: str) -> Plot:
    if method not in TWIN_TABLES:
        raise InputError(f"There is no twin {method!r}. {suggest(method, TWIN_TABLES)}")
    return training.alignment_plot(run.alignment(method), method)


def _fit_seconds(run: Examined) -> float:
    steps = [step.seconds for step in run.steps if step.name not in _NOT_FITTING]
    return float(np.nansum(steps)) or run.result["seconds"]


def _baselines_table(run: Examined, scores: dict[str, Any]) -> Display:
    notes = ((method, run.baseline(method)["note"].item()) for method in run.settings.methods)
    shown = tables.scores_table(scores, "On the test rows, beside the baselines")
    return Display(
        shown.title, shown.table, [f"{method}: {note}" for method, note in notes if note]
    )
