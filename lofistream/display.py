"""A small table, as text and for notebooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True)
class Display:
    """Everything in it is plain text, which may come from the user's data."""

    title: str
    table: Sequence[Sequence[str]]  # the first row is the header
    notes: Sequence[str] = ()
    left: int = 1  # how many columns are aligned left; the rest hold numbers

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index < self.left else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in self.table
        ]
        parts = ([self.title] if self.title else [], lines, self.notes)
        return "\n\n".join("\n".join(part) for part in parts if part)

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ["left" if index < self.left else "right" for index in range(len(cells))]
            return "".join(
                f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )

        rows = "".join(f"<tr>{row(r, 'td' if i else 'th')}</tr>" for i, r in enumerate(self.table))
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The classes keep notebooks from reading a user's $ signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><strong>{escape(self.title)}</strong>'
            f"<table>{rows}</table>{notes}</div>"
        )
