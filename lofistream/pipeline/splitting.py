"""Holding out a share of the rows for testing, and of each class if there are classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import to_host
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.labels import Encoded, Label, Labels
from lofistream.data.reading import option
from lofistream.data.schema import Schema
from lofistream.data.selection import Subset, row_keys
from lofistream.data.source import Source
from lofistream.data.tables.rows import TableRows
from lofistream.data.wrappers import Named
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.engine.table_scan import TableScanner
from lofistream.errors import InputError, some_of
from lofistream.lofi.labelling import distinct_labels


def split_rows(
    source: Source, fraction: float, seed: int, classes: Sequence[Label], runner: Runner
) -> dict[str, Subset]:
    """The rows with the smallest random keys are held out, so their order does not matter.

    With `classes`, those of each class are. That differs from the uniform draw in about √n rows
    a class, and only these are listed. Imputed means then come from the training rows alone.
    """
    held = round(fraction * source.rows)
    if not 0 < held < source.rows:
        raise InputError(
            f"A test fraction of {fraction:g} of {source.rows:,} rows leaves no "
            f"{'training' if held else 'test'} row. Give one nearer to a half."
        )
    test = Subset(source, held, seed)
    if classes:
        features = Features(Encoded(source.only("y"), Labels((), tuple(classes))))
        drawn = ClassCounts(seed, test.last_key, len(classes))
        (counts,) = run_once(features, Pass((drawn,)), runner, "splitting the classes")
        lacking = _quotas(counts.sum(axis=1), held) - counts[:, 1]
        nearest = Crossings(seed, test.last_key, lacking)
        test = test.crossed(*run_once(features, Pass((nearest,)), runner))
    imputed = _with_means_of(source, train := test.others(), runner)
    return {"train": train.over(imputed), "test": test.over(imputed)}


def training_schema(opened: Schema, train: Subset) -> Schema:
    """With the means that the split imputes."""
    return replace(opened, columns=train.base.schema.columns or opened.columns)


def held_out_whole(classes: Sequence[Label], train: Source, runner: Runner) -> list[str]:
    """A warning, if a uniform split has left classes without a training row."""
    trained_on = distinct_labels(train, runner)
    lost = [repr(name) for name in classes if name not in trained_on]
    text = (
        f"Every row of the class(es) {some_of(lost)} was held out, so they cannot be learnt. "
        "Remove data.stratify, or choose another seed."
    )
    return [text] * bool(lost)


def _quotas(sizes: np.ndarray, held: int) -> np.ndarray:
    """Shares of `held` by largest remainder, as far as each class keeps a training row."""
    if not (room := np.maximum(sizes - 1, 0)).any():
        raise InputError(
            "No class has two rows, so none can be held out. Check the label, or if it holds "
            f"amounts, give {option('task', 'regression')}."
        )
    exact = sizes * (held / sizes.sum())
    quotas = np.minimum(exact.astype(np.int64), room)
    for _ in range(min(held, room.sum()) - quotas.sum()):
        quotas[np.where(quotas < room, exact - quotas, -np.inf).argmax()] += 1
    return quotas


def _with_means_of(source: Source, train: Subset, runner: Runner) -> Source:
    if isinstance(source, Named):
        named = source.over(table := _with_means_of(source.base, train, runner))
        named.schema = replace(source.schema, columns=table.schema.columns)
        return named
    if isinstance(source, TableRows):
        return source.with_means_of(train, TableScanner(runner, runner.checkpoints.scope))
    return source


@dataclass(frozen=True)
class _ByKey(Statistic[np.ndarray]):
    seed: int
    last_key: int  # of the rows that the uniform draw holds out

    def classes_and_keys(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        classes = to_host(tile["y"]).clip(0).astype(np.int64)  # two of them are encoded as ±1
        return classes, row_keys(self.seed, tile.start + np.arange(len(tile)))

    def cost(self, fields: Fields) -> Cost:
        return Cost(traffic=200, scratch=100)


@dataclass(frozen=True)
class ClassCounts(_ByKey):
    """[class, 2]: the rows that the uniform draw trains on, and those that it holds out."""

    classes: int

    def add(self, accumulator: np.ndarray | None, tile: Tile) -> np.ndarray:
        classes, keys = self.classes_and_keys(tile)
        counts = np.bincount(2 * classes + (keys <= self.last_key), minlength=2 * self.classes)
        return counts if accumulator is None else accumulator + counts

    def finish(self, total: np.ndarray, rows: int) -> np.ndarray:
        return total.reshape(-1, 2)


@dataclass(frozen=True)
class Crossings(_ByKey):
    """The ascending rows that change sides: those of each class with keys nearest to the last.

    A partial sum is [row, 3]: the class, the distance of the key, and the row's number.
    """

    lacking: np.ndarray  # test rows, for each class; negative if it has too many

    def add(self, accumulator: np.ndarray | None, tile: Tile) -> np.ndarray:
        classes, keys = self.classes_and_keys(tile)
        held, last = keys <= self.last_key, np.uint64(self.last_key)
        distances = np.where(held, last - keys, keys - last)
        rows = np.flatnonzero(np.sign(to_host(self.lacking))[classes] == 1 - 2 * held)
        columns = [classes[rows], distances[rows], tile.start + rows]
        found = np.stack(columns, axis=1, dtype=np.uint64, casting="unsafe")
        return self.merge(found[:0] if accumulator is None else accumulator, found)

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        both = np.concatenate([to_host(first), to_host(second)])
        both = both[np.lexsort((both[:, 1], both[:, 0]))]
        places = np.arange(len(both)) - np.searchsorted(both[:, 0], both[:, 0])
        return both[places < abs(to_host(self.lacking))[both[:, 0]]]

    def finish(self, total: np.ndarray, rows: int) -> np.ndarray:
        return np.sort(to_host(total)[:, 2].astype(np.int64))

    def cost(self, fields: Fields) -> Cost:
        size = 24 * int(abs(to_host(self.lacking)).sum())
        return replace(super().cost(fields), accumulator=4 * size, partial=size)
