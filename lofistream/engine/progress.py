"""Progress: a bar with the time left on a terminal, plain lines through `logging` elsewhere."""

import logging
import operator
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from lofistream.engine.effort import Effort
from lofistream.engine.meter import Meter
from lofistream.errors import format_seconds

logger = logging.getLogger("lofistream")
LINE_SECONDS = 10.0


class Progress:
    """Counts work in the plan's estimated seconds, and scales what is left by the pace so far."""

    def __init__(self, bar: Any = None) -> None:
        self._bar, self._lock = bar, threading.Lock()
        self._task = bar.add_task("starting", total=None, left="") if bar is not None else None
        self._label, self._position, self._total, self._done = "", "", 0.0, 0.0
        self._started = self._last_line = time.monotonic()
        self.meter: Meter | None = None
        self.effort = Effort()

    def count(self, *amounts: float) -> None:
        """Add the fields of an `Effort`."""
        with self._lock:
            self.effort = Effort(*map(operator.add, self.effort, amounts))

    def enter(self, step: str) -> None:
        """Say that the step of the plan with this name begins, so that it can be measured."""
        if self.meter:
            self.meter.enter(step)

    def expect(self, seconds: float) -> None:
        """Start counting towards `seconds` of work."""
        self._total, self._done, self._started = seconds, 0.0, time.monotonic()

    def step(self, label: str, seconds: float = 0) -> None:
        """Say what is being done now. Its `seconds` count if no larger job is under way."""
        if seconds and self._done >= self._total - 1e-9:
            self.expect(seconds)
        self._label, self._position = label, ""
        self._show(line=True)

    def locate(self, position: str) -> None:
        """Say which pass and round is under way."""
        self._position = position

    def report(self) -> dict[str, Any]:
        share = min(self._done / self._total, 0.99) if self._total > 0 else 0.0
        elapsed = time.monotonic() - self._started
        pending = 0 < self._done < self._total - 1e-9
        known = pending and (share > 0.02 or elapsed > LINE_SECONDS)
        left = elapsed * (1 - share) / share if known else None
        return {"step": self._label, "position": self._position, "share": share, "left": left}

    def note(self, text: str) -> None:
        """Say something that should stay on the screen."""
        if self._bar is not None:
            self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
        else:
            logger.info("%s", text)

    def skip(self, seconds: float) -> None:
        """Work that was expected, but turned out to be done already."""
        self._total -= seconds

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._done += seconds
            self._show(line=time.monotonic() - self._last_line > LINE_SECONDS)

    def _show(self, *, line: bool) -> None:
        facts = self.report()
        share, known = facts["share"], facts["left"] is not None
        left = f"about {format_seconds(facts['left'])} left" if known else ""
        if self._bar is not None:
            total = 1 if self._total else None
            self._bar.update(
                self._task, description=self._label, completed=share, total=total, left=left
            )
        elif line:
            self._last_line = time.monotonic()
            logger.info("%s", self._label + (f" ({share:.0%}, {left})" if known else ""))


class Part(Progress):
    """One job of a larger one, whose seconds are expected already."""

    def __init__(self, whole: Progress, name: str) -> None:
        super().__init__()
        self._whole, self._name = whole, name

    def step(self, label: str, seconds: float = 0) -> None:
        self._whole.step(f"{self._name}: {label}")

    def locate(self, position: str) -> None:
        self._whole.locate(position)

    def note(self, text: str) -> None:
        pass

    def skip(self, seconds: float) -> None:
        self._whole.skip(seconds)

    def advance(self, seconds: float) -> None:
        self._whole.advance(seconds)


class Silent(Progress):
    """For a job that runs beside others. It only ends the job, once `stopped` is set."""

    def __init__(self, stopped: threading.Event) -> None:
        super().__init__()
        self._stopped = stopped

    def note(self, text: str) -> None:
        pass

    def _show(self, *, line: bool) -> None:
        if self._stopped.is_set():
            raise CancelledError


@contextmanager
def show_progress(bar: bool = True) -> Iterator[Progress]:
    if not (bar and sys.stderr and sys.stderr.isatty()):
        yield Progress()
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[left]:<18}"),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as shown:
        yield Progress(shown)
