"""The page: sections of plots and tables, as one HTML file that needs nothing else."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2

from lofistream.display import Display
from lofistream.errors import InputError
from lofistream.pipeline.figures.canvas import Plot
from lofistream.version import VERSION

# Control characters, lone surrogates, and the marks that reorder the text after them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Card:
    title: str
    reading: str
    note: str
    image: str  # SVG in base 64
    size: tuple[int, int]


@dataclass
class Section:
    """All of its text is plain, and may come from the user's data."""

    title: str
    summary: str = ""
    cards: list[Card] = field(default_factory=list)
    tables: list[Display] = field(default_factory=list)
    folded: list[Display] = field(default_factory=list)  # tables that open on a click
    remarks: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # why something could not be made

    @property
    def anchor(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())

    def draw(self, plot: Callable[..., Plot], *arguments: Any) -> None:
        if drawn := self.attempt(plot, *arguments):
            image = base64.b64encode(drawn.svg()).decode()
            width, height = (round(72 * inches) for inches in drawn.get_size_inches())
            self.cards.append(Card(drawn.title, drawn.reading, drawn.note, image, (width, height)))

    def attempt(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        """The result; or None, and then the section says why."""
        try:
            return compute(*arguments)
        except InputError as error:
            self.absent += [str(error)] * (str(error) not in self.absent)
            return None

    def __bool__(self) -> bool:
        return any((self.cards, self.tables, self.folded, self.remarks, self.absent))


@dataclass(frozen=True)
class Page:
    title: str
    summary: str
    figures: dict[str, str]  # the few numbers at its head, by name
    warnings: list[str]
    sections: list[Section]

    def html(self) -> str:
        here = files(__package__)
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        text = environment.from_string(here.joinpath("page.html").read_text("utf-8")).render(
            page=self,
            sections=[section for section in self.sections if section],
            style=here.joinpath("page.css").read_text("utf-8"),
            version=VERSION,
        )
        return _UNPRINTABLE.sub("\ufffd", text)
