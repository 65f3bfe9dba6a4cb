"""Parsing whole rows of text with Arrow. What it cannot read raises ValueError."""

from collections.abc import Collection
from typing import TypeAlias

import numpy as np
import pyarrow
from pyarrow import compute, csv

from lofistream.data.tables.arrow import as_numbers

_BATCH_BYTES = 2**19  # Arrow converts a column at a time, so its rows should stay in the cache
# The numbers [column, row], and each column of text.
Parsed: TypeAlias = tuple[np.ndarray, list[pyarrow.Array]]


def parse_any(
    data: bytes,
    delimiter: str,
    width: int,
    numbers: dict[int, str],
    texts: list[int],
    mark: str,
    missing: Collection[str],
) -> Parsed:
    """`numbers` has the kind of each such column."""
    double, boolean = pyarrow.float64(), pyarrow.bool_()
    types = {str(c): boolean if kind == "boolean" else double for c, kind in numbers.items()}
    types = types | dict.fromkeys(map(str, texts), pyarrow.string()) or {"0": pyarrow.binary()}
    names, batch_bytes = list(map(str, range(width))), max(_BATCH_BYTES, 2**12 * width)
    table = csv.read_csv(
        pyarrow.BufferReader(data),
        csv.ReadOptions(use_threads=False, block_size=batch_bytes, column_names=names),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in data),
        csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=missing, decimal_point=mark
        ),
    )
    columns = [column.combine_chunks() for column in table.columns][: len(numbers) + len(texts)]
    return as_numbers(columns[: len(numbers)], len(table)), columns[len(numbers) :]


def parse_plain(
    data: bytes, delimiter: str, width: int, numbers: list[int], texts: list[int]
) -> Parsed:
    """For rows without quotes, whose numbers have decimal points and are all there.

    The bytes are taken as one array of all cells, which Arrow converts in the order that they
    lie in. That takes 0.6 of the time of its reader.
    """
    characters = np.frombuffer(data, np.uint8)
    line_feeds = characters == ord("\n")
    ends = np.flatnonzero(line_feeds | (characters == ord(delimiter)))
    rows = np.count_nonzero(line_feeds)
    if len(ends) != rows * width or not line_feeds[ends[width - 1 :: width]].all():
        raise ValueError("the rows differ in length")
    offsets = np.zeros(len(ends) + 1, np.int32)
    np.add(ends, 1, out=offsets[1:], casting="unsafe")
    cells = pyarrow.StringArray.from_buffers(len(ends), *map(pyarrow.py_buffer, (offsets, data)))

    def of(columns: list[int]) -> pyarrow.Array:
        chosen = cells
        if columns != list(range(width)):
            places = np.arange(0, len(ends), width)[:, None] + np.array(columns, np.int64)
            buffers = [None, pyarrow.py_buffer(places)]
            chosen = cells.take(pyarrow.Array.from_buffers(pyarrow.int64(), places.size, buffers))
        return compute.ascii_trim(chosen, f"{delimiter} \n")

    # Taking columns in their own order, or all of them, is much the faster.
    ascending = sorted(numbers)
    values = np.from_dlpack(of(ascending).cast("float64")) if numbers else np.empty(0)
    values = values.reshape(rows, len(numbers))
    if numbers != ascending:
        values = values.take(np.searchsorted(ascending, numbers), axis=1)
    return values.T, [of([column]) for column in texts]


def single_spaced(data: bytes) -> bytes:
    """With one space between cells, and none at either end of a line."""
    characters = np.frombuffer(b"\n" + data.replace(b"\t", b" "), np.uint8)
    kept = (characters[1:] != ord(" ")) | (characters[:-1] > ord(" "))
    return characters[1:][kept].tobytes().replace(b" \n", b"\n")
