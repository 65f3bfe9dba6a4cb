"""Which of a table's columns are features and labels, and which rows can be used."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from lofistream.data.reading import LABEL_NAMES, Reading, Request, option
from lofistream.data.schema import Column, name_key
from lofistream.data.tables.numbers import Spelling
from lofistream.data.tables.table import NUMERIC, Table, Text
from lofistream.errors import InputError, some_of, suggest

_IMAGE_COLUMNS = ("filename", "file", "filepath", "path", "image", "image_id", "image_name")
_USABLE, _DISTINCT = (*NUMERIC, "text", "digits"), "distinct texts"
_UNNAMED = re.compile(r"|Unnamed: 0(\.\d+)*")  # the latter is an index that pandas saved twice


@dataclass(frozen=True)
class Section:
    """The usable rows of a table's section. A missing feature is still NaN, or -1."""

    read: int  # how many rows it had
    origins: np.ndarray  # where each usable one was
    numbers: np.ndarray  # [column, row]
    texts: list[Text]
    labels: np.ndarray | Text
    identifiers: np.ndarray | None


@dataclass(frozen=True)
class Choice:
    table: Table
    features: list[int]
    text: frozenset[int]  # the features and labels that hold it
    labels: list[int]
    identifier: int | None
    missing: str
    markers: frozenset[str]  # of missing values, as the user chose them

    @property
    def numbers(self) -> list[int]:
        return [column for column in self.features if column not in self.text]

    @property
    def texts(self) -> list[int]:
        return [column for column in self.features if column in self.text]

    @property
    def text_label(self) -> bool:
        return bool(self.text.intersection(self.labels))

    def narrowed(self, features: list[int]) -> "Choice":
        return replace(self, features=features, identifier=None)

    def part(self, sections: range) -> "Choice":
        return replace(self, table=self.table.part(sections))

    def section(self, index: int) -> Section:
        numbers, texts = self.numbers, self.texts
        split = len(numbers), len(texts)
        (texts if self.text_label else numbers).extend(self.labels)
        cells = self.table.cells(index, numbers, texts)
        values, coded, rows = cells.numbers, cells.texts, cells.numbers.shape[1]
        if self.markers:
            values, coded = self._unmarked(values, coded)
        origins = np.arange(rows)
        if not (np.isfinite(values).all() and all((text.codes >= 0).all() for text in coded)):
            gaps = np.vstack([~np.isfinite(values), *(text.codes < 0 for text in coded)])
            columns = numbers + texts
            if self.missing == "error":
                row, at = np.argwhere(gaps.T)[0]
                raise self._missing(self.table.place(index, row), columns[at])
            fatal = gaps if self.missing == "drop" else gaps[np.isin(columns, self.labels)]
            origins = np.flatnonzero(~fatal.any(axis=0))
            values, coded = values[:, origins], [text[origins] for text in coded]
        labels = coded[split[1]] if self.text_label else values[split[0] :]
        identifiers = None
        if self.identifier is not None:
            identifiers = self.table.identifiers(index, self.identifier)[origins]
        return Section(rows, origins, values[: split[0]], coded[: split[1]], labels, identifiers)

    def _unmarked(self, values: np.ndarray, texts: list[Text]) -> tuple[np.ndarray, list[Text]]:
        """A marker such as -999 counts in typed columns too, and however it is spelt."""
        numbers = [n for n in map(Spelling(frozenset()).number, self.markers) if n is not None]
        unmarked = [Text.of(text.codes, text.values, self.markers) for text in texts]
        return np.where(np.isin(values, numbers), np.nan, values), unmarked

    def _missing(self, place: str, column: int) -> InputError:
        fix = f"leave such rows out with {option('missing', 'drop')}, or use --missing impute"
        if not self.labels:
            fix = "remove the row. Only a model trained with --missing impute can fill it"
        return InputError(
            f"{place}, column {self.table.names[column]!r}: the value is missing or infinite. "
            f"Fill it in, or {fix}."
        )


def choose_columns(
    table: Table, request: Request, *, labels_only: bool, named: bool
) -> tuple[Choice, list[str]]:
    """The choice, and notes on what the user did not ask for. With `named`, one of the columns
    says which image a row is about."""
    files, like, names = request.files, request.like, _Names(table)
    notes: list[str] = []
    identifier = None
    if named:
        identifier = next((c for name in _IMAGE_COLUMNS for c in names.matches(name)), 0)
    elif request.identifier and not labels_only:
        identifier = names.find(request.identifier, "--id")
    spare = [column for column in range(len(table.names)) if column != identifier]
    labels = spare if labels_only and len(spare) == 1 else _labels(names, request)
    features, text = list[int](), set[int]()
    if like and like.columns and not labels_only:
        features, text = _as_in_training(names, like.columns)
    elif not labels_only:
        features, text = _features(names, files, {*labels, identifier}, notes)
    if like and like.labels:
        text |= set(labels) if like.text_label else set()
    else:
        forced = set(names.expand(files.text, "text")) if labels else set()
        text |= {c for c in labels if c in forced or _holds_text(table, c)}
    if len(labels) > 1 and text.intersection(labels):
        raise InputError("Several label columns must all hold numbers. Give one with --label.")
    if both := set(labels) & set(features):
        raise InputError(f"{table.names[both.pop()]!r} is a feature, so it cannot be the label.")
    missing = files.missing
    if like:  # every row that is to be predicted must stay
        dropping = missing == "drop" and labels
        missing = "drop" if dropping else "impute" if like.imputes else "error"
    markers = frozenset(marker.strip().casefold() for marker in request.markers or ())
    return Choice(table, features, frozenset(text), labels, identifier, missing, markers), notes


