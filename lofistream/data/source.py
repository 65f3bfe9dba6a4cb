"""The Source abstraction: rows by range."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from lofistream.arrays.device import Array, Device
from lofistream.arrays.tile import Fields
from lofistream.data.schema import Schema
from lofistream.naming import digest

# (start, stop) -> C-ordered arrays by name. A reader serves one thread, and may remember things.
Reader: TypeAlias = Callable[[int, int], dict[str, Array]]
# What a process keeps once it has read with xarray or h5py, and with Arrow.
LIBRARY_BYTES, ARROW_BYTES = 50 * 10**6, 80 * 10**6


@dataclass(frozen=True)
class ReadCost:
    """On the source's own device."""

    seconds: float  # for each row, on one nominal core or GPU
    memory: int  # bytes alive during one read, the rows returned included


class Source(ABC):
    """Named arrays that share a first axis. A source is pickled to reach the workers."""

    rows: int
    fields: Fields
    chunk_rows: int = 1  # reads are cheapest when they start and stop at multiples of this
    device: Device = "cpu"  # where the rows that it returns live
    needs_task = False  # whether only a Dask task's own thread can read it
    libraries = 0  # bytes that reading it adds to a process, however many lanes do
    # What opening the user's files found. Selections do not carry these on.
    schema = Schema()
    notes: tuple[str, ...] = ()
    whole_labels = False  # whether y is stored as integers, and floats only to show its gaps
    dropped = 0  # rows, for their missing values

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def read_cost(self, rows: int) -> ReadCost:
        """The cost of reading `rows` rows at a time."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A name that changes when the rows do."""

    def only(self, name: str) -> "Source":
        """A source that need not read the other arrays."""
        return self

    def part(self, start: int, stop: int) -> "Source":
        """What a worker needs to read [start, stop), under the same row numbers."""
        return self

    def near(self, device: Device) -> "Source":
        """The same rows, made on `device` if they are computed rather than stored."""
        return self

    def members(self) -> list["Source"]:
        """The sources that this one holds side by side."""
        return [self]

    def locations(self) -> list[str]:
        """The paths and URLs that a worker must be able to see."""
        return []

    def locate(self, name: str, row: int) -> str:
        """Where the user would look for a row of an array."""
        return f"{name}, row {row}"


class Zip(Source):
    """Sources of equal length, side by side. The first one sets the pace of reading."""

    def __init__(self, *sources: Source) -> None:
        self._sources = sources
        self.rows, self.chunk_rows = sources[0].rows, sources[0].chunk_rows
        self.device, self.needs_task = sources[0].device, any(s.needs_task for s in sources)
        self.libraries = max(source.libraries for source in sources)
        self.fields = {name: field for s in sources for name, field in s.fields.items()}

    def reader(self) -> Reader:
        readers = [source.reader() for source in self._sources]
        return lambda start, stop: {
            name: array for read in readers for name, array in read(start, stop).items()
        }

    def read_cost(self, rows: int) -> ReadCost:
        costs = [source.read_cost(rows) for source in self._sources]
        return ReadCost(sum(c.seconds for c in costs), sum(c.memory for c in costs))

    def fingerprint(self) -> str:
        return digest(*(source.fingerprint() for source in self._sources))

    def only(self, name: str) -> Source:
        return next(source for source in self._sources if name in source.fields).only(name)

    def part(self, start: int, stop: int) -> Source:
        return Zip(*(source.part(start, stop) for source in self._sources))

    def near(self, device: Device) -> Source:
        return Zip(*(source.near(device) for source in self._sources))

    def members(self) -> list[Source]:
        return [member for source in self._sources for member in source.members()]

    def locations(self) -> list[str]:
        return [location for source in self._sources for location in source.locations()]

    def locate(self, name: str, row: int) -> str:
        return self.only(name).locate(name, row)


def sides(source: Source, device: Device) -> tuple[Zip | None, Zip | None]:
    """The arrays that must be fetched from the host to reach `device`, and the others."""
    fetched: list[Source] = []
    direct: list[Source] = []
    for member in source.near(device).members():
        far = (member.device, device) == ("cpu", "cuda") and not member.needs_task
        (fetched if far else direct).append(member)
    return Zip(*fetched) if fetched else None, Zip(*direct) if direct else None
