"""What must be known of a whole table before its rows can be numbered and encoded."""

import copy
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.selection import Subset
from lofistream.data.source import ARROW_BYTES, ReadCost, Reader, Source
from lofistream.data.tables.choice import Choice, many_values, unusable
from lofistream.naming import digest

# The planner divides rows, so each section stands for this many, and the first carries its summary.
SPAN = 2**15


@dataclass(frozen=True)
class Summary:
    counts: np.ndarray  # [section, 3]: its number, the rows read and those kept
    values: dict[str, tuple[str, ...]]  # sorted, of each text column that is not known already
    sums: np.ndarray  # [2, column]: of the numbers that are there, and of ones for them
    imputed: int
    unseen: int
    whole_labels: bool
    binary_labels: bool

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            np.concatenate([self.counts, other.counts]),
            {name: tuple(sorted({*v, *other.values[name]})) for name, v in self.values.items()},
            self.sums + other.sums,
            self.imputed + other.imputed,
            self.unseen + other.unseen,
            self.whole_labels and other.whole_labels,
            self.binary_labels and other.binary_labels,
        )

    def within(self, most: int, where: str) -> "Summary":
        """Refusing too many values early also bounds what a summary holds."""
        if many := [name for name, values in self.values.items() if len(values) > most]:
            raise unusable(where, dict.fromkeys(many, many_values(most)))
        return self


class SectionSummaries(Source):
    """`known` has the values of text columns whose encoding is fixed. Others may have `most`.

    `among` has the usable rows that sums are to cover, if not all, and each section's first one.
    """

    libraries = ARROW_BYTES

    def __init__(
        self,
        choice: Choice,
        known: dict[int, frozenset[str]],
        most: int,
        among: tuple[Subset, np.ndarray] | None = None,
    ) -> None:
        # Unless missing values are to be counted, the numbers can wait until the rows are read.
        self._choice = choice.narrowed(
            choice.texts if choice.missing == "error" else choice.features
        )
        self._known, self._among, self.most, self.where = known, among, most, choice.table.where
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
        section = self._choice.table.section_cost()
        return ReadCost(section.seconds / SPAN, section.memory + 8 * rows)

    def fingerprint(self) -> str:
        choice, known = self._choice, [(c, sorted(values)) for c, values in self._known.items()]
        chosen = [choice.features, choice.labels, sorted(choice.text), choice.missing]
        among = self._among and self._among[0].fingerprint()
        table = [choice.table.fingerprint(), self.rows]
        return digest(table, chosen, sorted(choice.markers), known, self.most, among)

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._choice = self._choice.part(range(start // SPAN, (stop - 1) // SPAN + 1))
        return part

    def locations(self) -> list[str]:
        return self._choice.table.locations()

    def summary(self, index: int) -> Summary:
        section = self._choice.section(index)
        present = np.isfinite(section.numbers)
        summed = present
        if self._among:
            rows, starts = self._among
            summed = present & rows.holds(*starts[index : index + 2])
        sums = np.stack([section.numbers.sum(axis=1, where=summed), summed.sum(axis=1)])
        imputed, unseen, values = int(present.size - present.sum()), 0, {}
        for column, text in zip(self._choice.texts, section.texts, strict=True):
            gaps, *uses = np.bincount(text.codes + 1, minlength=len(text.values) + 1).tolist()
            used = {value: count for value, count in zip(text.values, uses, strict=True) if count}
            imputed += gaps
            if column in self._known:
                unseen += sum(n for value, n in used.items() if value not in self._known[column])
            else:
                values[self._choice.table.names[column]] = tuple(sorted(used))
        y = section.labels if isinstance(section.labels, np.ndarray) else np.zeros(0)
        whole = bool(((y == y.round()) & (abs(y) < 2**53)).all())
        counts = np.array([[index, section.read, len(section.origins)]])
        binary = bool(((y == 0) | (y == 1)).all())
        return Summary(counts, values, sums, imputed, unseen, whole, binary).within(
            self.most, self.where
        )
