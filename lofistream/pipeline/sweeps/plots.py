"""A sweep's curves: the mean over the seeds with its error, beside any theory."""

import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray
from matplotlib import colormaps
from matplotlib.lines import Line2D

from lofistream.errors import InputError
from lofistream.pipeline.figures.canvas import (
    COLOURS,
    GREY,
    INK,
    Plot,
    legend_entries,
    log_scale,
    percent_ticks,
    short,
    styled,
    whole_ticks,
)
from lofistream.pipeline.sweeps.grid import Axis, Grid
from lofistream.pipeline.sweeps.quantities import (
    LEADING,
    best_of,
    check_quantity,
    default_quantities,
    extremes_text,
    quantity_title,
)

_MOST_COLUMNS, _MOST_NAMED_LINES = 12, 20
_BOUNDS = "theory's bounds"
Choice = dict[str, Any]  # a label for each of some axes


@dataclass(frozen=True)
class Roles:
    """What each axis does in the plot."""

    x: Axis
    x_label: str
    columns: Axis | None
    lines: list[Axis]
    repeats: list[str]

    @classmethod
    def of(cls, grid: Grid) -> Self:
        named, asked = {axis.name: axis for axis in grid.axes}, grid.plot
        free = [a for a in grid.axes if not a.repeats and a.name not in (asked.x, asked.columns)]
        fallback = max(free or grid.axes, key=lambda axis: (axis.numeric, len(axis.labels)))
        x = named.get(asked.x or "", fallback)
        others = [axis for axis in free if axis is not x]
        cases = [a for a in others if not a.numeric and len(a.labels) <= _MOST_COLUMNS]
        columns = named.get(asked.columns or "", cases[0] if cases and len(others) > 1 else None)
        columns = None if columns is x else columns
        repeats = [axis.name for axis in grid.axes if axis.repeats and axis not in (x, columns)]
        lines = [axis for axis in others if axis is not columns]
        return cls(x, asked.x_label or x.name, columns, lines, repeats)

    @property
    def panels(self) -> list[Choice]:
        return _choices([self.columns] if self.columns else [])


def plot_results(results: xarray.Dataset, grid: Grid, path: Path) -> None:
    """A row for each quantity, and a column for each panel."""
    quantities, roles = grid.plot.y or default_quantities(results), Roles.of(grid)
    for name in quantities:
        check_quantity(results, name, "sweep.plot.y", " Run the sweep again; its points are kept.")
    panels = roles.panels
    plot = Plot(max(3.1 * len(panels), 4) + 1.8, 2.5 * len(quantities) + 0.5)
    axes = plot.subplots(len(quantities), len(panels), squeeze=False)
    for name, row in zip(quantities, axes, strict=True):
        for panel, ax in zip(panels, row, strict=True):
            _panel(styled(ax), results, name, roles, panel)
        row[0].set_ylabel(quantity_title(name), fontsize=9)
        drawn = [ax for ax in row if ax.lines and not name.endswith("eigenvalues")]
        for ax in drawn[1:]:
            ax.sharey(drawn[0])
            ax.autoscale(axis="y")
    for panel, ax in zip(panels, axes[0], strict=True):
        ax.set_title(_describe(panel), fontsize=10)
    if entries := _entries(plot):
        plot.legend(entries.values(), entries, loc="outside right upper", frameon=False, fontsize=9)
    with path.open("wb") as file:
        plot.done("", "").savefig(file, format="png", dpi=120)


