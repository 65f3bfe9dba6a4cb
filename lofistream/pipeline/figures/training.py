"""Plots of scores beside baselines, and of whatever moves from step to step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lofistream.diagnostics.findings import Findings
from lofistream.errors import InputError
from lofistream.pipeline.figures.canvas import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    ORANGE,
    PALE,
    Plot,
    counted,
    log_scale,
    name_ticks,
    percent_ticks,
    whole_ticks,
)
from lofistream.pipeline.figures.usage import seconds_text

OURS = "this model"
ALIGNMENTS = {
    "gain": "gain in correlation with LoFi",
    "canonical": "canonical correlation with LoFi",
    "overlap": "overlap with the LoFi filter",
}
SCORE_TITLES = {"error": "test error", "mse": "test MSE / Var y"}


def score_text(measure: str, value: float) -> str:
    return f"{value:.2%}" if measure.endswith("error") else f"{value:.3g}"


def baselines_plot(scores: Mapping[str, float], measure: str) -> Plot:
    """`scores` has the `measure` of each method, with OURS among them."""
    plot = Plot(height=0.8 + 0.34 * len(scores))
    ax, places = plot.chart(SCORE_TITLES[measure]), range(len(scores))
    bars = ax.barh(
        places, [*scores.values()], 0.65, color=[BLUE if m == OURS else PALE for m in scores]
    )
    ax.bar_label(bars, [score_text(measure, v) for v in scores.values()], padding=3, fontsize=9)
    name_ticks(ax.yaxis, places, list(scores))
    ax.margins(x=0.2)
    ax.invert_yaxis()
    if measure == "error":
        percent_ticks(ax.xaxis)
    return plot.done("Scores beside the baselines", _standing(scores, measure))


def size_plot(rows: np.ndarray, scores: Mapping[str, np.ndarray], measure: str) -> Plot:
    """`scores` are each method's [size, seed], with OURS among them."""
    plot = Plot(height=3.3)
    ax = plot.chart("training rows n", SCORE_TITLES[measure])
    for (method, values), colour in zip(scores.items(), COLOURS, strict=False):
        draws = values.shape[1]
        error = values.std(axis=1, ddof=1) / np.sqrt(draws) if draws > 1 else None
        ax.errorbar(rows, values.mean(axis=1), error, fmt="-o", color=colour, ms=4, label=method)
    log_scale(ax, "x")
    if measure == "error":
        percent_ticks(ax.yaxis)
    plot.key()
    means = np.array([values.mean(axis=1) for values in scores.values()])
    wins = np.nanargmin(means, axis=0) == list(scores).index(OURS)
    last = {m: v for m, v in zip(scores, means[:, -1], strict=True) if np.isfinite(v)}
    reading = f"This model leads at {wins.sum()} of {len(rows)} sizes. At n = {rows[-1]:,}: "
    standing = _standing(last, measure)
    return plot.done("Error against n", reading + standing[0].lower() + standing[1:])


def race_plot(
    seconds: np.ndarray, curve: np.ndarray, ours: tuple[float, float], measure: str
) -> Plot:
    """SGD's score against its training time; `ours` is the fit's time and score."""
    plot = Plot()
    ax = plot.chart("training time in seconds", SCORE_TITLES[measure])
    ax.plot(seconds, curve, "-o", color=ORANGE, markersize=3, label="SGD")
    ax.plot(*ours, "D", color=BLUE, label=OURS)
    ax.axhline(ours[1], color=BLUE, linewidth=0.7, linestyle=":")
    log_scale(ax, "x")
    if measure == "error":
        percent_ticks(ax.yaxis)
    plot.key()
    goal = f"this model's {score_text(measure, ours[1])}, which took {seconds_text(ours[0])}"
    reading = f"In {seconds_text(seconds[-1])}, SGD never reaches {goal}."
    if len(level := np.flatnonzero(curve <= ours[1])):
        reading = f"After {seconds_text(seconds[level[0]])}, SGD reaches {goal}."
    return plot.done("Error against training time", reading)


