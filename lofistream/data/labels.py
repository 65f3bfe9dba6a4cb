"""What labels mean, and their encoding as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lofistream.arrays.device import Array, namespace, to_host
from lofistream.arrays.tile import Field
from lofistream.data.reading import option
from lofistream.data.source import ReadCost, Source
from lofistream.data.wrappers import Converted
from lofistream.errors import InputError

Label: TypeAlias = str | bool | int | float
_FEW_CLASSES = 10


@dataclass(frozen=True)
class Labels:
    """Regression on labels of `shape` if there are no `classes`.

    Two classes, or `positive` ones against the rest, are encoded as ±1; more by their index.
    """

    shape: tuple[int, ...]
    classes: tuple[Label, ...] = ()
    positive: tuple[Label, ...] = ()

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def binary(self) -> bool:
        return bool(self.positive) or len(self.classes) == 2

    @property
    def outputs(self) -> int:
        if self.classes:
            return 1 if self.binary else len(self.classes)
        return int(np.prod(self.shape))

    @property
    def encoded(self) -> Field:
        vector = not self.classes and self.outputs > 1
        return Field((self.outputs,) if vector else (), np.dtype(np.float64))

    @property
    def predicted(self) -> Field:
        if self.classes:
            return Field((), self.answers.dtype)
        return Field(self.shape, np.dtype(np.float64))

    def encode(self, y: Array) -> Array:
        if not self.classes:
            return y.astype(np.float64).reshape(-1, *self.encoded.shape)
        codes: dict[Label, int] = {name: index for index, name in enumerate(self.classes)}
        if self.binary:
            codes = {c: 1 if c in (self.positive or self.classes[1:]) else -1 for c in self.classes}
        if y.dtype.kind in "UT":  # sorting text takes five times as long
            return np.fromiter(map(codes.__getitem__, y.ravel().tolist()), np.float64, len(y))
        values, inverse = np.unique(to_host(y).ravel(), return_inverse=True)
        return np.array([codes[value] for value in python_values(values)], np.float64)[inverse]

    def targets(self, encoded: Array) -> Array:
        """What a readout fits, as [row, output]: one-hot for more than two classes."""
        if self.classes and not self.binary:
            return (encoded[:, None] == namespace(encoded).arange(self.outputs)).astype(np.float64)
        return encoded.reshape(len(encoded), -1)

    def decide(self, scores: Array) -> Array:
        """Scores [row, output] -> encoded classes, by sign or arg max."""
        return 2 * (scores[:, 0] > 0) - 1 if self.binary else scores.argmax(axis=1)

    def decode(self, scores: Array) -> np.ndarray:
        """Scores [row, output] -> the caller's own label values, on the host."""
        if not self.classes:
            return to_host(scores).reshape(-1, *self.shape)
        return self.answers[to_host(self.decide(scores)).clip(0)]

    @property
    def answers(self) -> np.ndarray:
        """What can be predicted. Of two, the second is the one encoded as +1."""
        answers: Any = self.classes
        if self.positive:
            rest = [name for name in self.classes if name not in self.positive]
            # A side made of several classes has no value of its own.
            answers = [*rest, *self.positive] if len(self.classes) == 2 else [False, True]
        return np.array(answers, np.dtypes.StringDType() if isinstance(answers[0], str) else None)


def may_be_amounts(classes: Sequence[Label]) -> bool:
    """Sorted classes that are numbered run from 0 or 1 without a gap; ages and prices do not."""
    if (count := len(classes)) <= _FEW_CLASSES or isinstance(classes[0], str):
        return False
    return classes[-1] not in (count - 1, count)


def python_values(values: np.ndarray) -> list[Label]:
    return [v.decode() if isinstance(v, bytes) else v for v in values.tolist()]


class Encoded(Converted):
    """A source whose "y" has been encoded, so that it can go to a device."""

    def __init__(self, base: Source, labels: Labels) -> None:
        super().__init__(base, "y", labels.encoded, labels.classes, labels.positive)
        self._labels = labels

    def convert(self, rows: Array) -> Array:
        return self._labels.encode(rows)

    def read_cost(self, rows: int) -> ReadCost:
        base, size = self.base.read_cost(rows), self.base.fields["y"].nbytes
        seconds = 2e-8 if self._labels.classes or self.device == "cpu" else 0
        return ReadCost(base.seconds + seconds, base.memory + rows * (3 * size + 32))

    def only(self, name: str) -> Source:
        return super().only(name) if name == "y" else self.base.only(name)


class WholeLabels(Converted):
    """Integers again, which a fill value had made floats. Only then do they count as classes."""

    def __init__(self, base: Source) -> None:
        super().__init__(base, "y", Field(base.fields["y"].shape, np.dtype(np.int64)), "whole")

    def convert(self, rows: Array) -> Array:
        if (rows != rows.round()).any():
            raise InputError(
                "Some labels are missing: they hold their array's fill value. Leave such rows "
                f"out with {option('missing', 'drop')}."
            )
        return rows.astype(np.int64)
