"""The time and peak memory that each step of a plan turns out to take."""

import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_SAMPLE_SECONDS = 0.05


@dataclass
class Usage:
    seconds: float = 0
    memory: int = 0  # resident bytes of this process and its children; 0 unless they are watched


class Meter:
    """A step lasts until the next one is entered."""

    def __init__(self) -> None:
        self.steps: dict[str, Usage] = {}
        self._lock, self._current, self._since = threading.Lock(), Usage(), time.monotonic()
        self._family: list[psutil.Process] = []
        self._highest = _kernel_peak()

    def enter(self, step: str | None) -> None:
        """None ends the last step."""
        self._sample()
        with self._lock:
            now = time.monotonic()
            self._current.seconds += now - self._since
            self._current = self.steps.setdefault(step, Usage()) if step else Usage()
            self._since = now
        self._sample()

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        ended, process = threading.Event(), psutil.Process()
        self._family = [process, *process.children(recursive=True)]

        def watch() -> None:
            while not ended.wait(_SAMPLE_SECONDS):
                self._sample()

        watcher = threading.Thread(target=watch, name="lofistream-meter", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    def _sample(self) -> None:
        if not self._family:
            return
        with self._lock:
            resident = 0
            for member in self._family:
                with suppress(psutil.Error):  # a worker that has ended
                    resident += member.memory_info().rss
            # A spike between samples still shows, if it is the process's highest yet.
            before, self._highest = self._highest, _kernel_peak()
            spike = self._highest if self._highest > before else 0
            self._current.memory = max(self._current.memory, resident, spike)


def _kernel_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
