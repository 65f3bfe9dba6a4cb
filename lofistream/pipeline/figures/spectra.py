"""Plots of a filter's eigenvalues."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lofistream.diagnostics.findings import Findings
from lofistream.diagnostics.spectra import histogram
from lofistream.lofi.layers.significance import Significance
from lofistream.pipeline.figures.canvas import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PALE,
    Plot,
    counted,
    legend_entries,
    log_scale,
    tick_text,
    whole_ticks,
)

_BINS, _MARKED = 70, 5
_ROUNDING = 1e-7  # as a share of the largest eigenvalue
_EDGE: dict[str, Any] = {"color": ORANGE, "linestyle": "--", "linewidth": 1.3}


def spectrum_plot(
    spectrum: Findings, kept: np.ndarray | None, tested: Significance | None, *, two_sided: bool
) -> Plot:
    """With the eigenvalues that the fit `kept`, which `tested` is of, `spectrum` is a backdrop."""
    facts, plot = spectrum.attrs, Plot()
    signed, leading = facts["operator"] == "C", (spectrum["leading"] if kept is None else kept)
    ax = plot.chart("eigenvalue λ" if signed else "strength √λ", "eigenvalues in a bin")
    edges = [tested.edge, -tested.edge][: 1 + (two_sided and signed)] if tested else []
    ends = np.concatenate([spectrum["eigenvalue"], leading, edges, [0]])
    bins = _symmetric_bins(ax, spectrum, ends.min(), ends.max())
    counts, label = histogram(spectrum, bins), f"all, on {facts['rows']:,} rows"
    ax.stairs(
        counts, bins, baseline=0.5, fill=True, color=BLUE if kept is None else PALE, label=label
    )
    if kept is not None:
        own = np.histogram(kept, bins)[0]
        ax.stairs(own, bins, baseline=0.5, fill=True, color=BLUE, label="kept by the fit")
        counts = np.maximum(counts, own)
    ax.set_ylim(0.5, top := 2 * max(counts.max(), 5))
    log_scale(ax, "y")
    heights = np.geomspace(top / 1.6, min(3, top / 4), _MARKED)
    for number, (value, height) in enumerate(zip(leading, heights, strict=False), 1):
        ax.plot([value] * 2, [0.5, height], "-o", markevery=[1], color=INK, lw=0.6, ms=3)
        ax.annotate(str(number), (value, height), (3, 0), textcoords="offset points", fontsize=8)
    for edge in edges:
        ax.axvline(edge, label="noise edge", **_EDGE)
    plot.key()
    reading = f"The strongest is {leading[0]:{'+' * signed}.3g}"
    if tested:
        reading += f", and the noise edge is at {tested.edge:.3g}"
    if signed and len(first := leading[:_MARKED]) > 1:
        reading += (
            f"; the signs of the first {len(first)} are {' '.join(np.where(first < 0, '−', '+'))}"
        )
    size = f" on {facts['rows']:,} rows" * (kept is None)
    return plot.done(f"Layer {facts['layer']}: spectrum{size}", f"{reading}.")


def eigenvalue_plot(
    facts: dict[str, Any], subject: str, tested: Significance | None, *, by_size: bool
) -> Plot:
    """From what result.json says of a layer or an estimator, and any later test.

    The directions are in order of |λ| if `by_size`, and otherwise of λ.
    """
    values, plot = np.array(facts["eigenvalues"], float), Plot()
    heights, name = (abs(values), "|λ|") if by_size else (values, "λ")
    ax, numbers = plot.chart("direction", name), np.arange(1, len(values) + 1)
    for chosen, marker, label in ((values > 0, "^", "λ > 0"), (values < 0, "v", "λ < 0")):
        if chosen.any():
            ax.plot(numbers[chosen], heights[chosen], marker, color=BLUE, ms=4.5, label=label)
    if tested and not np.allclose(tested.strengths, heights, rtol=0.01):
        label = "with centred labels"  # which is what the edge is for
        ax.plot(numbers, tested.strengths, ".", color=GREY, markersize=4, label=label)
    count = tested.count if tested else facts.get("significant", facts.get("recovered_rank"))
    edges = tested.edges if tested else facts.get("edges") or [facts.get("noise_edge")]
    if edges[0] is not None:
        # Each direction faces the edge of what the stronger ones leave.
        edges = np.pad(edges, (0, len(values) + 1), "edge")[: len(values) + 1]
        ax.step(np.arange(len(edges)) + 0.5, edges, where="post", label="noise edge", **_EDGE)
    if count:
        end = min(count, len(values)) + 0.5
        ax.axvspan(0.5, end, color=BLUE, alpha=0.08, linewidth=0, label="significant")
    if (top := ax.dataLim.y1) > 20 * ax.dataLim.y0 >= 0:
        ax.set_ylim(max(ax.dataLim.y0, _ROUNDING * top) / 1.5, 1.5 * top)
        log_scale(ax, "y")
    whole_ticks(ax)
    plot.key(columns=4 if len(legend_entries(plot)) <= 4 else 3)
    reading = f"{name} is {heights[0]:.3g}."
    if len(values) > 1:
        reading = f"{name} goes from {heights[0]:.3g} to {heights[-1]:.3g}."
    if count is not None:
        found = significant_text(tested).capitalize() if tested and count else f"{count or 'No'}"
        verb = "directions are" if count > 1 else "direction is"
        reading = f"{found} {verb} significant, and the rank used is {len(values):,}. {reading}"
    if tested and (k := tested.count) < len(values) and tested.strengths[k] > tested.edges[k]:
        reading += f" Direction {k + 1} clears the edge, but did not hold on other rows."
    return plot.done(f"{subject}: leading eigenvalues", reading)


def rank_plot(facts: dict[str, Any], subject: str) -> Plot:
    """How a layer with rank = "auto" chose."""
    ranks, losses = (np.array(facts["rank_losses"][key]) for key in ("ranks", "losses"))
    plot = Plot()
    ax = plot.chart("rank", "estimated loss")
    ax.plot(ranks, losses, "-o", color=BLUE, markersize=4)
    ax.axvline(facts["rank"], color=GREY, linestyle=":", label="rank used")
    reading = f"Rank {facts['rank']:,} was chosen, of {len(ranks)} tried up to {ranks.max():,}"
    if (count := facts.get("significant")) is not None:
        if count:
            ax.axvline(count, color=ORANGE, linestyle="--", label="significant directions")
        reading += f"; {counted(count, 'direction')} passed the noise test"
    if ranks.max() >= 16 * ranks.min() > 0:
        log_scale(ax, "x")
    plot.key()
    return plot.done(f"{subject}: choice of rank", f"{reading}.")


def significant_text(tested: Significance) -> str:
    """The test can stop before it meets a direction that fails."""
    return "at least " * (tested.count == len(tested.p_values) > 0) + f"{tested.count:,}"


def _blur(spectrum: Findings) -> float:
    """How far from zero a quadrature spreads the eigenvalues of its heaviest node, if at all."""
    own = spectrum["probe"] == 0
    if not own.any():
        return 0.0
    heaviest = spectrum["count"][own].argmax()
    return float(abs(spectrum["eigenvalue"][own][max(heaviest - 1, 0) : heaviest + 2]).max())


def _symmetric_bins(ax: Axes, spectrum: Findings, low: float, high: float) -> np.ndarray:
    """Bins of equal width on the page. The axis is logarithmic on both sides of a linear middle,
    unless the bulk is wide enough to be seen without that."""
    reach = max(-low, high) or 1.0
    sizes, counts = abs(spectrum["eigenvalue"]), spectrum["count"]
    order = np.argsort(sizes)
    order = order[sizes[order] > _ROUNDING * reach]
    below = np.cumsum(counts[order])
    typical = sizes[order][np.searchsorted(below, below[-1] / 2)] if len(order) else reach
    if reach > 100 * typical:
        first, last = math.floor(math.log10(max(typical, 1e-4 * reach))), math.log10(reach)
        if blur := _blur(spectrum):  # a logarithmic axis there would show a dip that is not real
            first = min(max(first, round(math.log10(blur))), math.floor(last))
        ax.set_xscale("symlog", linthresh=10.0**first, linscale=0.8)
        crowded = last - first > 2.5
        powers = 10.0 ** np.arange(math.floor(last), first - 1 + crowded, -1 - crowded)
        ticks = [tick for tick in (*-powers, 0, *powers) if low <= tick <= high]
        ax.set_xticks(ticks, list(map(tick_text, ticks)))
        ax.minorticks_off()
    scale = ax.xaxis.get_transform()
    start, stop = scale.transform(np.array([low, high if high > low else reach]))
    margin = 0.03 * (stop - start)
    bins = scale.inverted().transform(np.linspace(start - margin, stop + 2 * margin, _BINS + 1))
    ax.set_xlim(bins[0], bins[-1])
    return bins
