"""Parquet files as a table."""

import copy
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow
from pyarrow import types
from pyarrow.parquet import ParquetFile, read_metadata

from lofistream.data.files.file_bytes import Cursor, Cursors, damaged, file_path, stamp
from lofistream.data.places import is_url
from lofistream.data.reading import option
from lofistream.data.source import ReadCost
from lofistream.data.tables.arrow import as_numbers, as_text
from lofistream.data.tables.table import DATES, MOST_COLUMNS, Cells, Table, Text, section_rows
from lofistream.errors import InputError, some_of

_BUFFER_BYTES, _PAGES_BYTES = 2**16, 2**22  # of one column: read ahead; pages, coded and decoded
_EMPTY = frozenset({""})


class ParquetFiles(Table):
    """A section is a batch of one row group. A folder's name `key=value` is a column too, and a
    column of lists is one column for each entry."""

    def __init__(self, where: str, files: list[str]) -> None:
        self.where, self._files, self._cursors = where, files, Cursors()
        self._stamps = [tuple(stamp(file)) for file in files]
        self._keys = [_partition_keys(os.path.relpath(file, where)) for file in files]
        self._parts: list[tuple[str, int | None]] = []  # of each column: its field, and its entry
        self._lengths: dict[str, int] = {}
        self._kinds: list[str] = []
        self._describe()
        self.names = [name if at is None else f"{name}[{at}]" for name, at in self._parts]
        if len(self.names) > MOST_COLUMNS:
            raise InputError(
                f"{where} has {len(self.names):,} columns; the limit is {MOST_COLUMNS:,}."
            )
        self._batch_rows = section_rows(len(self.names))
        self._sections: list[tuple[int, int, int, int]] = []  # file, row group, batch, first row
        self.counts, self._group_bytes = [], 0
        for file in range(len(files)):
            self._add_sections(file)
        self._stop = len(self._sections)  # of the sections that will be read
        if files != [where]:
            self.notes = (f"Read {some_of(os.path.relpath(file, where) for file in files)}.",)

    def kind(self, column: int) -> str:
        return self._kinds[column]

    def cells(self, section: int, numbers: list[int], texts: list[int]) -> Cells:
        file, rows = self._sections[section][0], self.counts[section] or 0
        fields = dict.fromkeys(self._parts[column][0] for column in (*numbers, *texts))
        keys = self._keys[file]
        stored = tuple(name for name in fields if name not in keys)
        arrays = {name: pyarrow.repeat(keys[name], rows) for name in fields if name in keys}
        if stored:
            batch = self._batch(section, stored)
            arrays |= dict(zip(batch.schema.names, batch.columns, strict=True))
        entries = {n: self._entries(section, n, arrays[n]) for n in fields if n in self._lengths}
        parts = [self._parts[column] for column in numbers]
        plain = [self._numeric(file, name, arrays[name]) for name, at in parts if at is None]
        values = as_numbers(plain, rows)
        if entries:
            others = iter(values)
            columns = [next(others) if at is None else entries[name][:, at] for name, at in parts]
            values = np.array(columns, np.float64).reshape(-1, rows)
        return Cells(values, [self._text(file, self.names[c], arrays) for c in texts])

    def part(self, sections: range) -> Table:
        own = copy.copy(self)
        own._cursors, own._stop = Cursors(), sections.stop
        return own

    def place(self, section: int, row: int) -> str:
        file, *_, first = self._sections[section]
        return f"{self._files[file]}, row {first + row}"

    def section_cost(self) -> ReadCost:
        size = 8 * len(self.names) * max(filter(None, self.counts), default=0)
        pages = min(2 * self._group_bytes, _PAGES_BYTES * len(self._lengths or self.names))
        return ReadCost(size / 5e8, 4 * size + pages)

    def fingerprint(self) -> Any:
        return [self._stamps, self._keys]

    def locations(self) -> list[str]:
        return [self.where]

    def _describe(self) -> None:
        schema = self._metadata(0).schema.to_arrow_schema()
        listed_index = (schema.pandas_metadata or {}).get("index_columns", ())
        self.index = tuple(name for name in listed_index if isinstance(name, str))
        for field in schema:
            kind = _kind(field.type)
            if re.fullmatch(r"__(index_level_\d+|null_dask_index)__", field.name):
                continue
            listed = types.is_list, types.is_large_list, types.is_fixed_size_list
            if any(test(field.type) for test in listed) and (length := self._length(field)):
                self._lengths[field.name] = length
                self._parts += [(field.name, at) for at in range(length)]
                self._kinds += [_kind(field.type.value_type)] * length
            else:
                self._parts.append((field.name, None))
                self._kinds.append(kind)
        for key in self._keys[0]:
            if key not in schema.names:
                whole = all(re.fullmatch(r"-?\d+", keys.get(key) or "0") for keys in self._keys)
                self._parts.append((key, None))
                self._kinds.append("integer" if whole else "text")

    def _length(self, field: Any) -> int:
        """Of the first list in a column of lists of numbers."""
        if _kind(field.type.value_type) not in ("number", "single", "integer"):
            return 0
        with self._naming_damage(0), self._open(0) as file:
            first = next(file.iter_batches(1, columns=[field.name], use_threads=False), None)
        return len(first[0][0].as_py() or ()) if first else 0

    def _add_sections(self, file: int) -> None:
        metadata, first = self._metadata(file), 0
        held = {*metadata.schema.to_arrow_schema().names, *self._keys[file]}
        differing = held ^ {name for name, _ in self._parts}
        if odd := sorted(name for name in differing if not name.startswith("__")):
            raise InputError(
                f"{self._files[file]} and {self._files[0]} differ in the columns "
                f"{some_of(map(repr, odd))}. Keep only the parts of one table in the folder."
            )
        for group in range(metadata.num_row_groups):
            rows = metadata.row_group(group).num_rows
            self._group_bytes = max(self._group_bytes, metadata.row_group(group).total_byte_size)
            for batch in range(math.ceil(rows / self._batch_rows)):
                self._sections.append((file, group, batch, first + batch * self._batch_rows))
                self.counts.append(min(self._batch_rows, rows - batch * self._batch_rows))
            first += rows

    def _batch(self, section: int, fields: tuple[str, ...]) -> Any:
        """A row group can only be read from its start, and may be far larger than memory."""
        file, group, batch, _ = self._sections[section]
        with self._naming_damage(file):
            if not (cursor := self._cursors.take(key := (file, group, fields), batch)):
                self._cursors.close_oldest()  # each holds pages of every column
                cursor = Cursor(None, key, -1)
                cursor.stream = cursor.closing.enter_context(self._open(file)).iter_batches(
                    self._batch_rows, [group], list(fields), use_threads=False
                )
            while cursor.start < batch:
                cursor.start, cursor.last = cursor.start + 1, next(cursor.stream)
        found = cursor.last
        if section + 1 < self._stop and self._sections[section + 1][2]:
            self._cursors.give(cursor)
        else:  # its pages may be the most that the process holds
            del cursor
            pyarrow.default_memory_pool().release_unused()
        return found

    def _entries(self, section: int, name: str, array: Any) -> np.ndarray:
        lengths = array.value_lengths().fill_null(0).to_numpy()
        if len(wrong := np.flatnonzero(lengths != self._lengths[name])):
            raise InputError(
                f"{self.place(section, wrong[0])}, column {name!r}: the list has "
                f"{lengths[wrong[0]]} entries, but the first has {self._lengths[name]}. Give all "
                "lists one length."
            )
        return array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), -1)

    def _numeric(self, file: int, name: str, array: Any) -> Any:
        """Arrow could also make numbers of some times, which are not."""
        if types.is_floating(array.type):
            return array
        with suppress(pyarrow.ArrowException):
            if not types.is_temporal(array.type):
                return array.cast("float64", safe=False)
        raise InputError(
            f"{self._files[file]}: the column {name!r} holds {array.type}, where numbers are "
            f"needed. Convert it, or leave it out with {option('drop', name)}."
        )

    def _text(self, file: int, name: str, arrays: dict[str, Any]) -> Text:
        if name not in arrays or arrays[name].type.num_fields:
            raise InputError(f"{self._files[file]}: {name!r} is nested, so it cannot be text.")
        return as_text(arrays[name], _EMPTY)

    def _metadata(self, file: int) -> Any:
        with self._naming_damage(file):
            return _metadata(self._files[file], self._stamps[file])

    @contextmanager
    def _open(self, file: int) -> Iterator[Any]:
        options = {"pre_buffer": False, "page_checksum_verification": True}
        with _handle(self._files[file]) as handle:
            yield ParquetFile(
                handle, metadata=self._metadata(file), buffer_size=_BUFFER_BYTES, **options
            )

    @contextmanager
    def _naming_damage(self, file: int) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, StopIteration) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise damaged(self._files[file], " ".join(str(error).split())) from None


def _handle(location: str) -> Any:
    return file_path(location).open("rb") if is_url(location) else pyarrow.OSFile(location)


@lru_cache(maxsize=8)
def _metadata(location: str, _stamp: tuple[Any, ...]) -> Any:
    with _handle(location) as handle:
        return read_metadata(handle)


def _kind(stored: Any) -> str:
    if types.is_floating(stored) or types.is_decimal(stored) or types.is_null(stored):
        return "single" if str(stored) in ("float", "halffloat") else "number"
    if types.is_integer(stored) or types.is_boolean(stored):
        return "integer" if types.is_integer(stored) else "boolean"
    if types.is_dictionary(stored) or str(stored) in ("string", "large_string", "string_view"):
        return "text"
    return DATES if types.is_temporal(stored) else f"values of the type {stored}"


def _partition_keys(path: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
