"""What a model finds in its input: pictures for images, and names for tables."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps

from lofistream.diagnostics.pictures import ActivationMaps, Importance, PatchFilters
from lofistream.errors import some_of
from lofistream.pipeline.figures.canvas import BLUE, GREY, INK, PALE, WIDTH, Plot, name_ticks, short

_DIVERGING = colormaps["RdBu_r"]
_RGB = ("red", "green", "blue")
_MOST_PIXELS = 128  # of a picture's side, past which it is thinned
_NAMED_FEATURES = 12


def filters_plot(found: PatchFilters) -> Plot:
    colours = _colour_names(len(found.filters))
    pictures = [[_signed(patch) for patch in row] for row in found.filters]
    numbers = [str(number) for number in range(1, found.filters.shape[1] + 1)]
    plot = _sheet(pictures, colours, numbers)
    # A filter's share along the constant patch, in the mean over the colours.
    flat = (found.filters.sum(axis=(2, 3)) ** 2).mean(axis=0) / found.filters[0, 0].size
    sizes = abs(found.eigenvalues).mean(axis=0)
    reading = (
        f"Filter {flat.argmax() + 1} is the flattest ({flat.max():.0%} along a constant patch); "
        f"|λ| falls from {sizes[0]:.3g} to {sizes[-1]:.3g} across the row."
    )
    height, width = found.filters.shape[2:]
    return plot.done(f"Filters of {height} × {width} patches", reading)


def directions_plot(images: np.ndarray, names: Sequence[str]) -> Plot:
    """`images` is [direction, height, width, colour]."""
    colours = _colour_names(images.shape[-1])
    pictures = [[_signed(d[..., c], abs(d).max()) for d in images] for c in range(len(colours))]
    shares = _central_shares((images**2).sum(axis=-1))
    reading = (
        f"The central quarter of the image holds {shares.min():.0%} to {shares.max():.0%} of each "
        "direction's squared weight."
    )
    return _sheet(pictures, colours, names).done("The first filter's directions", reading)


def activation_plot(found: ActivationMaps) -> Plot:
    images = found.images.astype(float)
    images = (images - images.min()) / (np.ptp(images) or 1)
    shown = images[..., :3] if images.shape[-1] >= 3 else images[..., :1].repeat(3, axis=-1)
    pictures = [list(shown), *([_signed(m, abs(maps).max()) for m in maps] for maps in found.maps)]
    names = [f"layer {i}\nfeature {j}" for i, j in zip(found.layers, found.features, strict=True)]
    plot = _sheet(pictures, ["image", *names], [short(label, 10) for label in found.labels])
    means = found.maps[-1].mean(axis=(1, 2))
    highest, lowest = (
        f"image {i + 1} ({short(found.labels[i])}, {means[i]:+.2g})"
        for i in (means.argmax(), means.argmin())
    )
    reading = f"In layer {found.layers[-1]} the mean is highest on {highest}, lowest on {lowest}."
    return plot.done("Activation maps", reading)


def pixel_plot(found: Importance) -> Plot:
    pictures = [colormaps["magma"](each)[..., :3] for each in found.smoothed()]
    plot = _sheet([pictures], [""], [f"layer {index}" for index in found.layers])
    shares = _central_shares(found.maps.mean(axis=-1))
    each = (f"{share:.0%} in layer {i}" for i, share in zip(found.layers, shares, strict=True))
    reading = f"Bright pixels matter most. The central quarter holds {some_of(each)}."
    return plot.done("Pixel importance", reading)


def importance_plot(found: Importance, names: Sequence[str]) -> Plot:
    """The last layer's, for a table."""
    shares = found.maps[-1].ravel() / (found.maps[-1].sum() or 1)
    top = np.argsort(-shares, kind="stable")[:_NAMED_FEATURES]
    plot = Plot(height=0.9 + 0.22 * len(top))
    ax = plot.chart("share of the sensitivity")
    ax.barh(range(len(top)), shares[top], 0.7, color=BLUE)
    name_ticks(ax.yaxis, range(len(top)), [short(names[i]) for i in top])
    ax.invert_yaxis()
    reading = (
        f"“{short(names[top[0]], 40)}” moves this layer's features most, with "
        f"{shares[top[0]]:.0%} of the total over {len(shares):,} features."
    )
    return plot.done(f"Layer {found.layers[-1]}: feature importance", reading)


