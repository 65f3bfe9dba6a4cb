"""The figure that all plots are drawn on, and what they share. Nothing here touches pyplot."""

import io
import math
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.text import Text

# Told apart with the common kinds of colour blindness too.
COLOURS = ("#1f63a8", "#d9730d", "#1b8a68", "#b8467f", "#6d55b0", "#8a6d1b", "#3aa0c9", "#59636e")
BLUE, ORANGE, GREEN = COLOURS[:3]
INK, GREY, PALE = "#1f2730", "#59636e", "#b9c3ce"
WIDTH, HEIGHT = 4.5, 3.0  # inches, so that the text can still be read across a phone
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Plot(Figure):
    """A matplotlib figure with a `title`, and a `reading`: one line on what its data says."""

    title = reading = note = ""

    def __init__(self, width: float = WIDTH, height: float = HEIGHT) -> None:
        super().__init__(figsize=(width, height), layout="constrained", facecolor="white")

    def chart(self, x: str = "", y: str = "") -> Axes:
        """The only axes, with these labels."""
        ax = styled(self.add_subplot())
        ax.set_xlabel(x, fontsize=10, color=INK)
        ax.set_ylabel(y, fontsize=10, color=INK)
        return ax

    def key(self, entries: dict[str, Any] | None = None, columns: int = 3) -> None:
        """A legend above the axes, with each label once."""
        entries = legend_entries(self) if entries is None else entries
        if entries:
            style: dict[str, Any] = {"frameon": False, "fontsize": 8.5, "handlelength": 1.6}
            style |= {"columnspacing": 1.1, "handletextpad": 0.5, "labelspacing": 0.3}
            self.legend(entries.values(), entries, loc="outside upper left", ncols=columns, **style)

    def done(self, title: str, reading: str) -> Self:
        self.title, self.reading = title, reading
        for text in self.findobj(Text):  # or a $ in the user's names would start a formula
            text.set_parse_math(False)
            text.set_usetex(False)
        return self

    def noting(self, *sentences: str) -> Self:
        """With a `note` on how it was made."""
        self.note = " ".join(sentences)
        return self

    def svg(self) -> bytes:
        """Its text stays text, so that a browser finds fonts for any alphabet."""
        options = {"svg.fonttype": "none", "svg.hashsalt": "lofistream", "svg.image_inline": True}
        with rc_context(options), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            canvas, dpi = self.canvas, self.dpi
            try:  # savefig would draw it twice
                FigureCanvasSVG(self).print_svg(out := io.BytesIO(), metadata=_NO_METADATA)
            finally:
                self.set_canvas(canvas)
                self.set_dpi(dpi)
        return out.getvalue()

    def _repr_svg_(self) -> str:
        return self.svg().decode()


def styled(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(PALE)
    ax.tick_params(which="both", bottom=False, left=False, pad=0, labelsize=9, labelcolor=GREY)
    ax.grid(color="#e9edf1", linewidth=0.8)
    ax.set_axisbelow(True)
    return ax


def legend_entries(figure: Figure) -> dict[str, Any]:
    pairs = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in figure.axes)
    return {label: handle for each in pairs for handle, label in each}


def log_scale(ax: Axes, which: str) -> None:
    """With plain numbers, since no plot parses mathematics. Call it once the data is drawn."""
    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps = (1,) if decades > 3 else (1, 3) if decades > 1.3 else (1, 2, 5)
    locator = ticker.LogLocator(subs=steps, numticks=7)
    axis.set_major_locator(locator if decades > 0.6 else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: tick_text(value)))
    axis.set_minor_locator(ticker.NullLocator())


def whole_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(ticker.MaxNLocator(10, integer=True, min_n_ticks=1))


def percent_ticks(axis: Any) -> None:
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))


def tick_text(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:,.6g}".replace("-", "−")
    digits, _, power = f"{value:.1e}".partition("e")
    factor = "" if abs(float(digits)) == 1 else f"{abs(float(digits)):g}·"
    return "−" * bool(value < 0) + f"{factor}10{str(int(power)).translate(_SUPERSCRIPTS)}"


def rough(count: float) -> str:
    """A number of rows that is known to two digits at best."""
    return f"{float(f'{count:.2g}'):,.0f}" if count < 1e9 else tick_text(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * bool(count != 1)


def short(name: object, most: int = 24) -> str:
    """A name from the user's data, on one line at most `most` letters wide. Both ends are kept."""
    # Control characters are not allowed in SVG, and some would reorder the text around them.
    letters = [" " if unicodedata.category(c)[0] in "CZ" else c for c in str(name)]
    wide = [1 + (c.isupper() / 3 or unicodedata.east_asian_width(c) in "WF") for c in letters]
    if sum(wide) <= most:
        return "".join(letters)
    head = int((np.cumsum(wide) <= 0.6 * most).sum())
    tail = int((np.cumsum(wide[::-1]) <= 0.4 * most - 1).sum())
    return "".join([*letters[:head], "…", *letters[len(letters) - tail :]])


def name_ticks(axis: Any, places: Sequence[float] | np.ndarray, names: Sequence[str]) -> None:
    axis.set_ticks(places, names, parse_math=False)
    axis.set_tick_params(labelcolor=INK, gridOn=False)
