"""Rows that a pass wrote, as a CSV file for people."""

import csv
import io
import re
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import aligned_ranges
from lofistream.data.places import is_url
from lofistream.data.source import Source
from lofistream.data.writing import output_path
from lofistream.errors import InputError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_STEP_VALUES = 2**18
_FORMULA = re.compile(r"(?![-+][\d.]*\Z)\s*[-+=@]")  # but not a sign alone, or a number


def claim_csv(location: str | Path, header: list[str]) -> Path:
    """A path that is vacant, or holds earlier output with just this header."""
    if is_url(location):
        raise InputError(f"CSV is written to a file system only, not to {location}.")
    path = output_path(location)
    if path.is_file():
        with path.open("rb") as file:
            line = _header_line(header, path).encode()
            if file.read(len(line)) in (line, b""):
                return path
    if path.exists():
        raise InputError(f"{path} already holds something else. Choose another path, or remove it.")
    return path


def write_csv(source: Source, header: list[str], path: Path) -> None:
    """The source's arrays side by side. The file appears only when it is whole."""
    import pandas

    draft, read = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial"), source.reader()
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(_header_line(header, path))
            for rows in aligned_ranges(0, source.rows, max(_STEP_VALUES // len(header), 1)):
                arrays = (_inert(array).reshape(len(array), -1) for array in read(*rows).values())
                frame = pandas.concat(map(pandas.DataFrame, arrays), axis=1)
                frame.to_csv(file, sep=_delimiter(path), header=False, index=False)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _header_line(header: list[str], path: Path) -> str:
    line = io.StringIO()
    writer = csv.writer(line, delimiter=_delimiter(path), lineterminator="\n")
    writer.writerow(map(as_text, header))
    return line.getvalue()


def _delimiter(path: Path) -> str:
    return DELIMITERS.get(path.suffix.lower(), ",")


def _inert(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "UT":
        return array
    return np.array(list(map(as_text, array.tolist())), object)


def as_text(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
