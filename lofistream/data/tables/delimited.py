"""CSV and its relatives as a table."""

import codecs
import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from lofistream.data.files.file_bytes import Bytes, not_text
from lofistream.data.reading import Reading, Scanner, option
from lofistream.data.source import ReadCost
from lofistream.data.tables.arrow import as_text
from lofistream.data.tables.dialect import Dialect, Record, find_dialect, records
from lofistream.data.tables.parsing import Parsed, parse_any, parse_plain, single_spaced
from lofistream.data.tables.table import Cells, Table, Text
from lofistream.errors import InputError
from lofistream.naming import digest

SECTION_BYTES, HEAD_BYTES, LONGEST_LINE = 2**21, 2**20, 2**24
_COLUMN_BYTES = 2**9  # each column of a section has its cost, so wide tables get larger ones
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|summe|gesamt|somme|totale):?", re.I)


class DelimitedText(Table):
    """Arrow parses a section. One that it cannot is read cell by cell, which also names a fault."""

    def __init__(
        self, file: Bytes, reading: Reading, known: Collection[str], scanner: Scanner
    ) -> None:
        self._file, self.where = file, file.where
        self._refuse_zeros(head := self._head(), 1)
        dialect = find_dialect(self._lines(_line_feeds(head)), reading, known, self.where)
        self._delimiter, self._spelling = dialect.delimiter, dialect.spelling
        self.names = dialect.names
        columns = list(itertools.zip_longest(*dialect.sample, fillvalue=""))
        columns += [()] * (len(self.names) - len(columns))
        distinct = [{cell.strip().casefold() for cell in set(cells)} for cells in columns]
        self._kinds = list(map(self._spelling.kind, distinct))
        self._irregular = {  # the columns that `parse_plain` would fail on
            column
            for column, values in enumerate(distinct)
            if self._kinds[column] == "boolean" or values & self._spelling.missing
        }
        spelt = {s for v in ("", *reading.missing_values) for s in (v, v.lower(), v.upper())}
        self._markers = [*spelt, *(f" {marker}" for marker in spelt)]
        # Rows may lack, or have, a last delimiter that the header has not.
        self._named = max(column for column, name in enumerate(self.names) if name) + 1
        self._width = min(max(len(dialect.sample[0]), self._named), len(self.names))
        self._empty_row = re.compile(
            rb'\n(?:[ \t%s]|"")*(?=\n)' % re.escape(self._delimiter.encode())
        )
        if dialect.titles:
            self.notes = (f"Skipped {dialect.titles} title row(s) above the header.",)
        self._section_bytes = min(
            max(SECTION_BYTES, _COLUMN_BYTES * len(self.names)), 8 * SECTION_BYTES
        )
        header = sum(map(len, head.splitlines(keepends=True)[: dialect.header_lines]))
        name = digest(file.fingerprint(), header, self._delimiter, self._section_bytes)
        index = scanner.once(f"index-{name}", lambda: self._index(header, dialect, scanner))
        self._offsets, self._first_lines = index[:, 0].tolist(), index[:, 1].tolist()
        self.counts = [count if count >= 0 else None for count in index[1:, 2].tolist()]
        self._refuse_totals()

    def kind(self, column: int) -> str:
        return self._kinds[column]

    def cells(self, section: int, numbers: list[int], texts: list[int]) -> Cells:
        missing = self._spelling.missing
        if parsed := self._parsed(section, numbers, texts):
            with suppress(UnicodeError):
                return Cells(parsed[0], [as_text(column, missing) for column in parsed[1]])
        rows = list(self._records(section))
        values = np.empty((len(rows), len(numbers)))
        for row, (line, _, cells) in enumerate(rows):
            found = [self._spelling.number(cells[column]) for column in numbers]
            if None in found:
                column = numbers[found.index(None)]
                raise self._no_number(line, self.names[column], cells[column])
            values[row] = found
        written = ([cells[column] for *_, cells in rows] for column in texts)
        return Cells(values.T, [Text.of(np.arange(len(rows)), each, missing) for each in written])

    def identifiers(self, section: int, column: int) -> np.ndarray:
        cells = None
        if parsed := self._parsed(section, [], [column]):
            with suppress(UnicodeError):
                cells = parsed[1][0].to_pylist()
        cells = cells or [row[column] for *_, row in self._records(section)]
        composed = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        return np.array(composed, np.dtypes.StringDType())

    def place(self, section: int, row: int) -> str:
        line = next(itertools.islice(self._records(section), row, None))[0]
        return f"{self.where}, line {line}"

    def section_cost(self) -> ReadCost:
        size = int(np.diff(self._offsets).max())
        cells = min(int(np.diff(self._first_lines).max()) * len(self.names), size)
        memory = 6 * size + 64 * cells
        return ReadCost(size / (2e8 if self._file.seekable else 8e7), memory)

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

    def _sections(self, offset: int) -> Iterator[bytes]:
        size = self._section_bytes
        while len(data := self._file.read(offset, size)) >= size:
            if end := _last_row_end(data):
                yield data[:end]
                offset, size = offset + end, self._section_bytes
            elif (size := 2 * size) > 2 * LONGEST_LINE:
                raise InputError(f"{self.where} has a line of more than 16 MB, which is the limit.")
        if data:
            yield data

    def _index(self, offset: int, dialect: Dialect, scanner: Scanner) -> np.ndarray:
        """For the header and each section: the next byte, the next line, and its rows or else -1.

        Without quotes or empty rows, a section's rows are its lines.
        """
        # Once glibc has freed a buffer this large, it keeps those of sections for reuse, which
        # halves the time of indexing.
        np.empty(8 * SECTION_BYTES, np.uint8)
        index = [(offset, line := dialect.header_lines + 1, 0)]
        for section in self._sections(offset):
            self._refuse_zeros(section, line)
            data = _line_feeds(section)
            ends = _positions(data, "\n")
            plain = b'"' not in data and not self._may_have_empty_rows(data, ends)
            offset, line = offset + len(section), line + len(ends)
            index.append((offset, line, len(ends) if plain else -1))
            scanner.waiting(f"indexing {self.where}")
        return np.array(index)

    def _may_have_empty_rows(self, data: bytes, ends: np.ndarray) -> bool:
        characters, starts = np.frombuffer(data, np.uint8), np.append(0, ends[:-1] + 1)
        first, second = characters[starts], characters.take(starts + 1, mode="clip")
        blank = (first <= ord(" ")) | (first == ord(self._delimiter))
        return bool((blank | ((first == ord('"')) & (second == first))).any())

    def _has_late_quote(self, data: bytes) -> bool:
        """Arrow would take a quote that follows a cell's leading spaces for text."""
        spaced = (np.frombuffer(data, np.uint8)[_positions(data, '"') - 1] == ord(" ")).any()
        late = rb'[\n%s] +"' % re.escape(self._delimiter.encode())
        return bool(spaced and re.search(late, b"\n" + data))

    def _data(self, section: int) -> bytes:
        start, stop = self._offsets[section : section + 2]
        return _line_feeds(self._file.read(start, stop - start))

    def _lines(self, data: bytes) -> list[str]:
        try:
            return data.decode().split("\n")
        except UnicodeDecodeError:
            raise not_text(self.where) from None

    def _refuse_zeros(self, data: bytes, first_line: int) -> None:
        if (at := data.find(b"\0")) >= 0:
            line = first_line + data.count(b"\n", 0, at)
            raise InputError(
                f"{self.where}, line {line} holds a zero byte, which UTF-8 text does not. Remove "
                f"it, or if the file is UTF-16, give {option('encoding', 'utf-16')}."
            )

    def _refuse_totals(self) -> None:
        """A spreadsheet's last row may sum up the others. A word that others have is a value."""
        section = len(self.counts) - 1
        last_line = self._data(section).rstrip(b'\n\t ,;|"').rpartition(b"\n")[2]
        if not _TOTAL.search(last_line.decode(errors="replace")):
            return
        *others, (line, _, cells) = self._records(section)
        for column, cell in enumerate(cells):
            alone = all(row[column : column + 1] != [cell] for *_, row in others)
            if _TOTAL.fullmatch(cell.strip()) and alone and others:
                raise InputError(
                    f"{self.where}, line {line} looks like a row of totals ({cell.strip()!r}). "
                    "Remove it, or if it is data, move it up."
                )

    def _parsed(self, section: int, numbers: list[int], texts: list[int]) -> Parsed | None:
        data, delimiter, mark = self._data(section), self._delimiter, self._spelling.mark
        if (lines := self.counts[section]) is None:
            lines = len(ends := _positions(data, "\n"))
            if self._may_have_empty_rows(data, ends):
                data = self._empty_row.sub(b"", b"\n" + data)[1:]
                lines = data.count(b"\n")
        data = single_spaced(data) if delimiter == " " else data
        quoted = b'"' in data
        if not quoted and mark == "." and self._irregular.isdisjoint(numbers):
            with suppress(ValueError):
                return parse_plain(data, delimiter, self._width, numbers, texts)
        if quoted and delimiter != " " and self._has_late_quote(data):
            return None
        kinds = {column: self._kinds[column] for column in numbers}
        try:
            parsed = parse_any(data, delimiter, self._width, kinds, texts, mark, self._markers)
        except ValueError:
            return None
        # A stray quote swallows rows.
        rows = parsed[0].shape[1]
        if quoted and rows < lines and rows != sum(1 for _ in self._records(section)):
            return None
        return parsed

    def _records(self, section: int) -> Iterator[Record]:
        lines, first = self._lines(self._data(section)), self._first_lines[section]
        line, width = first, self._named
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


def _positions(data: bytes, character: str) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord(character))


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
