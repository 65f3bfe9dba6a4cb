"""A sweep's score over two of its axes, which are two ranks unless others are named."""

import numpy as np
import xarray
from matplotlib.patches import Rectangle

from lofistream.errors import InputError, suggest
from lofistream.pipeline.figures.canvas import INK, ORANGE, Plot, name_ticks, percent_ticks, short
from lofistream.pipeline.sweeps.grid import Axis, Grid
from lofistream.pipeline.sweeps.quantities import (
    best_of,
    check_quantity,
    extremes_text,
    quantity_title,
)

_MOST_NUMBERED, _MOST_TICKS = 8, 10  # cells along a side


def rank_axes(grid: Grid) -> list[str]:
    def sets_rank(axis: Axis) -> bool:
        keys = {key for override in axis.overrides for key in override}
        return bool(keys) and all(key.endswith(".rank") and "data." not in key for key in keys)

    return [axis.name for axis in grid.axes if sets_rank(axis) and len(axis.labels) > 1]


def heat_plot(results: xarray.Dataset, grid: Grid, name: str, across: str, up: str) -> Plot:
    """The mean over the seeds. Any other axes are held where the best value is."""
    check_quantity(results, name, "quantity")
    axes = {axis.name: axis for axis in grid.axes}
    if unknown := [key for key in (across, up) if key not in axes]:
        raise InputError(f"The sweep has no axis {unknown[0]!r}. {suggest(unknown[0], axes)}")
    if across == up or not set(results[name].dims) <= set(axes):
        raise InputError("A heat map needs two different axes, and one number for each point.")
    repeats = [key for key, axis in axes.items() if axis.repeats and key not in (across, up)]
    means = results[name].mean(repeats).sortby([k for k in (across, up) if axes[k].numeric])
    best = best_of(means)
    held = {str(key): best[key].item() for key in means.dims if key not in (across, up)}
    table = means.sel(held).transpose(up, across)
    values, plot = table.values, Plot(height=3.6)
    ax = plot.chart(short(across, 40), short(up, 32))
    image = ax.imshow(values, "viridis_r", origin="lower", aspect="auto", interpolation="none")
    for axis, key in ((ax.xaxis, across), (ax.yaxis, up)):
        labels = [short(label, 8) for label in table[key].values.tolist()]
        step = -(-len(labels) // _MOST_TICKS)
        name_ticks(axis, range(0, len(labels), step), labels[::step])
    for (row, column), value in np.ndenumerate(values):
        if max(values.shape) <= _MOST_NUMBERED and np.isfinite(value):
            text = f"{100 * value:.1f}" if name == "test.error" else f"{value:.2g}"
            colour = "white" if value > (np.nanmin(values) + np.nanmax(values)) / 2 else INK
            ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    row, column = np.argwhere(values == float(best))[0]
    corner = (column - 0.5, row - 0.5)
    ax.add_patch(Rectangle(corner, 1, 1, fill=False, color=ORANGE, lw=2.5, clip_on=False))
    ax.spines[:].set_visible(False)
    bar = plot.colorbar(image, ax=ax, aspect=30, pad=0.02)
    bar.ax.tick_params(labelsize=8)
    bar.ax.spines[:].set_visible(False)
    if name == "test.error":
        percent_ticks(bar.ax.yaxis)
    where = ", ".join(f"{key} = {best[key].item()}" for key in (across, up, *held))
    inside = all(0 < i < size - 1 for i, size in zip((row, column), values.shape, strict=True))
    reading = extremes_text(table, f"{where}, {'inside' if inside else 'on the edge of'} the grid")
    title = quantity_title(name)
    return plot.done(f"{title[0].upper()}{title[1:]} over two settings", reading)
