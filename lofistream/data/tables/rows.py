"""A table's rows as a source: numbers as they are, and text one-hot."""

import copy
from dataclasses import replace
from itertools import compress

import numpy as np

from lofistream.arrays.tile import Field, row_bytes
from lofistream.data.reading import Request, Scanner, option
from lofistream.data.schema import Column, Schema, lookalikes, names_rows
from lofistream.data.selection import Subset
from lofistream.data.source import ARROW_BYTES, ReadCost, Reader, Source
from lofistream.data.tables.choice import Choice, Section, choose_columns
from lofistream.data.tables.summary import SectionSummaries, Summary
from lofistream.data.tables.table import Table, Text
from lofistream.errors import InputError, some_of, suggest
from lofistream.naming import digest

TABLE_OPTIONS = ("drop", "text", "most_values", "missing", "missing_values", "unseen", "dtype")
TEXT_OPTIONS = (*TABLE_OPTIONS, "delimiter", "decimal", "header_line", "encoding")
_TEXT = np.dtypes.StringDType()
_KEPT_LABELS = 2**21
_WHOLE, _FEW_ROWS = {"integer", "boolean"}, 50


class _Local(dict[int, Section]):
    """Shared by a source's copies in one process. It does not travel."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Local, ()


class TableRows(Source):
    libraries = ARROW_BYTES

    def __init__(
        self, table: Table, request: Request, *, labels_only: bool = False, named: bool = False
    ) -> None:
        choice, notes = choose_columns(table, request, labels_only=labels_only, named=named)
        if not (choice.features or labels_only):
            raise InputError(
                f"{table.where} has no column left for features. If its columns were not told "
                f"apart, give {option('delimiter')}."
            )
        self._choice, self._ignore_unseen = choice, request.files.unseen == "ignore"
        fixed = request.like.columns if request.like and not labels_only else ()
        summary = _summarize(choice, fixed, request)
        counts = [(count or 0, count or 0) for count in table.counts]
        if summary:
            counts = [*summary.counts[summary.counts[:, 0].argsort(), 1:]]
        self._read, kept = np.array(counts, np.int64).reshape(-1, 2).T
        self._starts = np.append(0, np.cumsum(kept))
        self._kept, self._most_kept = _Local(), _KEPT_LABELS // max(len(choice.labels), 1)
        self.rows, self.dropped = int(kept.sum()), int(self._read.sum() - kept.sum())
        if not self.rows:
            cause = "a missing value in every row" if self.dropped else "no rows"
            raise InputError(
                f"{table.where} has {cause}. Check the file, and --drop empty columns."
            )
        self.schema = Schema(
            fixed or _columns(choice, summary),
            tuple(table.names[column] for column in choice.labels),
            text_label=choice.text_label,
            imputes=choice.missing == "impute",
            missing_values=request.markers,
        )
        self.notes = (*table.notes, *notes, *self._counted(summary, new=not fixed))
        if not fixed:
            self.notes += _counters(choice)
        single = all(table.kind(column) in ("single", "boolean") for column in choice.numbers)
        dtype = request.files.dtype.replace("auto", "float32" if single else "float64")
        x = Field((len(self.schema.features),), np.dtype(dtype))
        self.fields = {} if labels_only else {"x": x}
        if choice.labels:
            self.fields |= {"y": _label_field(choice, summary)}
        if choice.identifier is not None:
            self.fields |= {"id": Field((), _TEXT)}

    def with_means_of(self, rows: Subset, scanner: Scanner) -> "TableRows":
        """Imputing the means of these rows alone, which takes a second scan."""
        if not (self._choice.missing == "impute" and self._choice.numbers):
            return self
        choice = self._choice.narrowed(self._choice.numbers)
        summary = scanner.summary(SectionSummaries(choice, {}, 0, (rows, self._starts)))
        means = {column.name: column for column in _columns(choice, summary)}
        other, columns = copy.copy(self), self.schema.columns
        other.schema = replace(self.schema, columns=tuple(means.get(c.name, c) for c in columns))
        return other

    def reader(self) -> Reader:
        held: dict[int, Section] = {}
        widths = [len(column.features) for column in self.schema.columns]
        firsts = dict(zip(self._choice.features, np.cumsum([0, *widths]).tolist(), strict=False))
        texts = [firsts[column] for column in self._choice.texts]
        numbers = [firsts[c] for c in self._choice.numbers] if texts else slice(None)

        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            new = np.zeros if texts else np.empty
            out = {n: new((stop - start, *f.shape), f.dtype) for n, f in self.fields.items()}
            for index in range(self._section_of(start), self._section_of(stop - 1) + 1):
                if index not in held:
                    held.clear()
                    held[index] = self._encoded(index) if "x" in out else self._labelled(index)
                section, first = held[index], int(self._starts[index])
                rows = slice(max(start - first, 0), min(stop - first, len(section.origins)))
                into = slice(first + rows.start - start, first + rows.stop - start)
                if "x" in out:
                    x = out["x"][into]
                    with np.errstate(over="ignore"):  # the pass names the row
                        x[:, numbers] = section.numbers[:, rows].T
                    for left, text in zip(texts, section.texts, strict=True):
                        present = np.flatnonzero((codes := text.codes[rows]) >= 0)
                        x[present, left + codes[present]] = 1
                if "y" in out:
                    out["y"][into] = _label_rows(section, rows, self.fields["y"])
                if "id" in out and section.identifiers is not None:
                    out["id"][into] = section.identifiers[rows]
            return out

        return read

    def read_cost(self, rows: int) -> ReadCost:
        section = self._choice.table.section_cost()
        labels = 8 * min(self.rows * len(self._choice.labels), _KEPT_LABELS)
        seconds = section.seconds * len(self._read) / self.rows
        return ReadCost(seconds, section.memory + labels + rows * row_bytes(self.fields))

    def fingerprint(self) -> str:
        choice, types = self._choice, [str(field.dtype) for field in self.fields.values()]
        chosen = [choice.features, choice.labels, choice.identifier, choice.missing]
        return digest(choice.table.fingerprint(), chosen, self.schema.as_json(), types)

    def only(self, name: str) -> Source:
        one = copy.copy(self)
        one.fields = {name: self.fields[name]}
        return one

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._choice = self._choice.part(
            range(self._section_of(start), self._section_of(stop - 1) + 1)
        )
        return part

    def locations(self) -> list[str]:
        return self._choice.table.locations()

    def locate(self, name: str, row: int) -> str:
        index = self._section_of(row)
        origins = self._choice.section(index).origins
        return self._choice.table.place(index, int(origins[row - self._starts[index]]))

    def _section_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _labelled(self, index: int) -> Section:
        """A run goes over the labels many times, so those of the first rows are parsed once."""
        if "id" in self.fields or self._starts[index + 1] > self._most_kept:
            return self._encoded(index)
        if index not in self._kept:
            whole = self._encoded(index)
            rows, labels = np.broadcast_to(0, whole.origins.shape), copy.deepcopy(whole.labels)
            self._kept[index] = Section(whole.read, rows, np.empty(0), [], labels, None)
        return self._kept[index]

    def _encoded(self, index: int) -> Section:
        """With missing numbers filled, and text as indexes into the schema's values."""
        choice, kept = self._choice, self._starts[index + 1] - self._starts[index]
        if list(self.fields) == ["y"] and kept == self._read[index]:
            choice = choice.narrowed([])
        section = choice.section(index)
        if len(section.origins) != kept:
            raise InputError(f"{choice.table.where} changed while it was being read. Try again.")
        if "x" not in self.fields:
            return section
        columns, numbers = self.schema.columns, section.numbers
        if choice.missing == "impute":
            means = np.array([column.mean for column in columns if not column.values], np.float64)
            numbers = np.where(np.isfinite(numbers), numbers, means[:, None])
        pairs = zip((column for column in columns if column.values), section.texts, strict=True)
        texts = [self._recoded(column, text, index, section) for column, text in pairs]
        return Section(
            section.read, section.origins, numbers, texts, section.labels, section.identifiers
        )

    def _recoded(self, column: Column, text: Text, index: int, section: Section) -> Text:
        places = {value: place for place, value in enumerate(column.values)}
        codes = np.array([*(places.get(value, -1) for value in text.values), -1])[text.codes]
        if not self._ignore_unseen and len(new := np.flatnonzero((codes < 0) & (text.codes >= 0))):
            value = text.values[text.codes[new[0]]]
            raise InputError(
                f"{self._choice.table.place(index, int(section.origins[new[0]]))}, column "
                f"{column.name!r}: the training data has no {value!r}. "
                f"{suggest(value, column.values)} To encode new values as none of the known ones, "
                f"give {option('unseen', 'ignore')}."
            )
        return Text(codes, list(column.values))

    def _counted(self, summary: Summary | None, *, new: bool) -> list[str]:
        coded = [f"{c.name} ({len(c.values)} values)" for c in self.schema.columns if c.values]
        counts = {
            "Dropped {:,} row(s) with missing values.": self.dropped,
            "Imputed {:,} missing value(s).": summary and summary.imputed,
            "Ignored {:,} text value(s) that the training data lacks.": summary and summary.unseen,
        }
        notes = [text.format(count) for text, count in counts.items() if count]
        for column in self.schema.columns if new else ():
            notes += lookalikes(column.values, f"The column {column.name!r}")
        return [f"One-hot encoded: {some_of(coded, 10)}."] * bool(coded and new) + notes


