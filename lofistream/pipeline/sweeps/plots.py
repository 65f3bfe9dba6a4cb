"""A sweep's figure: a row for each quantity, with error bars over the seeds."""

import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from lofistream.errors import InputError, suggest
from lofistream.pipeline.sweeps.grid import Axis, Grid

_LEADING = 3
_MOST_COLUMNS, _MOST_NAMED_LINES = 12, 20
_TITLES = {
    "test.mse": "test MSE / Var y",
    "test.error": "test error",
    "train.mse": "training MSE / Var y",
    "overlap.canonical": "overlap (canonical)",
    "overlap.pearson": "overlap (Pearson)",
    "eigenvalues": f"leading {_LEADING} |eigenvalues|",
}


def default_quantities(results: xarray.Dataset) -> list[str]:
    """The first filter's overlap, the best measure of error, and that filter's eigenvalues."""
    choices = (
        (".overlap.canonical", ".overlap.subspace"),
        ("test.error", "test.mse", "train.mse"),
        (".eigenvalues",),
    )
    found = (
        [str(name) for end in ends for name in results if str(name).endswith(end)]
        for ends in choices
    )
    return [names[0] for names in found if names] or ["seconds"]


def plot_results(results: xarray.Dataset, grid: Grid, path: Path) -> None:
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    quantities = grid.plot.y or default_quantities(results)
    for name in quantities:
        if name not in results.data_vars or results[name].dtype == object:
            raise InputError(
                f"sweep.plot.y: no point has a number {name!r}. {suggest(name, results.data_vars)} "
                "Run the sweep again; its points are kept."
            )
    x, columns, lines, repeats = _roles(grid)
    curves = list(itertools.product(*([(axis.name, v) for v in axis.labels] for axis in lines)))
    panels = [{columns.name: label} for label in columns.labels] if columns else [{}]
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        size = (max(3.1 * len(panels), 4) + 1.5, 2.4 * len(quantities) + 0.6)
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots(len(quantities), len(panels), sharex=True, squeeze=False)
        for name, row in zip(quantities, axes, strict=True):
            for panel, ax in zip(panels, row, strict=True):
                for curve, colour in zip(curves, colours, strict=True):
                    label = ", ".join(f"{axis} = {value}" for axis, value in curve)
                    chosen = results.sel({**panel, **dict(curve)})
                    named = label if len(curves) <= _MOST_NAMED_LINES else ""
                    _draw(ax, chosen, name, x, repeats, colour, named)
            _finish_row(row, name)
        for panel, top, bottom in zip(panels, axes[0], axes[-1], strict=True):
            top.set_title(
                ", ".join(str(v) if isinstance(v, str) else f"{k} = {v}" for k, v in panel.items())
            )
            bottom.set_xlabel(grid.plot.x_label or x.name)
        if x.numeric and max(x.labels) >= 16 * min(x.labels) > 0:
            _log_scale(axes[0, 0], "x")
        entries = {
            label: handle
            for ax in axes.flat
            for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
        }
        if entries:
            ordered = sorted(entries, key=lambda label: " = " not in label)
            figure.legend(
                [entries[k] for k in ordered], ordered, loc="outside right upper", frameon=False
            )
        figure.savefig(path, dpi=120)


def _roles(grid: Grid) -> tuple[Axis, Axis | None, list[Axis], list[str]]:
    """The horizontal axis, the one that makes columns, those that make lines, and the repeats."""
    named = {axis.name: axis for axis in grid.axes}
    free = [
        a for a in grid.axes if not a.repeats and a.name not in (grid.plot.x, grid.plot.columns)
    ]
    fallback = max(free or grid.axes, key=lambda axis: (axis.numeric, len(axis.labels)))
    x = named.get(grid.plot.x or "", fallback)
    others = [axis for axis in free if axis is not x]
    cases = [
        a for a in others if not a.numeric and len(a.labels) <= _MOST_COLUMNS and len(others) > 1
    ]
    columns = named.get(grid.plot.columns or "", cases[0] if cases else None)
    columns = None if columns is x else columns
    repeats = [axis.name for axis in grid.axes if axis.repeats and axis not in (x, columns)]
    return x, columns, [axis for axis in others if axis is not columns], repeats


def _draw(
    ax: Any,
    results: xarray.Dataset,
    name: str,
    x: Axis,
    repeats: list[str],
    colour: Any,
    label: str,
) -> None:
    results = results.sortby(x.name) if x.numeric else results
    places, values = results[x.name].values, results[name]
    series = [values]
    if "direction" in values.dims:
        series = [abs(values[..., i]) for i in range(min(values.sizes["direction"], _LEADING))]
    for index, each in enumerate(series):
        mean, error = _mean_and_error(each, repeats)
        if np.isnan(mean).all():
            continue
        if index:
            ax.plot(places, mean, color=colour, linewidth=0.7, alpha=0.6)
            continue
        ax.errorbar(
            places,
            mean,
            error,
            color=colour,
            marker="o",
            markersize=3.5,
            capsize=2,
            label=label or None,
        )
        if (doubtful := ~results["converged"].all(repeats).values).any():
            ax.plot(
                places[doubtful],
                mean[doubtful],
                "rx",
                markersize=8,
                zorder=3,
                label="not converged",
            )
    if (edge := name.replace("eigenvalues", "noise_edge")) != name and edge in results:
        mean, _ = _mean_and_error(results[edge], repeats)
        if not np.isnan(mean).all():
            ax.plot(places, mean, "--", color=colour, linewidth=1, label="noise edge")


def _mean_and_error(values: xarray.DataArray, repeats: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the repeats, and its standard error."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of absent values
        error = values.std(repeats, ddof=1) / np.sqrt(values.count(repeats))
        return values.mean(repeats).values, error.fillna(0).values


def _finish_row(row: Any, name: str) -> None:
    drawn = [ax for ax in row if ax.lines]
    for ax in drawn:
        ax.grid(alpha=0.25)
        if name.endswith("eigenvalues"):
            _log_scale(ax, "y")
        elif ax is not drawn[0]:
            ax.sharey(drawn[0])
            ax.autoscale(axis="y")
    for ax in (ax for ax in row if not ax.lines):
        ax.text(0.5, 0.5, "does not apply", color="grey", ha="center", transform=ax.transAxes)
        ax.set_yticks([])
    title = next((text for end, text in _TITLES.items() if name.endswith(end)), name)
    layer = name.split(".")[1] if name.startswith("layers.") and title != name else None
    spectral = "spectral " * ("spectral_" in name and title != name)
    row[0].set_ylabel(f"layer {layer}: {spectral}{title}" if layer else title, fontsize=9)


def _log_scale(ax: Any, which: str) -> None:
    """With plain numbers, since the figure does not parse mathematics."""
    from matplotlib import ticker

    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    axis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())
