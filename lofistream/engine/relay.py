"""Progress from a job that a worker drives, sent home to the client."""

from concurrent.futures import CancelledError
from typing import Any

from distributed import get_worker
from distributed.utils import thread_state

from lofistream.engine.progress import Progress


class Relay(Progress):
    """Within a task. Sends each call as an event, and ends the job once nobody waits for it."""

    def __init__(self, topic: str) -> None:
        super().__init__()
        self._topic, self._worker = topic, get_worker()
        self._state = self._worker.state.tasks[thread_state.key]

    def step(self, label: str, seconds: float = 0) -> None:
        self._send("step", label, float(seconds))

    def enter(self, step: str) -> None:
        self._send("enter", step)

    def locate(self, position: str) -> None:
        self._send("locate", position)

    def note(self, text: str) -> None:
        self._send("note", text)

    def expect(self, seconds: float) -> None:
        self._send("expect", float(seconds))

    def skip(self, seconds: float) -> None:
        self._send("skip", float(seconds))

    def advance(self, seconds: float) -> None:
        self._send("advance", float(seconds))

    def count(self, *amounts: float) -> None:
        self._send("count", *map(float, amounts))

    def _send(self, *call: Any) -> None:
        if self._state.state == "cancelled":
            raise CancelledError
        self._worker.log_event(self._topic, call)


def receive(progress: Progress, event: tuple[float, list[Any]]) -> None:
    """Make the call that a relay sent."""
    method, *arguments = event[1]
    getattr(progress, method)(*arguments)