def _counters(choice: Choice) -> tuple[str, ...]:
    """A note on features that rise by one in each of the first rows, whatever they are called."""
    table = choice.table
    named = {c for c in choice.numbers if names_rows(table.names[c])}  # they get a warning
    whole = [c for c in choice.numbers if table.kind(c) == "integer" and c not in named]
    first = table.part(range(1)).cells(0, whole, []).numbers if whole else np.empty((0, 0))
    if first.shape[1] < _FEW_ROWS:
        return ()
    rises = (np.diff(first[:, :_FEW_ROWS]) == 1).all(axis=1)
    rising = [table.names[column] for column in compress(whole, rises)]
    return tuple(
        f"The feature {name!r} only counts the rows. Leave it out with {option('drop', name)}."
        for name in rising[:5]
    )


def _label_field(choice: Choice, summary: Summary | None) -> Field:
    """Labels that are written as integers stay integers, as that makes them classes."""
    kinds = {choice.table.kind(column) for column in choice.labels}
    dtype: np.dtype = _TEXT if choice.text_label else np.dtype(np.float64)
    if summary and not choice.text_label and summary.whole_labels and kinds <= _WHOLE:
        dtype = np.dtype(bool if kinds == {"boolean"} and summary.binary_labels else np.int64)
    return Field((len(choice.labels),) * (len(choice.labels) > 1), dtype)


