"""Checkpoints inside a stage: when to save, and what each saved value supersedes.

Scopes nest as folders. A value that is kept for a scope supersedes all that lies within it.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lofistream.arrays.device import array_bytes
from lofistream.data.places import entries
from lofistream.engine import rates
from lofistream.engine.snapshots import load_snapshot, save_snapshot
from lofistream.engine.stopping import WARNED, stopped_by_warning
from lofistream.errors import Stopped

SAVE_SECONDS = 15.0
MOST_SHARE = 0.04  # of the time; a state that is slow to write is written less often
# The folder of a value. Naming it may take a hash of large arrays, so that is done only at need.
Where = Callable[[], Path]


class Checkpoints:
    """Outside any scope, nothing is kept."""

    def __init__(self) -> None:
        self.scope: Path | None = None
        self.resuming = False  # whether an earlier run left anything in this stage's folder
        self.saves = 0  # so far
        self.warned = WARNED
        self.lost = ""  # why nothing more may be written; set from another thread
        self._unsaved: dict[Path, Callable[[], Any]] = {}
        self._saved_at, self._cost = time.monotonic(), 0.0

    @contextmanager
    def stage(self, folder: Path) -> Iterator[None]:
        outer = self.scope, self.resuming
        self.scope, self.resuming = folder, bool(entries(folder))
        self._saved_at = time.monotonic()
        try:
            yield
        finally:
            self._forget(folder)
            self.scope, self.resuming = outer

    @contextmanager
    def within(self, name: str) -> Iterator[None]:
        outer = self.scope
        self.scope = outer and outer / name
        try:
            yield
        finally:
            self.scope = outer

    def recall(self) -> tuple[Any, int] | None:
        """What was kept for this scope, and the passes that it took."""
        return load_snapshot(self.scope) if self.scope and self.resuming else None

    def keep(self, value: Any, passes: int, *, weakly: bool = False) -> None:
        """Saved when a save is next due. A solver's state is large, so it is held `weakly`:
        only for as long as the solver holds it."""
        if self.scope:
            held = weakref.ref(value) if weakly else lambda: value
            self._forget(self.scope)
            self._unsaved[self.scope] = lambda: (kept := held()) is not None and (kept, passes)
        self.pause()

    def pause(self, where: Where | None = None, value: Any = None) -> None:
        """A point at which work may be saved, with `value` in the folder `where`, and may stop."""
        if self.lost:
            raise Stopped(self.lost)
        if self.warned.is_set():
            self.save(where, value)
            raise stopped_by_warning()
        if (waited := time.monotonic() - self._saved_at) >= SAVE_SECONDS:
            size = array_bytes([value, *(held() for held in self._unsaved.values())])
            if waited * MOST_SHARE >= max(self._cost, size / rates.WRITING):
                self.save(where, value)

    def save(self, where: Where | None = None, value: Any = None) -> None:
        started = time.monotonic()
        due = {scope: kept for scope, held in self._unsaved.items() if (kept := held())}
        if self.lost or not (due or where):
            return
        for folder, kept in (due | {where(): value} if where else due).items():  # outermost first
            save_snapshot(folder, kept)
        self._unsaved.clear()
        self.saves += 1
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def _forget(self, scope: Path) -> None:
        self._unsaved = {s: v for s, v in self._unsaved.items() if not s.is_relative_to(scope)}