def leading_features(directions: np.ndarray) -> np.ndarray:
    """The rows of [feature, direction] with the largest entries, grouped by their direction."""
    top = np.argsort(-abs(directions).max(axis=1), kind="stable")[:_NAMED_FEATURES]
    return top[np.argsort(abs(directions[top]).argmax(axis=1), kind="stable")]


def top_features_plot(directions: np.ndarray, titles: Sequence[str], names: Sequence[str]) -> Plot:
    """`directions` is [feature, direction], with columns of unit norm."""
    entries = directions[top := leading_features(directions)]
    plot = Plot(height=0.7 + 0.25 * len(top))
    ax = plot.chart()
    ax.imshow(entries, _DIVERGING, vmin=-1, vmax=1, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(entries):
        if abs(value) >= 0.1:
            colour = "white" if abs(value) > 0.55 else INK
            text = f"{value:+.2f}".replace("-", "−")
            ax.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    name_ticks(ax.yaxis, range(len(top)), [short(names[i], 20) for i in top])
    name_ticks(ax.xaxis, range(len(titles)), titles)
    ax.tick_params(labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    row, column = np.unravel_index(abs(entries).argmax(), entries.shape)
    reading = (
        f"The largest entry is “{short(names[top[row]], 40)}”, with "
        f"{entries[row, column] ** 2:.0%} of the squared weight of {titles[column]}."
    )
    return plot.done("Top features", reading)


def _sheet(
    pictures: Sequence[Sequence[np.ndarray]], rows: Sequence[str], columns: Sequence[str]
) -> Plot:
    """RGB pictures of any resolution in a grid, on one axes: one for each would be slow to draw."""
    aspect = float(np.clip(pictures[0][0].shape[0] / pictures[0][0].shape[1], 0.25, 2))
    cell = min((WIDTH - 0.8 * any(rows)) / len(columns), 1.6)
    plot = Plot(height=0.4 + cell * aspect * len(rows))
    ax = plot.chart()
    for down, row in enumerate(pictures):
        for across, picture in enumerate(row):
            step = -(-max(picture.shape[:2]) // _MOST_PIXELS)
            left, top = across - 0.44, down - 0.44
            extent = (left, left + 0.88, top + 0.88, top)
            ax.imshow(picture[::step, ::step], extent=extent, interpolation="none", aspect=aspect)
    ax.set_facecolor(PALE)  # so that a white edge of one picture is told from the next
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    name_ticks(ax.yaxis, range(len(rows)), rows)
    name_ticks(ax.xaxis, range(len(columns)), columns)
    ax.tick_params(labeltop=True, labelbottom=False)
    ax.tick_params(labelsize=8.5, labelcolor=GREY)
    ax.spines[:].set_visible(False)
    return plot


def _signed(values: np.ndarray, limit: float | None = None) -> np.ndarray:
    """Red above 0 and blue below, with the same scale on both sides."""
    return _DIVERGING(0.5 + 0.5 * values / (limit or abs(values).max() or 1))[..., :3]


def _colour_names(count: int) -> Sequence[str]:
    return {1: ["grey"], 3: _RGB}.get(count, [f"channel {index}" for index in range(count)])


def _central_shares(maps: np.ndarray) -> np.ndarray:
    """Of each of [map, height, width], in the middle half of both sides. A pixel may be cut."""
    cuts = (np.arange(side + 1).clip(side / 4, 3 * side / 4) for side in maps.shape[1:])
    down, across = map(np.diff, cuts)
    return down @ maps @ across / maps.sum(axis=(1, 2)).clip(np.finfo(float).tiny)
