"""Plots of where time and memory went, against the plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lofistream.errors import InputError, format_bytes, format_seconds
from lofistream.pipeline.figures.canvas import BLUE, GREY, PALE, Plot, name_ticks, short

_MOST_BARS = 16


@dataclass(frozen=True)
class Step:
    """NaN where it was not planned, or not measured."""

    name: str
    route: str
    planned_seconds: float
    seconds: float
    planned_memory: float
    memory: float


def steps_of(runs: Iterable[dict[str, Any]]) -> list[Step]:
    """From run.json. Over several runs, each counts only with the steps that it computed itself."""
    rows: dict[str, list[list[float]]] = {}
    routes: dict[str, str] = {}
    for run in (runs := list(runs)):
        measured, planned = run.get("measured", {}), {}  # type: ignore[var-annotated]
        for name, plan in run.get("plan", {}).items():
            # A kernel's steps are measured as part of their layer.
            own = name in measured or name.endswith("write-back")
            whole = next((m for m in measured if not own and name.startswith(f"{m} ")), name)
            planned.setdefault(whole, []).append(plan["estimate"])
            routes.setdefault(whole, plan["route"])
        for name in measured if len(runs) > 1 and measured else {**planned, **measured}:
            parts, usage = planned.get(name, []), measured.get(name, {})
            seconds = sum(part["seconds"] for part in parts) if parts else np.nan
            memory = max((part["memory"] for part in parts), default=np.nan)
            found = usage.get("seconds", np.nan), usage.get("memory") or np.nan
            rows.setdefault(name, []).append([seconds, found[0], memory, found[1]])
    return [
        Step(name, routes.get(name, ""), *np.sum(each, axis=0)[:2], *np.max(each, axis=0)[2:])
        for name, each in rows.items()
    ]


def seconds_text(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{1000 * seconds:.2g} ms"
    return f"{seconds:.2g} s" if seconds < 9.95 else format_seconds(seconds)


def time_plot(steps: list[Step]) -> Plot:
    planned, measured = np.array([[s.planned_seconds, s.seconds] for s in steps]).reshape(-1, 2).T
    plot = _bars(steps, planned, measured, seconds_text)
    both, total = np.isfinite(planned + measured), np.nansum(measured)
    if not both.any():
        slowest = steps[np.nanargmax(planned)].name
        reading = f"No time was recorded. The plan is {seconds_text(np.nansum(planned))}, "
        return plot.done("Time", f"{reading}and its longest step is {slowest}.")
    reading = (
        f"The planned steps took {seconds_text(measured[both].sum())}, against "
        f"{seconds_text(planned[both].sum())}; {steps[np.nanargmax(measured)].name} took the most, "
        f"{np.nanmax(measured) / (total or 1):.0%} of all {seconds_text(total)}."
    )
    return plot.done("Time", reading)


def memory_plot(steps: list[Step]) -> Plot:
    planned, measured = np.array([[s.planned_memory, s.memory] for s in steps]).reshape(-1, 2).T
    plot = _bars(steps, planned, measured, format_bytes)
    most = format_bytes(np.nanmax(planned))
    if not np.isfinite(measured).any():
        return plot.done("Peak memory", f"No memory was recorded. The plan's peak is {most}.")
    side = "within" if np.nanmax(measured) <= np.nanmax(planned) else "above"
    reading = (
        f"The peak was {format_bytes(np.nanmax(measured))}, in "
        f"{steps[np.nanargmax(measured)].name}: {side} the plan's {most}."
    )
    return plot.done("Peak memory", reading)


def _bars(
    steps: list[Step], planned: np.ndarray, measured: np.ndarray, text: Callable[[float], str]
) -> Plot:
    if not np.isfinite(planned).any():
        raise InputError("There is no plan to draw, since run.json is missing or damaged.")
    shown = np.sort(np.argsort(-np.fmax(planned, measured), kind="stable")[:_MOST_BARS])
    plot, places = Plot(height=0.55 + 0.36 * max(len(shown), 2)), np.arange(len(shown))
    ax = plot.chart()
    series = ((planned[shown], -0.2, PALE, "planned"), (measured[shown], 0.2, BLUE, "measured"))
    for values, shift, colour, label in series:
        if (known := np.isfinite(values)).any():
            bars = ax.barh(places[known] + shift, values[known], 0.4, color=colour, label=label)
            ax.bar_label(bars, list(map(text, values[known])), padding=3, fontsize=8, color=GREY)
    name_ticks(ax.yaxis, places, [short(steps[index].name) for index in shown])
    ax.set(xticks=[], xlim=(0, 1.2 * np.nanmax([planned, measured])), ylim=(len(shown) - 0.5, -0.5))
    ax.spines["bottom"].set_visible(False)
    plot.key()
    return plot