def alignment_plot(found: Findings, method: str, measure: str) -> Plot:
    """A band marks the steps at which a layer trains, unless it always does."""
    plot, steps, values = Plot(), found["step"], found[measure]
    ax = plot.chart(f"step of {method}", ALIGNMENTS[measure])
    if not (known := np.isfinite(values).any(axis=1)).any():
        raise InputError(f"The measure {measure!r} needs a layer that both filters and lifts.")
    for index in np.flatnonzero(known):
        layer = found["layer"][index]
        colour = COLOURS[index % len(COLOURS)]
        ax.plot(steps, values[index], "-o", color=colour, markersize=2.5, label=f"layer {layer}")
        if not (training := found["training"][index]).all():
            ax.plot(
                steps, np.where(training, values[index], np.nan), color=colour, lw=5, alpha=0.25
            )
    if measure == "gain":
        ax.axhline(0, color=GREY, linewidth=0.7)
    if steps[-1] > 20 * np.diff(steps).min(initial=steps[-1]) > 0 and np.ptp(np.diff(steps)) > 1:
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)
        ticks = [0, *(10 ** np.arange(len(str(steps[-1]))))]
        ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        ax.set_xlim(left=0)
    plot.key(columns=4)
    layer, step = np.unravel_index(np.nan_to_num(values, nan=-np.inf).argmax(), values.shape)
    rising = (values[known, -1] > np.nan_to_num(values[known, 0])).sum()
    reading = (
        f"It peaks at {values[layer, step]:.2g}, in layer {found['layer'][layer]} at step "
        f"{steps[step]:,}, and ends above its start in {rising} of {counted(known.sum(), 'layer')}."
    )
    return plot.done(f"Alignment with {method}", reading)


def correction_plot(facts: dict[str, Any]) -> Plot:
    losses = np.array([each["held_loss"] for each in facts["rounds"]], float)
    kept = np.array([each["kept"] for each in facts["rounds"]])
    plot, rounds = Plot(), np.arange(len(losses))
    ax = plot.chart("round", "held-out loss")
    ax.plot(rounds[kept], losses[kept], "-o", color=BLUE, label="kept")
    if not kept.all():
        ax.plot(rounds[~kept], losses[~kept], "x", color=ORANGE, mew=1.8, label="discarded")
    whole_ticks(ax)
    plot.key()
    reading = (
        f"{kept.sum() - 1} of {counted(len(kept) - 1, 'round')} kept: the held-out loss goes from "
        f"{losses[0]:.3g} to {losses[kept][-1]:.3g}."
    )
    return plot.done("Backward correction", reading)


def trajectory_plot(estimator: dict[str, Any], theory: dict[str, Any]) -> Plot:
    """Both are result.json's "estimator": as measured, and under "theory"."""
    plot, history, ends = Plot(), estimator["history"], []
    ax = plot.chart("step" if "step" in history else "iteration", "overlap")
    curves = (
        ("measured", history.get("overlap"), "o", BLUE),
        ("estimated without the truth", history.get("estimated_overlap"), "x", ORANGE),
        ("theory", theory.get("history", {}).get("overlap"), "-", INK),
    )
    for label, values, style, colour in curves:
        if values:
            values = np.array(values, float)
            places = history.get("step", range(len(values)))[: len(values)]
            ax.plot(places, values[: len(places)], style, color=colour, ms=4, lw=1.2, label=label)
            ends.append(f"{values[-1]:.3f} ({label})")
    ax.set_ylim(bottom=0)
    whole_ticks(ax)
    plot.key()
    verdict = " The directions were not recovered." * (estimator.get("recovered") is False)
    return plot.done("Overlap by iteration", f"The overlap ends at {', '.join(ends)}.{verdict}")


def _standing(scores: Mapping[str, float], measure: str) -> str:
    ours, others = scores[OURS], {m: v for m, v in scores.items() if m != OURS}
    best = min(others, key=others.__getitem__)
    side = "ahead of" if ours < others[best] else "behind" if ours > others[best] else "level with"
    return (
        f"This model's {score_text(measure, ours)} is {side} the best baseline, {best}, at "
        f"{score_text(measure, others[best])}."
    )
