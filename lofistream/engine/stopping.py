"""A scheduler's warning that time is nearly up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lofistream.errors import Stopped

WARNED = threading.Event()


def stopped_by_warning() -> Stopped:
    return Stopped("Stopped on the warning signal. Run the same command again to resume.")


@contextmanager
def stop_on_signal() -> Iterator[None]:
    """Meanwhile, SIGUSR1 makes this process's runs save their work and stop."""
    if not hasattr(signal, "SIGUSR1") or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGUSR1, lambda *_: WARNED.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, earlier)
        WARNED.clear()
