"""A sweep's folder, whose points share their stages and features."""

import re
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import locket

from lofistream.data.places import entries, is_url, remove
from lofistream.pipeline.folders.folder import RunFolder

LOCKS = "locks"
_POINT = re.compile("[0-9a-f]{16}")
_THREAD_LOCKS: dict[str, threading.Lock] = {}


class PointFolder(RunFolder):
    """A run folder whose stages and features lie in the sweep's, for every point to use."""

    shared = True

    def __init__(self, sweep: RunFolder, name: str) -> None:
        super().__init__(sweep.path / "points" / name)
        self.models, self.features, self.locks = sweep.models, sweep.features, sweep.path / LOCKS
        self.checkpoints = sweep.checkpoints

    def claim(self, path: Path) -> AbstractContextManager[Any]:
        """Waits while another point makes `path`. A URL has no file locks, so there only the
        threads of one process may run points side by side."""
        if is_url(self.locks):
            return _THREAD_LOCKS.setdefault(str(path), threading.Lock())
        self.locks.mkdir(exist_ok=True)
        return locket.lock_file(self.locks / path.name)


def taking_turns(sweep: RunFolder) -> AbstractContextManager[Any]:
    """Waits while another part of the sweep changes what they all share."""
    # First, since it shows a part that starts at this moment that the folder is ours.
    sweep.checkpoints.mkdir(parents=True, exist_ok=True)
    return locket.lock_file(sweep.path / ".lofistream-parts")


def point_result(sweep: RunFolder, name: str) -> dict[str, Any]:
    """Empty unless the point has finished."""
    return PointFolder(sweep, name).read("result.json")


def kept_stages(sweep: RunFolder) -> set[str]:
    """Of finished points that keep their features."""
    names = (entry.name for entry in entries(sweep.path / "points"))
    results = (point_result(sweep, name) for name in names if _POINT.fullmatch(name))
    return {s for r in results if r and r["settings"]["keep_features"] for s in r["stages"]}


def drop_features(sweep: RunFolder, stages: Collection[str]) -> None:
    starts = tuple(f"{stage}-" for stage in stages)
    for store in entries(sweep.features) if starts else ():
        if store.name.startswith(starts):
            remove(store)
