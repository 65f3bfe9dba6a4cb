"""An array under another name, so that it can lie beside one of its own."""

from lofistream.data.source import ReadCost, Reader, Source
from lofistream.naming import digest


class Renamed(Source):
    """The one array of `base`, as `name`."""

    def __init__(self, base: Source, name: str) -> None:
        ((self._own, field),) = base.fields.items()
        self._base, self._name, self.fields = base, name, {name: field}
        self.rows, self.chunk_rows = base.rows, base.chunk_rows
        self.device, self.needs_task = base.device, base.needs_task

    def reader(self) -> Reader:
        read = self._base.reader()
        return lambda start, stop: {self._name: read(start, stop)[self._own]}

    def read_cost(self, rows: int) -> ReadCost:
        return self._base.read_cost(rows)

    def fingerprint(self) -> str:
        return digest(self._base.fingerprint(), self._name)

    def part(self, start: int, stop: int) -> Source:
        return Renamed(self._base.part(start, stop), self._name)

    def locations(self) -> list[str]:
        return self._base.locations()

    def locate(self, name: str, row: int) -> str:
        return f"the {self._name} features: {self._base.locate(self._own, row)}"