def _as_in_training(names: "_Names", columns: tuple[Column, ...]) -> tuple[list[int], set[int]]:
    if lacking := [column.name for column in columns if not names.matches(column.name)]:
        raise InputError(
            f"{names.table.where} lacks the column(s) {some_of(map(repr, lacking))}, which the "
            f"training data has. {suggest(lacking[0], filter(None, names.table.names))}"
        )
    features = [names.find(column.name, "") for column in columns]
    return features, {at for at, column in zip(features, columns, strict=True) if column.values}


def _features(
    names: "_Names", reading: Reading, taken: set[int | None], notes: list[str]
) -> tuple[list[int], set[int]]:
    table, taken = names.table, taken.union(names.expand(reading.drop, "drop"))
    others = [column for column in range(len(table.names)) if column not in taken]
    if index := [table.names[column] for column in others if table.names[column] in table.index]:
        notes.append(f"Left out {some_of(map(repr, index))}, which pandas saved as the index.")
        others = [column for column in others if table.names[column] not in index]
    unnamed = [column for column in others if _UNNAMED.fullmatch(table.names[column])]
    features = [names.find(table.names[c], "") for c in sorted({*others} - {*unnamed})]
    if numbers := some_of(str(column + 1) for column in unnamed):
        notes.append(f"Left out column(s) {numbers}, without a name in the header.")
    forced = set(names.expand(reading.text, "text"))
    text = {column for column in features if column in forced or table.kind(column) == "text"}
    _refuse_unusable(table, features, text, reading.most_values)
    return features, text


def _refuse_unusable(table: Table, features: list[int], text: set[int], most: int) -> None:
    """All that the first rows show, in one message, so that one correction is enough."""
    held = {c: kind for c in features if c not in text and (kind := table.kind(c)) not in _USABLE}
    if text and table.counts:
        first = table.part(range(1)).cells(0, [], columns := sorted(text)).texts
        used = (np.unique(each.codes[each.codes >= 0]) for each in first)
        held |= {c: many_values(most) for c, u in zip(columns, used, strict=True) if len(u) > most}
    if held:
        raise unusable(table.where, {table.names[c]: held[c] for c in sorted(held)})


def many_values(most: int) -> str:
    return f"more than {most:,} {_DISTINCT}"


def unusable(where: str, held: dict[str, str]) -> InputError:
    """`held` says what each of these columns holds."""
    crowded = {kind.endswith(_DISTINCT) for kind in held.values()}
    others = ["raise --most-values"] * (True in crowded)
    others += ["turn such values into numbers, or into categories with --text"] * (False in crowded)
    found = some_of((f"{name!r} holds {kind}" for name, kind in held.items()), 20)
    return InputError(
        f"{where} has columns that cannot be used as they are: {found}. Leave them out with "
        f"{option('drop', ','.join(list(held)[:20]))}. Or {', or '.join(others)}."
    )


def _labels(names: "_Names", request: Request) -> list[int]:
    if request.labelled is False:
        return []
    if given := request.files.label_names or list(request.like.labels if request.like else ()):
        listed = [
            name for one in given for name in ([one] if names.matches(one) else one.split(","))
        ]
        return list(dict.fromkeys(names.find(name, option("y")) for name in listed))
    usual = [name for name in LABEL_NAMES if names.matches(name)]
    if len(usual) != 1:
        columns = some_of(map(repr, filter(None, names.table.names)), 20)
        raise InputError(
            f"Which column of {names.table.where} is the label? Name one of {columns} with "
            f"{option('y')}, or give --no-label."
        )
    return [names.find(usual[0], "")]


def _holds_text(table: Table, label: int) -> bool:
    if (kind := table.kind(label)) not in _USABLE:
        raise InputError(
            f"{table.where}: the label {table.names[label]!r} holds {kind}. Turn it into numbers, "
            f"or treat it as classes with {option('text', table.names[label])}."
        )
    return kind not in NUMERIC


class _Names:
    """A name is matched exactly if it can be, and otherwise by its `name_key`."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for column, name in enumerate(table.names):
            if name:
                self._exact.setdefault(name, []).append(column)
                self._loose.setdefault(name_key(name), []).append(column)

    def matches(self, name: str) -> list[int]:
        return self._exact.get(name) or self._loose.get(name_key(name), [])

    def find(self, name: str, setting: str) -> int:
        if not (found := self.matches(name)):
            raise InputError(
                f"{self.table.where} has no column {name!r}, which {setting} names. "
                + suggest(name, self._exact)
            )
        if len(found) > 1:
            raise InputError(
                f"{self.table.where} has {len(found)} columns called {name!r}. Rename all but one."
            )
        return found[0]

    def expand(self, patterns: list[str], key: str) -> list[int]:
        """Each is a name, a pattern with *, or several of them between commas."""
        found: list[int] = []
        for given in patterns:
            for pattern in [given] if self.matches(given) else given.split(","):
                wild = name_key(pattern).replace("[", "[[]")
                matched = [c for k, cs in self._loose.items() if fnmatchcase(k, wild) for c in cs]
                found += self.matches(pattern) or matched or [self.find(pattern, option(key))]
        return found
