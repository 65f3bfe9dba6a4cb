"""Numbers as people write them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse

from lofistream.data.reading import option
from lofistream.data.tables.table import DATES
from lofistream.errors import InputError

_BOOLEANS = {"true": 1.0, "false": 0.0}
_GAPS = " '’\u00a0\u202f"
_PLAIN = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?|nan)", re.ASCII)
_INTEGER, _PADDED = re.compile(r"[-+−]?\d+"), re.compile(r"0\d+")
_DECIMAL = re.compile(r"-?\d+[.,]?\d*")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}{_GAPS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Also amounts, shares and measures, which are refused: as categories they would lose their order.
_AMOUNT = re.compile(
    rf"[-+−(<>~$€£¥'\s]*[.,]?\d[\d.,{_GAPS}]*(?:e[+-]?\d+)?(?:[-%$€£)\s]*|\s\w{{1,3}}|[kmc]?[gm]|lbs?|ms)",
    re.I,
)
_DATE = re.compile(
    r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/. ])(?:\d\d?|[a-z]{3,9})\2\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?, \d{4})(?:[ T,].*)?|\d\d?:\d\d(?::\d\d.*)?",
    re.I,
)


@dataclass(frozen=True)
class Spelling:
    missing: frozenset[str]  # in lower case
    mark: str = "."  # the decimal one
    certain: bool = False  # of the mark, so that the other can be taken to group thousands

    def number(self, cell: str) -> float | None:
        """NaN if it is missing, and None if it is no number."""
        text = cell.strip().casefold()
        if text in self.missing:
            return math.nan
        text = text.replace("−", "-")
        if (grouped := _GROUPED[self.mark].fullmatch(text)) and (
            self.certain or grouped[1] in _GAPS
        ):
            text = text.replace(grouped[1], "")
        if self.mark == ",":
            text = "" if "." in text else text.replace(",", ".")
        return float(text) if _PLAIN.fullmatch(text) else _BOOLEANS.get(text)

    def kind(self, distinct: set[str]) -> str:
        """What most of a column's values, bare and in lower case, are, as `Table.kind` says it."""
        values = distinct - self.missing
        if values and values <= _BOOLEANS.keys():
            return "boolean"
        others = list(filterfalse(_DECIMAL.fullmatch, values))
        if 2 * sum(bool(_DATE.fullmatch(value)) for value in others) > len(values):
            return DATES
        if 2 * sum(not looks_numeric(value) for value in others) > len(values):
            return "text"
        if not all(map(_INTEGER.fullmatch, values)):
            return "number"
        return "digits" if any(map(_PADDED.fullmatch, values)) else "integer"


def looks_numeric(cell: str) -> bool:
    return len(cell := cell.strip()) < 400 and bool(_AMOUNT.fullmatch(cell))


def find_spelling(
    cells: Iterable[tuple[int, str]], missing: frozenset[str], delimiter: str, where: str
) -> Spelling:
    """From a sample of (line, cell). 1,234 alone tells nothing, but 0,234 and 1,23 do."""
    readings = {mark: Spelling(frozenset(), mark, certain=True) for mark in ".,"}
    usual = "," if delimiter == ";" else "."
    votes, doubt = {".": 0, ",": 0}, None
    for line, cell in cells:
        if "." not in cell and "," not in cell:
            continue
        if _EITHER.fullmatch(cell := cell.strip()):
            if "," in cell or usual == ",":
                doubt = doubt or (line, cell)
        elif fits := [mark for mark in ".," if readings[mark].number(cell) is not None]:
            votes[fits[0]] += len(fits) == 1
            if votes[fits[0]] > 200:
                break
    if any(votes.values()):
        return Spelling(missing, max(votes, key=votes.__getitem__), certain=True)
    if doubt:
        raise InputError(
            f"{where}, line {doubt[0]}: {doubt[1]!r} may have decimals or thousands, and no other "
            f"number tells which. Give the decimal mark, . or , with {option('decimal')}."
        )
    return Spelling(missing, usual)
