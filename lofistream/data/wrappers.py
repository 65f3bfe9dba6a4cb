"""Sources that hand on another's rows, changed in some way."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from lofistream.arrays.device import Array, Device
from lofistream.arrays.tile import Field, Fields
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import InputError
from lofistream.naming import digest


class Wrapper(Source):
    """It is like its `base` in all that a subclass does not say."""

    def __init__(self, base: Source) -> None:
        self.base, self.rows, self.chunk_rows = base, base.rows, base.chunk_rows
        self.fields, self.device, self.needs_task = self._fields(base), base.device, base.needs_task
        self.libraries = base.libraries

    def read_cost(self, rows: int) -> ReadCost:
        return self.base.read_cost(rows)

    def only(self, name: str) -> Source:
        return self.over(self.base.only(name))

    def part(self, start: int, stop: int) -> Source:
        return self.over(self.base.part(start, stop))

    def near(self, device: Device) -> Source:
        return self.over(self.base.near(device))

    def locations(self) -> list[str]:
        return self.base.locations()

    def locate(self, name: str, row: int) -> str:
        return self.base.locate(name, row)

    def over(self, base: Source) -> Self:
        """The same, around another form of the base."""
        other = copy.copy(self)
        other.base, other.fields, other.device = base, self._fields(base), base.device
        return other

    def _fields(self, base: Source) -> Fields:
        return base.fields


class Renamed(Wrapper):
    """The one array of `base`, as `name`, so that it can lie beside one of its own name."""

    def __init__(self, base: Source, name: str) -> None:
        (self._own,), self._name = base.fields, name
        super().__init__(base)

    def reader(self) -> Reader:
        read = self.base.reader()
        return lambda start, stop: {self._name: read(start, stop)[self._own]}

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), self._name)

    def only(self, name: str) -> Source:
        return self

    def locate(self, name: str, row: int) -> str:
        return f"the {self._name} features: {self.base.locate(self._own, row)}"

    def _fields(self, base: Source) -> Fields:
        return {self._name: base.fields[self._own]}


class Converted(Wrapper):
    """With the array `name` turned into `field`. `rule` says how, for the fingerprint."""

    def __init__(self, base: Source, name: str, field: Field, *rule: object) -> None:
        self._name, self._field, self._rule = name, field, rule
        super().__init__(base)
        self.schema, self.notes, self.dropped = base.schema, base.notes, base.dropped

    @abstractmethod
    def convert(self, rows: Array) -> Array: ...

    def reader(self) -> Reader:
        read_base = self.base.reader()

        def read(start: int, stop: int) -> dict[str, Array]:
            arrays = read_base(start, stop)
            return {**arrays, self._name: self.convert(arrays[self._name])}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        base, size = self.base.read_cost(rows), self._field.nbytes
        return ReadCost(base.seconds + size / 1e9, base.memory + 3 * rows * size)

    def fingerprint(self) -> str:
        return digest(self.base.fingerprint(), *self._rule)

    def only(self, name: str) -> Source:
        base = self.base.only(name)
        return self.over(base) if self._name in base.fields else base

    def _fields(self, base: Source) -> Fields:
        return {**base.fields, self._name: self._field}


class Named(Converted):
    """With the name of each class in place of its number. `origin` is what lists the names."""

    def __init__(self, base: Source, names: Sequence[str], origin: str) -> None:
        self._names, self._origin = list(names), origin
        field = Field(base.fields["y"].shape, np.dtypes.StringDType())
        super().__init__(base, "y", field, self._names)

    def over_fewer(self, base: Source) -> "Named":
        """The same names, for some of the rows."""
        return Named(base, self._names, self._origin)

    def convert(self, rows: np.ndarray) -> np.ndarray:
        if len(odd := rows[~np.isin(rows, range(len(self._names)))]):
            raise InputError(
                f"A label is {odd[0]}, but {self._origin} names only the classes 0 to "
                f"{len(self._names) - 1}. Give a name for each."
            )
        return np.array(self._names, np.dtypes.StringDType())[rows.astype(np.intp)]
