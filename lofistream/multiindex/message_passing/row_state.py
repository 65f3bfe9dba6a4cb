"""Per-row state from one pass to the next: in a store, or with the solver if it is small."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeAlias

from lofistream.arrays.device import Array, beside
from lofistream.arrays.tile import Tile
from lofistream.data.places import entries, remove
from lofistream.data.stores import finished_mark, open_arrays
from lofistream.data.writing import output_path
from lofistream.engine.checkpoints import Checkpoints
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import Stream
from lofistream.features.base import trace_maps
from lofistream.sums.rows import Collect

STATE = "state"
MOST_HELD_BYTES = 2**22  # below this, making a store takes longer than sending the state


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


@dataclass(frozen=True)
class HeldState:
    """A state so small that it travels with the solver's own."""

    rows: Array

    def of(self, tile: Tile) -> Array:
        return self.rows[tile.start : tile.start + len(tile)]


RowState: TypeAlias = StoredState | HeldState


def keeping_state(work: Pass, features: Features) -> Pass:
    """`work`, whose maps add the array "state", made to keep it."""
    size = trace_maps(work.maps, features.fields)[0][STATE].nbytes
    if features.rows * size > MOST_HELD_BYTES:
        return replace(work, writes=(STATE,))
    return replace(work, statistics=(*work.statistics, Collect(STATE)))


class StatePasses:
    """Each pass writes a new store in `folder`. None is changed, so a task can be run again."""

    def __init__(self, stream: Stream, folder: Path, checkpoints: Checkpoints) -> None:
        self._stream, self._folder, self._checkpoints = stream, folder, checkpoints
        self._saves, self._pinned = -1, 0  # so that the store first gone on from is pinned

    def holds(self, state: RowState | None) -> bool:
        """Whether a checkpoint that goes on from `state` can be used."""
        return not isinstance(state, StoredState) or bool(finished_mark(state.location))

    def run(self, work: Pass, done: int) -> tuple[list[Any], RowState]:
        """The pass after `done` others. The solver has just offered its state to be saved."""
        work = keeping_state(work, self._stream.features)
        if not work.writes:
            *sums, rows = self._stream.run(work)
            return sums, HeldState(rows)
        sums = self._stream.write(work, newest := self._folder / f"{done + 1}.zarr", STATE)
        if self._checkpoints.saves != self._saves:
            self._saves, self._pinned = self._checkpoints.saves, done
        # The last checkpoint goes on from the pinned store.
        for store in set(entries(self._folder)) - {newest, self._folder / f"{self._pinned}.zarr"}:
            remove(store)
        return sums, StoredState(str(newest))


@contextmanager
def temporary_folder(within: str | Path | None = None) -> Iterator[Path]:
    """A folder that is made only if it is needed, and then removed."""
    folder = output_path(within or gettempdir()) / f"lofistream-{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        remove(folder)
