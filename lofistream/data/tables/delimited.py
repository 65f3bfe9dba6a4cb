"""CSV and its relatives as a table."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pandas

from lofistream.data.files.file_bytes import Bytes, not_text
from lofistream.data.reading import Reading, option
from lofistream.data.source import LIBRARY_BYTES, ReadCost
from lofistream.data.tables.dialect import Record, find_dialect, records
from lofistream.data.tables.table import Cells, Table, Text
from lofistream.errors import InputError

BLOCK_BYTES, HEAD_BYTES, LONGEST_LINE = 2**21, 2**20, 2**24
_COLUMN_BYTES = 2**13  # pandas pays for each column of a block, so wide tables get larger ones
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|summe|gesamt|somme|totale):?", re.I)


class DelimitedText(Table):
    """pandas parses a block. One that it cannot is read cell by cell, which also names a fault."""

    def __init__(
        self, file: Bytes, reading: Reading, known: Collection[str], waiting: Callable[[str], None]
    ) -> None:
        self._file, self.where = file, file.where
        self._refuse_zeros(head := self._head(), 1)
        dialect = find_dialect(self._lines(_line_feeds(head)), reading, known, self.where)
        self._delimiter, self._spelling = dialect.delimiter, dialect.spelling
        self.names = dialect.names
        columns = list(itertools.zip_longest(*dialect.sample, fillvalue=""))
        columns += [()] * (len(self.names) - len(columns))
        self._kinds = [self._spelling.kind(cells) for cells in columns]
        self._markers = [
            spelt for v in ("", *reading.missing_values) for spelt in (v, v.lower(), v.upper())
        ]
        self._empty_row = re.compile(
            rb'\n(?:[ \t%s]|"")*(?=\n)' % re.escape(self._delimiter.encode())
        )
        if dialect.titles:
            self.notes = (f"Skipped {dialect.titles} title row(s) above the header.",)
        self._block_bytes = min(max(BLOCK_BYTES, _COLUMN_BYTES * len(self.names)), 8 * BLOCK_BYTES)
        header = sum(map(len, head.splitlines(keepends=True)[: dialect.header_lines]))
        self._offsets, self._first_lines, self.counts = [header], [dialect.header_lines + 1], []
        # Once glibc has freed a buffer this large, it keeps those of blocks for reuse, which
        # halves the time of indexing.
        np.empty(8 * BLOCK_BYTES, np.uint8)
        for block in self._blocks(header):
            self._index(block)
            waiting(f"indexing {self.where}")
        self._refuse_totals()

    def kind(self, column: int) -> str:
        return self._kinds[column]

    def cells(self, block: int, numbers: list[int], texts: list[int], *, check: bool) -> Cells:
        try:
            return self._parsed(block, numbers, texts, check)
        except InputError:
            raise
        except (ValueError, TypeError):
            return self._cell_by_cell(block, numbers, texts)

    def as_written(self, block: int, column: int, parsed: Text) -> Text:
        cells = (row[column].strip() for *_, row in self._records(block))
        values = [unicodedata.normalize("NFC", cell) for cell in cells]
        return Text(np.arange(len(values)), values)

    def place(self, block: int, row: int) -> str:
        line = next(itertools.islice(self._records(block), row, None))[0]
        return f"{self.where}, line {line}"

    def block_cost(self) -> ReadCost:
        size = int(np.diff(self._offsets).max())
        cells = min(int(np.diff(self._first_lines).max()) * len(self.names), size)
        # pandas holds two words for each cell, and its values are copied a few times.
        memory = LIBRARY_BYTES + 6 * size + 64 * cells
        return ReadCost(size / (1.5e8 if self._file.seekable else 7e7), memory)

    def fingerprint(self) -> Any:
        spelling = self._spelling
        dialect = [self._delimiter, self._offsets[0], spelling.mark, sorted(spelling.missing)]
        return [self._file.fingerprint(), dialect]

    def locations(self) -> list[str]:
        return [self._file.location]

    def _head(self) -> bytes:
        """Whole lines, enough of them for a header and some rows."""
        for size in (HEAD_BYTES, 4 * LONGEST_LINE):
            with self._file.opened() as stream:
                head = stream.read(size)
            if len(head) < size:
                return head
            if max(head.count(b"\n"), head.count(b"\r")) > 20:
                break
        return head[: _last_row_end(head)]

    def _blocks(self, offset: int) -> Iterator[bytes]:
        size = self._block_bytes
        while len(data := self._file.read(offset, size)) >= size:
            if end := _last_row_end(data):
                yield data[:end]
                offset, size = offset + end, self._block_bytes
            elif (size := 2 * size) > 2 * LONGEST_LINE:
                raise InputError(f"{self.where} has a line of more than 16 MB, which is the limit.")
        if data:
            yield data

    def _index(self, block: bytes) -> None:
        """Without quotes or empty rows, a block's rows are its lines."""
        self._refuse_zeros(block, self._first_lines[-1])
        data = _line_feeds(block)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        plain = b'"' not in data and not self._may_have_empty_rows(data, ends)
        self.counts.append(len(ends) if plain else None)
        self._offsets.append(self._offsets[-1] + len(block))
        self._first_lines.append(self._first_lines[-1] + len(ends))

    def _may_have_empty_rows(self, data: bytes, ends: np.ndarray) -> bool:
        firsts = np.frombuffer(data, np.uint8)[np.append(0, ends[:-1] + 1)]
        return bool(((firsts <= ord('"')) | (firsts == ord(self._delimiter))).any())

    def _data(self, block: int) -> bytes:
        start, stop = self._offsets[block : block + 2]
        return _line_feeds(self._file.read(start, stop - start))

    def _lines(self, data: bytes) -> list[str]:
        try:
            return data.decode().split("\n")
        except UnicodeDecodeError:
            raise not_text(self.where) from None

    def _refuse_zeros(self, data: bytes, first_line: int) -> None:
        """pandas would end a cell there."""
        if (at := data.find(b"\0")) >= 0:
            line = first_line + data.count(b"\n", 0, at)
            raise InputError(
                f"{self.where}, line {line} holds a zero byte, which UTF-8 text does not. Remove "
                f"it, or if the file is UTF-16, give {option('encoding', 'utf-16')}."
            )

    def _refuse_totals(self) -> None:
        """A spreadsheet's last row may sum up the others. A word that others have is a value."""
        block = len(self.counts) - 1
        last_line = self._data(block).rstrip(b'\n\t ,;|"').rpartition(b"\n")[2]
        if not _TOTAL.search(last_line.decode(errors="replace")):
            return
        *others, (line, _, cells) = self._records(block)
        for column, cell in enumerate(cells):
            alone = all(row[column : column + 1] != [cell] for *_, row in others)
            if _TOTAL.fullmatch(cell.strip()) and alone and others:
                raise InputError(
                    f"{self.where}, line {line} looks like a row of totals ({cell.strip()!r}). "
                    "Remove it, or if it is data, move it up."
                )

    def _parsed(self, block: int, numbers: list[int], texts: list[int], check: bool) -> Cells:
        data, width, delimiter = self._data(block), len(self.names), self._delimiter
        # pandas takes the width from the first row, so it is given one that is right.
        data = b"%s\n%s" % (delimiter.join("0" * width).encode(), data)
        if self.counts[block] is None:
            data = self._empty_row.sub(b"", data)
        read = range(width) if check else [*numbers, *texts] or [0]
        types: Any = dict.fromkeys(read, object) | dict.fromkeys(numbers, np.dtype(np.float64))
        with io.BytesIO(data) as stream:
            frame = pandas.read_csv(
                stream,
                sep=r"\s+" if delimiter == " " else delimiter,
                header=None,
                usecols=None if check else sorted(set(read)),
                dtype=np.float64 if len(numbers) == len(types) else types,
                decimal=self._spelling.mark,
                na_values=self._markers,
                keep_default_na=False,
                skipinitialspace=b" " in data,  # which slows parsing by a sixth
                low_memory=False,
            )
        last = max(column for column, name in enumerate(self.names) if name)
        # pandas pads a short row with missing values, and lets a stray quote swallow rows.
        if check and (
            frame[last].isna().any() or (b'"' in data and len(frame) < data.count(b"\n"))
        ):
            for _ in self._records(block):
                pass
        coded = [self._text(frame[column].to_numpy()[1:]) for column in texts]
        if len(numbers) < len(types):
            frame = frame[sorted(numbers)]
        values = frame.to_numpy(np.float64).T[:, 1:]
        in_order = numbers == sorted(numbers)
        return Cells(values if in_order else values[np.searchsorted(frame.columns, numbers)], coded)

    def _cell_by_cell(self, block: int, numbers: list[int], texts: list[int]) -> Cells:
        rows = list(self._records(block))
        values = np.empty((len(numbers), len(rows)))
        for row, (line, _, cells) in enumerate(rows):
            parsed = [self._spelling.number(cells[column]) for column in numbers]
            if None in parsed:
                column = numbers[parsed.index(None)]
                raise self._no_number(line, self.names[column], cells[column])
            values[:, row] = parsed
        columns = [np.array([cells[column] for *_, cells in rows], object) for column in texts]
        return Cells(values, list(map(self._text, columns)))

    def _text(self, cells: np.ndarray) -> Text:
        codes, values = pandas.factorize(cells)
        return Text.of(codes, values, self._spelling.missing)

    def _records(self, block: int) -> Iterator[Record]:
        lines, first = self._lines(self._data(block)), self._first_lines[block]
        width = max(column for column, name in enumerate(self.names) if name) + 1
        line = first
        try:
            for line, last, cells in records(lines, self._delimiter, first):
                if len(cells) < width or "".join(cells[len(self.names) :]).strip():
                    raise InputError(
                        f"{self.where}, line {line} has {len(cells):,} cell(s), but the header has "
                        f"{width:,}. Correct or remove that row; a cell that holds "
                        f"{self._delimiter!r} needs quotes around it."
                    )
                spanned = lines[line - first : last - first + 1]
                if last > line and {s.count(self._delimiter) for s in spanned} == {len(cells) - 1}:
                    raise InputError(
                        f"{self.where}: a quote on line {line} joins the rows down to line {last} "
                        "into one. Close or remove it."
                    )
                yield line, last, cells
        except csv.Error:
            raise InputError(
                f"{self.where} has a cell of more than {csv.field_size_limit():,} characters at "
                f"or after line {line}. Look for a quote that is never closed."
            ) from None

    def _no_number(self, line: int, name: str, cell: str) -> InputError:
        fix = f"If it means a missing value, give {option('missing_values', cell.strip()[:40])}"
        if re.fullmatch(r"[-+\d\s]*[.,][\d.,\s]+", cell):
            fix = f"If the decimal mark is not {self._spelling.mark!r}, give {option('decimal')}"
        return InputError(
            f"{self.where}, line {line}, column {name!r}: {cell[:40]!r} is not a number. Correct "
            f"or remove that row. {fix}. For the whole column, use --text or --drop."
        )


def _line_feeds(data: bytes) -> bytes:
    """With one line feed at the end of every line."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


def _last_row_end(data: bytes) -> int:
    """Just after the last line end that is outside quotes; 0 if there is no line end."""
    ending = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(ending)
    quotes = data.count(b'"', 0, max(end, 0)) if b'"' in data else 0
    while quotes % 2 and (before := data.rfind(ending, 0, end)) >= 0:
        quotes -= data.count(b'"', before, end)
        end = before
    # If every line end seems to be quoted, the quote is a stray one, as in 5".
    return (last if quotes % 2 else end) + 1