def curve_plot(results: xarray.Dataset, roles: Roles, name: str, panel: Choice) -> Plot:
    """One quantity in one panel."""
    if not results[name].sel(panel).notnull().any():
        raise InputError(f"No point with {_describe(panel)} has {name}.")
    plot = Plot(height=3.3)
    _panel(plot.chart(y=quantity_title(name)), results, name, roles, panel)
    entries = _entries(plot)
    columns = int(np.clip(62 // (max(map(len, entries), default=0) + 7), 1, 4))
    plot.set_figheight(3.1 + 0.17 * -(-len(entries) // columns))
    plot.key(entries, columns)
    title = quantity_title(name) + f", {_describe(panel)}" * bool(panel)
    return plot.done(title[0].upper() + title[1:], _reading(results.sel(panel), name, roles))


def _panel(ax: Any, results: xarray.Dataset, name: str, roles: Roles, panel: Choice) -> None:
    values, results = results[name], results.sel(panel)
    x, by_iteration = roles.x, "iteration" in values.dims
    lines = [x, *roles.lines] if by_iteration else roles.lines
    curves = _choices(lines)
    ordered = len(curves) > len(COLOURS) or (len(lines) == 1 and lines[0].numeric)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(curves))) if ordered else COLOURS
    results = results.sortby(x.name) if x.numeric else results
    for curve, colour in zip(curves, colours, strict=False):
        label = _describe(curve) if len(curves) <= _MOST_NAMED_LINES else ""
        _curve(ax, results.sel(curve), name, roles, colour, label)
    if not ax.lines:
        ax.text(0.5, 0.5, "does not apply", color=GREY, ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
        return
    ax.set_xlabel(_steps(results, name)[0] if by_iteration else short(roles.x_label, 48))
    if by_iteration:
        whole_ticks(ax)
    elif not x.numeric:
        crowded = len(x.labels) * max(len(short(label)) for label in x.labels) > 40
        slant = {"rotation": 30, "ha": "right"} if crowded else {}
        ax.set_xticks(range(len(x.labels)), list(map(short, x.labels)), **slant)
    else:
        _mark_threshold(ax, results, x)
        if max(x.labels) >= 16 * min(x.labels) > 0:
            log_scale(ax, "x")
    if _logarithmic(name, values):
        log_scale(ax, "y")
    elif name == "test.error":
        percent_ticks(ax.yaxis)


def _curve(
    ax: Any, results: xarray.Dataset, name: str, roles: Roles, colour: Any, label: str
) -> None:
    x, repeats, values = roles.x, roles.repeats, results[name]
    if "iteration" in values.dims:
        places = _steps(results, name)[1]
    else:
        places = results[x.name].values if x.numeric else np.arange(len(x.labels))
    theory = _series(results[twin]) if (twin := f"theory.{name}") in results else []
    limits = [_mean_and_error(each, repeats)[0] for each in theory]
    predicted = any(np.isfinite(limit).any() for limit in limits)
    joining = "" if predicted else "--" if theory else "-"  # a solid line is then theory's
    for index, each in enumerate(_series(values)):
        mean, error = _mean_and_error(each, repeats)
        if np.isnan(mean).all():
            continue
        style = {"color": colour, "markersize": 3.5, "linestyle": joining}
        if index:
            ax.plot(places, mean, marker="s^"[index - 1] * predicted, lw=0.7, alpha=0.6, **style)
            continue
        ax.errorbar(places, mean, error, marker="o", capsize=2, label=label or None, **style)
        doubtful = ~results["converged"].all(repeats).values
        if doubtful.ndim and doubtful.any():
            ax.plot(places[doubtful], mean[doubtful], "rx", ms=8, zorder=3, label="not converged")
    for limit in limits if predicted else ():
        ax.plot(places, limit, color=colour, linewidth=1.2, gid="theory")
    bounds = [f"{twin}_lower", f"{twin}_upper"]
    if all(key in results for key in bounds):
        low, high = (_mean_and_error(results[key], repeats)[0] for key in bounds)
        if np.isfinite(high - low).any():
            ax.fill_between(places, low, high, color=colour, alpha=0.15, lw=0, label=_BOUNDS)
    if (edge := name.replace("eigenvalues", "noise_edge")) != name and edge in results:
        mean, _ = _mean_and_error(results[edge], repeats)
        if (mean > 0).any():  # one below 0 has no place among sizes
            ax.plot(
                places,
                np.where(mean > 0, mean, np.nan),
                "--",
                color=colour,
                linewidth=1,
                label="noise edge",
            )


def _logarithmic(name: str, values: xarray.DataArray) -> bool:
    """Also for an error with a peak, as in double descent, that would flatten the rest."""
    if name.endswith("eigenvalues"):
        return bool(abs(values).max() > 0)
    return name.endswith(("mse", "mse_raw", "seconds")) and bool(
        values.max() > 30 * values.min() > 0
    )


def _series(values: xarray.DataArray) -> list[xarray.DataArray]:
    if "direction" not in values.dims:
        return [values]
    return [abs(values[..., i]) for i in range(min(values.sizes["direction"], LEADING))]


def _steps(results: xarray.Dataset, name: str) -> tuple[str, np.ndarray]:
    """What a history's entries count, and where each lies."""
    if (steps := name.rpartition(".")[0] + ".step") in results:
        return "step", results[steps].max(set(results[steps].dims) - {"iteration"}).values
    return "iteration", np.arange(results.sizes["iteration"])


def _mark_threshold(ax: Any, results: xarray.Dataset, x: Axis) -> None:
    """It is a ratio n/d, so only an axis of those has a place for it."""
    ratios = [[v for k, v in each.items() if k.endswith("rows_ratio")] for each in x.overrides]
    if "theory.threshold" in results and ratios == [[label] for label in x.labels]:
        for value in np.unique(results["theory.threshold"].values.round(3)):
            if 0 < value <= max(x.labels):
                ax.axvline(value, color=GREY, linestyle=":", label="threshold")


def _mean_and_error(values: xarray.DataArray, repeats: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the repeats, and its standard error."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of absent values
        error = values.std(repeats, ddof=1) / np.sqrt(values.count(repeats))
        return values.mean(repeats).values, error.fillna(0).values


def _reading(results: xarray.Dataset, name: str, roles: Roles) -> str:
    means = _series(results[name])[0].mean(roles.repeats)
    best = best_of(means)
    where = _describe({str(key): best[key].item() for key in means.dims if key != "iteration"})
    text = "Of the first only. " * name.endswith("eigenvalues") + extremes_text(means, where)
    if (twin := f"theory.{name}") in results:
        gaps = abs(means - _series(results[twin])[0].mean(roles.repeats))
        if gaps.notnull().any():
            text += f" The median gap to theory is {float(gaps.median()):.2g}."
    return text


def _entries(plot: Plot) -> dict[str, Any]:
    marks = ("not converged", "noise edge", "threshold", _BOUNDS)
    entries = dict(sorted(legend_entries(plot).items(), key=lambda entry: entry[0] in marks))
    if any(line.get_gid() == "theory" for ax in plot.axes for line in ax.lines):
        entries["theory"] = Line2D([], [], color=INK, linewidth=1.2)
    return entries


def _choices(axes: list[Axis]) -> list[Choice]:
    names = [axis.name for axis in axes]
    return [dict(zip(names, c, strict=True)) for c in itertools.product(*(a.labels for a in axes))]


def _describe(choice: Choice) -> str:
    """Text speaks for itself, unless a legend would skip it for its first letter."""
    return ", ".join(
        short(v)
        if isinstance(v, str) and v[:1].isalpha()
        else f"{short(k).lstrip('_')} = {short(v)}"
        for k, v in choice.items()
    )