def _label_rows(section: Section, rows: slice, field: Field) -> np.ndarray:
    if isinstance(section.labels, Text):
        return section.labels[rows].strings()
    return section.labels[:, rows].T.reshape(-1, *field.shape).astype(field.dtype)


def _summarize(choice: Choice, fixed: tuple[Column, ...], request: Request) -> Summary | None:
    """Nothing, if the table's index and first rows tell all that is needed."""
    table = choice.table
    whole = not choice.text_label and any(table.kind(column) in _WHOLE for column in choice.labels)
    needed = whole or choice.texts or choice.missing != "error" or None in table.counts
    if not (needed and table.counts):
        return None
    known = {at: frozenset(c.values) for at, c in zip(choice.features, fixed, strict=False)}
    return request.scanner.summary(SectionSummaries(choice, known, request.files.most_values))


def _columns(choice: Choice, summary: Summary | None) -> tuple[Column, ...]:
    names, values = choice.table.names, summary.values if summary else {}
    empty = [column for column in choice.texts if not values[names[column]]]
    means = {}
    if summary and choice.missing == "impute":
        for column, total, count in zip(choice.numbers, *summary.sums.tolist(), strict=True):
            # Rounded, so that how the sum was divided among lanes does not show.
            means[column] = float(f"{total / max(count, 1):.12g}")
            empty += [column] * (not count)
    if empty:
        raise InputError(
            f"{choice.table.where}: the column {names[empty[0]]!r} has no values to train on. "
            f"Leave it out with {option('drop', names[empty[0]])}."
        )
    return tuple(Column(names[c], values.get(names[c], ()), means.get(c)) for c in choice.features)
