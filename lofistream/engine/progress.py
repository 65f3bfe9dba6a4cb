"""Progress: a bar on a terminal, one changing line in a notebook, and `logging` elsewhere."""

import logging
import operator
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from typing import Any

from lofistream.engine.effort import Effort
from lofistream.engine.meter import Meter
from lofistream.errors import format_seconds

logger = logging.getLogger("lofistream")
LINE_SECONDS = 10.0
QUIET_SECONDS = 2.0  # a notebook shows nothing of a shorter job
_REDRAW_SECONDS = 0.25


class Progress:
    """Counts work in the plan's estimated seconds, and scales what is left by the pace so far."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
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
        # A solver's steps differ only in their numbers, and may come many to the second.
        new = _without_counts(label) != _without_counts(self._label)
        self._label, self._position = label, ""
        self._show(line=new or self._line_is_due())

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
        logger.info("%s", text)

    def skip(self, seconds: float) -> None:
        """Work that was expected, but turned out to be done already."""
        self._total -= seconds

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._done += seconds
            self._show(line=self._line_is_due())

    def _line_is_due(self) -> bool:
        return time.monotonic() - self._last_line > LINE_SECONDS

    def _show(self, *, line: bool) -> None:
        if line:
            self._last_line = time.monotonic()
            logger.info("%s", self._line())

    def _line(self) -> str:
        facts, label = self.report(), self._label or "working"
        return f"{label} ({facts['share']:.0%}, {left})" if (left := _left(facts)) else label


def _without_counts(label: str) -> str:
    """Its subject, such as "layer 1", keeps its number."""
    subject, _, doing = label.rpartition(": ")
    return subject + re.sub(r"\d+", "", doing)


def _left(facts: dict[str, Any]) -> str:
    return "" if facts["left"] is None else f"about {format_seconds(facts['left'])} left"


class _Bar(Progress):
    """On one of rich's displays."""

    def __init__(self, display: Any) -> None:
        super().__init__()
        self._display, self._task = display, display.add_task("starting", total=None, left="")

    def note(self, text: str) -> None:
        self._display.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def _show(self, *, line: bool) -> None:
        facts, total = self.report(), 1 if self._total else None
        done = {"completed": facts["share"], "total": total, "left": _left(facts)}
        self._display.update(self._task, description=self._label, **done)


class _NotebookLine(Progress):
    """Notebooks are no terminals, but they do go back to a line's start."""

    def __init__(self) -> None:
        super().__init__()
        self._due, self._width = time.monotonic() + QUIET_SECONDS, 0

    def close(self) -> None:
        if self._width:
            self._write("", end="\r")

    def _show(self, *, line: bool) -> None:
        super()._show(line=line)
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REDRAW_SECONDS
            self._write(self._line())

    def _write(self, text: str, end: str = "") -> None:
        self._width = max(self._width, len(text))
        sys.stdout.write(f"\r{text:<{self._width}}{end}")
        sys.stdout.flush()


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
    if bar and "ipykernel" in sys.modules:
        with closing(_NotebookLine()) as line:
            yield line
        return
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
        yield _Bar(shown)
