"""Plots of when directions emerge, and of how correlation falls with the degree."""

import numpy as np
from matplotlib.lines import Line2D

from lofistream.diagnostics.findings import Findings
from lofistream.pipeline.figures.canvas import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    INK,
    ORANGE,
    Plot,
    counted,
    legend_entries,
    log_scale,
    rough,
    whole_ticks,
)

_CURVES, _MOST_REPRESENTATIONS = 6, 8


def emergence_plot(predicted: Findings, measured: Findings | None = None) -> Plot:
    numbers, ours, rows = (
        predicted["direction"],
        predicted["predicted_rows"],
        predicted.attrs["rows"],
    )
    plot, trusted = Plot(), predicted["trusted"] & np.isfinite(ours)
    ax = plot.chart("direction", "rows for an overlap of ½")
    ax.plot(numbers[trusted], ours[trusted], "o", color=BLUE, label="predicted")
    if (doubtful := ~trusted & np.isfinite(ours)).any():
        ax.plot(numbers[doubtful], ours[doubtful], "o", color=BLUE, mfc="white", label="uncertain")
    ax.plot(numbers, predicted["published_rows"], "s", color=GREY, ms=4, label="published rule")
    if measured:
        crossings = measured["direction"], measured["overlap_rows"]
        ax.plot(*crossings, "x", color=GREEN, ms=7, mew=1.8, label="measured")
    ax.axhline(rows, color=ORANGE, linestyle="--", linewidth=1.3, label="rows used")
    log_scale(ax, "y")
    whole_ticks(ax)
    plot.key(columns=4 if not measured else 3)
    reached = trusted & (ours <= rows)
    reading = (
        f"Emerged by {rows:,} rows: {reached.sum()} of {counted(len(ours), 'leading direction')}"
    )
    if reached.any():
        reading += f", the last at about {rough(ours[reached].max())}"
    if (later := trusted & ~reached).any():
        reading += f"; the next needs about {rough(ours[later].min())}"
    elif not reached.all():
        reading += "; these rows cannot place the rest"
    return plot.done(f"Layer {predicted.attrs['layer']}: rows each direction needs", f"{reading}.")


def overlap_plot(predicted: Findings, measured: Findings) -> Plot:
    plot = Plot(height=3.3)
    ax = plot.chart("independent rows n", "overlap with the limit")
    count = min(_CURVES, len(measured["direction"]))
    for index, colour in zip(range(count), COLOURS, strict=False):
        means, errors = measured["overlap"][index], measured["overlap_error"][index]
        label = f"direction {measured['direction'][index]}"
        ax.errorbar(measured["n"], means, errors, fmt="o", color=colour, ms=3.5, lw=1, label=label)
    ax.axhline(0.5, color=GREY, linewidth=0.7)
    log_scale(ax, "x")
    ax.set(xlim=ax.get_xlim(), ylim=(-0.02, 1.02))
    for curve, colour in zip(predicted["overlap"][:count], COLOURS, strict=False):
        ax.plot(predicted["n"], curve, color=colour, linewidth=1.1, alpha=0.8)
    plot.key({**legend_entries(plot), "predicted": Line2D([], [], color=INK, lw=1.1)}, columns=4)
    both = min(count, len(predicted["direction"]))
    ratios = measured["overlap_rows"][:both] / predicted["predicted_rows"][:both]
    reading = "No direction crosses an overlap of ½ within the sizes that were refitted."
    if len(ratios := ratios[np.isfinite(ratios) & (ratios > 0)]):
        reading = (
            f"{len(ratios)} of {count} directions cross ½ in this range, at {ratios.min():.2g} to "
            f"{ratios.max():.2g} times the predicted number of rows."
        )
    return plot.done(f"Layer {measured.attrs['layer']}: overlap against n", reading)


def decay_plot(decay: Findings) -> Plot:
    names, degrees, resolved = decay["representation"], decay["degree"], decay["resolved"]
    plot = Plot(height=3.2)
    ax = plot.chart("degree k", "mean squared correlation")
    shown = np.unique(np.linspace(0, len(names) - 1, _MOST_REPRESENTATIONS).round().astype(int))
    for index, colour in zip(shown, COLOURS, strict=False):
        means = np.where(resolved[index], decay["mean"][index], np.nan)
        ax.plot(degrees, means, "-o", color=colour, markersize=4, label=str(names[index]))
        hidden = ~resolved[index]
        ax.plot(degrees[hidden], decay["floor"][index][hidden], "v", color=colour, mfc="white")
    ax.plot(degrees, decay["floor"].mean(axis=0), ":", color=GREY, label="noise floor")
    log_scale(ax, "y")
    whole_ticks(ax)
    entries = legend_entries(plot)
    if not resolved[shown].all():
        entries["unresolved"] = Line2D([], [], color=GREY, marker="v", mfc="white", ls="")
    plot.key(entries, columns=4)
    return plot.done("Higher-order decay", _decay_reading(decay))


def _decay_reading(decay: Findings) -> str:
    means, degrees = np.where(decay["resolved"], decay["mean"], 0), decay["degree"]
    if not means.any():
        rows = decay.attrs["rows"]
        return f"No degree up to {degrees[-1]} clears the noise floor, on {rows:,} rows."
    last = np.flatnonzero(means.any(axis=1))[-1]
    low = means[last, degrees <= 2].sum() / means[last].sum()
    name = str(decay["representation"][last]).replace("input", "the input")
    return (
        f"In {name}, degree {degrees[means[last].argmax()]} is the strongest, and degrees 1 and 2 "
        f"hold {low:.0%} of the correlation that clears the floor."
    )
