"""Per-row state that one pass writes to a store and the next reads, beside cached features."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from lofistream.arrays.device import Array, beside
from lofistream.arrays.tile import Tile
from lofistream.data.places import entries, remove
from lofistream.data.stores import open_arrays
from lofistream.data.writing import output_path
from lofistream.engine.checkpoints import Checkpoints

STATE = "state"


@dataclass(frozen=True)
class StoredState:
    """The array "state" of a committed store.

    It is not zipped to the source, because a lane's cache would then be lost at every pass.
    """

    location: str

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredState, (self.location,)

    @cached_property
    def _threads(self) -> threading.local:
        return threading.local()

    def of(self, tile: Tile) -> Array:
        own = self._threads
        if not hasattr(own, "read"):
            own.read = open_arrays(self.location, {STATE: STATE})[0].reader()
        return beside(tile["y"], own.read(tile.start, tile.start + len(tile))[STATE])


class StateStores:
    """One store for each pass, in `folder`. None is changed, so a task can be run again."""

    def __init__(self, folder: Path, checkpoints: Checkpoints, recalled: int) -> None:
        self._folder, self._checkpoints = folder, checkpoints
        self._saves, self._pinned = checkpoints.saves, recalled

    def path(self, passes: int) -> Path:
        return self._folder / f"{passes}.zarr"

    def written(self, passes: int) -> None:
        """Keep the store of this pass, and the one that the last checkpoint goes on from."""
        if self._checkpoints.saves != self._saves:
            self._saves, self._pinned = self._checkpoints.saves, passes - 1
        for store in set(entries(self._folder)) - {self.path(passes), self.path(self._pinned)}:
            remove(store)


@contextmanager
def temporary_folder(within: str | Path | None = None) -> Iterator[Path]:
    """A folder that is made only if it is needed, and then removed."""
    folder = output_path(within or gettempdir()) / f"lofistream-{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        remove(folder)
