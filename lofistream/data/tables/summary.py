"""What must be known of a whole table before its rows can be numbered and encoded."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.reading import option
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.data.tables.choice import Choice
from lofistream.errors import InputError, some_of
from lofistream.naming import digest

# The planner divides rows, so each block stands for this many, and the first carries its summary.
SPAN = 2**15


@dataclass(frozen=True)
class Summary:
    counts: dict[int, tuple[int, int]]  # for each block, the rows read and those kept
    values: dict[int, set[str]]  # of each text column, without those that are known already
    sums: np.ndarray  # [2, column]: of the numbers that are there, and of ones for them
    imputed: int
    unseen: int
    whole_labels: bool
    binary_labels: bool

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.counts | other.counts,
            {column: values | other.values[column] for column, values in self.values.items()},
            self.sums + other.sums,
            self.imputed + other.imputed,
            self.unseen + other.unseen,
            self.whole_labels and other.whole_labels,
            self.binary_labels and other.binary_labels,
        )


class BlockSummaries(Source):
    """`known` has the values of text columns whose encoding is fixed. Others may have `most`.

    `among` gives the usable rows of a block that its sums are to cover, if not all.
    """

    def __init__(
        self,
        choice: Choice,
        known: dict[int, frozenset[str]],
        most: int,
        among: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        # Unless missing values are to be counted, the numbers can wait until the rows are read.
        self._whole = choice.missing != "error"
        self._choice = choice.narrowed(choice.features if self._whole else choice.texts)
        self._known, self._most, self._among = known, most, among
        self.rows, self.chunk_rows = SPAN * len(choice.table.counts), SPAN
        self.fields = {"summary": Field((), np.dtype(object))}

    def reader(self) -> Reader:
        def read(start: int, stop: int) -> dict[str, np.ndarray]:
            summaries = np.empty(stop - start, object)
            for row in range(start + -start % SPAN, stop, SPAN):
                summaries[row - start] = self.summary(row // SPAN)
            return {"summary": summaries}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        block = self._choice.table.block_cost()
        return ReadCost(block.seconds / SPAN, block.memory + 8 * rows)

    def fingerprint(self) -> str:
        return digest(self._choice.table.fingerprint(), self._choice.features, self._choice.labels)

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._choice = self._choice.for_lane()
        return part

    def locations(self) -> list[str]:
        return self._choice.table.locations()

    def summary(self, index: int) -> Summary:
        block = self._choice.block(index, check=self._whole)
        present = np.isfinite(block.numbers)
        summed = present & self._among(index) if self._among else present
        sums = np.stack([block.numbers.sum(axis=1, where=summed), summed.sum(axis=1)])
        imputed, unseen, values = int(present.size - present.sum()), 0, {}
        for column, text in zip(self._choice.texts, block.texts, strict=True):
            gaps, *uses = np.bincount(text.codes + 1, minlength=len(text.values) + 1).tolist()
            used = {value: count for value, count in zip(text.values, uses, strict=True) if count}
            imputed += gaps
            if column in self._known:
                unseen += sum(n for value, n in used.items() if value not in self._known[column])
            else:
                values[column] = set(used)
        y = block.labels if isinstance(block.labels, np.ndarray) else np.zeros(0)
        whole = bool(((y == y.round()) & (abs(y) < 2**53)).all())
        counts = {index: (block.read, len(block.origins))}
        binary = bool(((y == 0) | (y == 1)).all())
        return self.checked(Summary(counts, values, sums, imputed, unseen, whole, binary))

    def checked(self, summary: Summary) -> Summary:
        """Refusing early also bounds what a summary holds."""
        table = self._choice.table
        if many := [table.names[c] for c, v in summary.values.items() if len(v) > self._most]:
            raise InputError(
                f"{table.where}: the text column(s) {some_of(map(repr, many))} have more than "
                f"{self._most:,} distinct values, the limit for one-hot encoding. Leave them out "
                f"with {option('drop', ','.join(many[:5]))}, or raise --most-values."
            )
        return summary
