"""Rows that a pass wrote, as a CSV file for people."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import aligned_ranges
from lofistream.data.places import is_url, new_file
from lofistream.data.source import Source
from lofistream.data.writing import output_path
from lofistream.errors import InputError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_STEP_VALUES = 2**18
_FORMULA = re.compile(r"(?![-+][\d.]*\Z)\s*[-+=@]")  # but not a sign alone, or a number


def claim_csv(location: str | Path, header: list[str]) -> Path:
    """A path that is vacant, or holds earlier output with just this header, or predictions
    with some of its columns."""
    if is_url(location):
        raise InputError(f"CSV is written to a file system only, not to {location}.")
    path = output_path(location)
    if not path.exists():
        return path
    if path.is_file():
        with path.open("rb") as file:
            line = file.readline(len(ours := _header_line(header, path)))
        names, known = (
            set(each.rstrip().split(_delimiter(path).encode())) for each in (line, ours)
        )
        if line in (ours, b"") or (line.endswith(b"\n") and {b"prediction"} <= names <= known):
            return path
    raise InputError(
        f"{path} already holds something else, or has other columns. Choose another path, or "
        "remove it."
    )


def write_csv(source: Source, header: list[str], path: Path) -> None:
    """The source's arrays side by side. The file appears only when it is whole."""
    import pyarrow.csv

    read, delimiter = source.reader(), _delimiter(path)
    with new_file(path) as file:
        file.write(_header_line(header, path))
        for rows in aligned_ranges(0, source.rows, max(_STEP_VALUES // len(header), 1)):
            arrays = read(*rows).values()
            columns = [_cells(column) for a in arrays for column in a.reshape(len(a), -1).T]
            table = pyarrow.table(columns, [""] * len(columns))
            # Arrow quotes either all text or none.
            texts = (column for column in columns if isinstance(column, list))
            quoted = any("" in t or re.search(f'["\r\n{delimiter}]', "".join(t)) for t in texts)
            style = {
                "include_header": False,
                "delimiter": delimiter,
                "quoting_style": "needed" if quoted else "none",
            }
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(**style))


def _header_line(header: list[str], path: Path) -> bytes:
    line = io.StringIO()
    writer = csv.writer(line, delimiter=_delimiter(path), lineterminator="\n")
    writer.writerow(map(as_text, header))
    return line.getvalue().encode()


def _delimiter(path: Path) -> str:
    return DELIMITERS.get(path.suffix.lower(), ",")


def _cells(column: np.ndarray) -> np.ndarray | list[str]:
    if column.dtype.kind == "b":
        return np.array(["False", "True"], object)[column.view(np.uint8)].tolist()
    if column.dtype.kind not in "UT":
        return column
    return (
        list(map(as_text, cells)) if any(map(_FORMULA.match, cells := column.tolist())) else cells
    )


def as_text(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
