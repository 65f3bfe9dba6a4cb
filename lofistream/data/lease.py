"""A folder's lock: a lease that its holder renews, and that says how far the holder has got.

It needs no clock that hosts agree on, and no file locks. Leases are numbered. The highest is the
one in force, and whoever creates the next file has taken over.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from lofistream.data.places import entries, get, make_folder, put, remove
from lofistream.errors import InputError, Stopped
from lofistream.naming import digest

LEASES = ".lofistream-leases"
RENEW_SECONDS, EXPIRY_SECONDS = 2.0, 45.0
_HELD_HERE: set[str] = set()  # tokens


class Lease:
    def __init__(self, folder: Path, report: Callable[[], dict[str, Any]]) -> None:
        self._folder, self._report, self._number = folder, report, 0
        self._token = uuid.uuid4().hex

    @contextmanager
    def held(
        self, note: Callable[[str], None], on_loss: Callable[[str], None]
    ) -> Iterator["Lease"]:
        _HELD_HERE.add(self._token)
        try:
            self._acquire(note)
            with self._renewed(on_loss):
                yield self
        finally:
            _HELD_HERE.remove(self._token)

    @contextmanager
    def _renewed(self, on_loss: Callable[[str], None]) -> Iterator[None]:
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(RENEW_SECONDS):
                try:
                    self.check()
                    put(self._file, self._facts())
                except Stopped as loss:
                    return on_loss(str(loss))
                except Exception:  # a full disk or an outage, which the run itself will report
                    continue

        renewing = threading.Thread(target=renew, name="lofistream-lease", daemon=True)
        renewing.start()
        failure: BaseException | None = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            ended.set()
            renewing.join()
            with suppress(Exception):  # it expires anyway
                self.check()
                if failure:
                    put(self._file, self._facts(ended=str(failure) or type(failure).__name__))
                else:
                    remove(self._folder / LEASES)

    def check(self) -> None:
        number, content = _latest(self._folder)
        if number != self._number or _parsed(content).get("token", self._token) != self._token:
            raise Stopped(
                f"This run lost its lease on {self._folder}: another run took over, or the "
                "folder was removed."
            )

    def _acquire(self, note: Callable[[str], None]) -> None:
        busy, number = _busy(self._folder), _watch(self._folder, EXPIRY_SECONDS, note)
        self._number = number + 1
        make_folder(self._folder / LEASES)
        try:
            with self._file.open("xb") as file:
                file.write(self._facts().encode())
        except OSError as error:
            # s3fs reports some servers' refusal of a conditional write as an invalid argument.
            if error.errno == errno.EINVAL or isinstance(error, FileExistsError):
                raise busy from None
            raise
        if _highest(self._folder) > self._number:
            raise busy
        for older in entries(self._folder / LEASES):
            if older.name != str(self._number):
                remove(older)

    @property
    def _file(self) -> Path:
        return self._folder / LEASES / str(self._number)

    def _facts(self, **more: Any) -> str:
        own = {"token": self._token, "time": time.time()}
        return json.dumps({**_process(), **own, **self._report(), **more})


def refuse_if_held(folder: Path) -> None:
    """A quick look before a long preparation. Only `Lease.held` is sure."""
    _watch(folder, 2.5 * RENEW_SECONDS, lambda _: None)


def _watch(folder: Path, seconds: float, note: Callable[[str], None]) -> int:
    """The number of the latest lease, unless it is renewed within `seconds`."""
    number, seen = _latest(folder)
    if number and not is_over(facts := _parsed(seen)):
        host = facts.get("host", "another host")
        note(f"Waiting up to {seconds:.0f} s to see whether the run on {host} is alive.")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not is_over(facts):
            time.sleep(RENEW_SECONDS / 8)
            if _latest(folder) != (number, seen):
                raise _busy(folder)
    return number


def _busy(folder: Path) -> InputError:
    return InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.")


def is_alive(facts: dict[str, Any]) -> bool:
    """By the holder's clock, so only for telling users."""
    return bool(facts) and not is_over(facts) and time.time() - facts["time"] <= EXPIRY_SECONDS


def last_report(folder: Path) -> dict[str, Any]:
    """What the latest lease says; nothing if the last run gave it up, having finished."""
    return _parsed(_latest(folder)[1])


def is_over(facts: dict[str, Any]) -> bool:
    """Whether a lease's holder is known to have ended."""
    if "ended" in facts:
        return True
    if facts.get("machine") != _process()["machine"] or not isinstance(facts.get("pid"), int):
        return False
    if facts["pid"] == os.getpid():
        return facts.get("token") not in _HELD_HERE
    try:
        return psutil.Process(facts["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _process() -> dict[str, Any]:
    """A process number means the same only on one host, and in one container of it."""
    space = Path("/proc/self/ns/pid")
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = [
        socket.gethostname(),
        *([os.readlink(space), boot.read_text()] if boot.exists() else []),
    ]
    return {"host": machine[0], "machine": digest(machine), "pid": os.getpid()}


def _highest(folder: Path) -> int:
    return max((int(e.name) for e in entries(folder / LEASES) if e.name.isdigit()), default=0)


def _latest(folder: Path) -> tuple[int, bytes]:
    number = _highest(folder)
    try:
        return number, get(folder / LEASES / str(number)) if number else b""
    except FileNotFoundError:
        return number, b""


def _parsed(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):  # just created, or damaged
        return {}
