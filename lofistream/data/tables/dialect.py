"""Finding a text table's delimiter, header and spelling of numbers, from its first lines."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from lofistream.data.reading import Reading, option
from lofistream.data.schema import name_key
from lofistream.data.tables.numbers import Spelling, find_spelling, looks_numeric
from lofistream.data.tables.table import MOST_COLUMNS
from lofistream.errors import InputError

SAMPLE_ROWS, SAMPLE_CELLS, TITLE_LINES = 2000, 30_000, 50
# On a tie the earlier wins: a row such as 1,5;2,5 splits evenly at both of its marks.
_DELIMITERS = "\t;|,"
# A row's first and last line, counted from 1, and its cells.
Record: TypeAlias = tuple[int, int, list[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # " " for any run of spaces and tabs
    names: list[str]
    header_lines: int  # before the first row, titles included
    spelling: Spelling
    sample: list[list[str]]
    titles: int  # rows above the header that are not empty


def records(lines: list[str], delimiter: str, first: int = 1) -> Iterator[Record]:
    """The rows that are not empty."""
    spaced = delimiter == " "
    ended = ((" ".join(line.split()) if spaced else line) + "\n" for line in lines)
    reader, before = csv.reader(ended, delimiter=delimiter, skipinitialspace=True), first
    for cells in reader:
        if any(map(str.strip, cells)):
            yield before, first + reader.line_num - 1, cells
        before = first + reader.line_num


def find_dialect(lines: list[str], reading: Reading, known: Collection[str], where: str) -> Dialect:
    """`known` are names that the header may hold."""
    skipped = max((reading.header_line or 0) - 1, 0)
    lines = [""] * skipped + lines[skipped:]
    delimiter = reading.delimiter or _delimiter(lines)
    if not (rows := _sample(lines, delimiter)):
        raise InputError(f"{where} has no rows. Check the file.")
    width = _usual_width(rows)[0]
    if width > MOST_COLUMNS:
        raise InputError(f"{where} has {width:,} columns; the limit is {MOST_COLUMNS:,}.")
    if reading.header_line == 0:
        names, place = [str(number + 1) for number in range(width)], -1
    else:
        place = 0 if reading.header_line else _header(rows, width, delimiter, known, where)
        names = [" ".join(cell.split()) for cell in rows[place][2]]
    if not (body := rows[place + 1 :]):
        raise InputError(f"{where} has a header, but no rows. Check the file.")
    if len(names) < width and any("".join(row[len(names) :]).strip() for *_, row in body):
        if len(names) + 1 == width and _usual_width(body)[0] == width:
            names.insert(0, "")  # as R and CelebA leave out the name of the rows' own names
    else:
        names += [""] * (width - len(names))
    missing = frozenset({"", *(value.strip().casefold() for value in reading.missing_values)})
    spelling = Spelling(missing, reading.decimal, certain=True)
    if reading.decimal == "auto":
        ignored = set(map(name_key, [*reading.drop, *reading.text]))
        used = [name_key(name) not in ignored for name in names]
        cells = ((line, c) for line, _, row in body for c in itertools.compress(row, used))
        spelling = find_spelling(cells, missing, delimiter, where)
    sample = [cells for *_, cells in body]
    header_lines = rows[place][1] if place >= 0 else 0
    return Dialect(delimiter, names, header_lines, spelling, sample, max(place, 0))


def _sample(lines: list[str], delimiter: str) -> list[Record]:
    rows: list[Record] = []
    cells = 0
    try:
        for row in itertools.islice(records(lines, delimiter), SAMPLE_ROWS):
            rows.append(row)
            cells += len(row[2])
            if cells > SAMPLE_CELLS and len(rows) > TITLE_LINES:
                break
    except csv.Error:  # a cell too long to be one: this is not the delimiter
        pass
    return rows


def _usual_width(rows: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    widths = Counter(len(cells) for *_, cells in rows)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _delimiter(lines: list[str]) -> str:
    fits = {}
    for delimiter in _DELIMITERS:
        rows = _sample(lines, delimiter)[: 4 * TITLE_LINES]
        width, count = _usual_width([row for row in rows if len(row[2]) > 1])
        if 2 * count > len(rows) or (count > 1 and len(rows[-1][2]) == width):
            fits[delimiter] = count / len(rows)
    if fits:
        return max(fits, key=fits.__getitem__)
    spaced = _sample(lines, " ")
    return " " if _usual_width(spaced)[0] > 1 and any(map(looks_numeric, spaced[-1][2])) else ","


def _header(
    rows: list[Record], width: int, delimiter: str, known: Collection[str], where: str
) -> int:
    """The first row that names a known column, or else the first that is as full as the rest."""
    last = [cells for *_, cells in rows[len(rows) // 2 :][:20] if len(cells) == width]
    used = [any(cells[column].strip() for cells in last) for column in range(width)]
    least = width - (width > 2 or delimiter == " ")
    keys = {name_key(name) for name in known if not looks_numeric(name)} - {""}
    full = []
    for place, (*_, cells) in enumerate(rows[:TITLE_LINES]):
        named = [bool(cell.strip()) for cell in cells]
        if len(cells) < least or cells[0].startswith("sep="):
            continue
        if 2 * sum(named) >= sum(used) and sum(named) >= min(2, sum(used) - 1):
            if keys & set(map(name_key, cells)):
                return place
            if all(itertools.compress(named[1:], used[1:])):
                full.append(place)
        if full and place > full[0] + 5:
            break
    place = full[0] if full else 0
    cells = [cell.strip() for cell in rows[place][2]]
    numbered = cells[-width:][1:3] in (["1", "2"], ["0", "1"]) and cells[0] in ("", "0")
    numbered = numbered and all(int(b) - int(a) == 1 for a, b in _digit_pairs(cells))
    below = last[-1][-len(cells) :] if last else cells
    numeric = [cell for cell, under in zip(cells, below, strict=False) if looks_numeric(under)]
    if full and (numbered or not numeric or 2 * sum(map(looks_numeric, numeric)) < len(numeric)):
        return place
    raise InputError(
        f"{where} seems to have no header: line {rows[place][0]} does not name each of its "
        f"{width:,} columns. Give the header's line with {option('header_line')}, or 0 to call "
        "the columns 1, 2, 3 and so on."
    )


def _digit_pairs(cells: list[str]) -> Iterator[tuple[str, str]]:
    return itertools.pairwise(cell for cell in cells if cell.isdecimal())
