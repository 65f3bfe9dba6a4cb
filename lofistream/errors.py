"""Errors and warnings that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the fix; commands exit with 2."""


class BudgetError(InputError):
    """The job cannot fit in its memory budget."""

    def __init__(self, subject: str, complaint: str, needed: int) -> None:
        super().__init__(subject, complaint, needed)
        self.needed = needed

    def __str__(self) -> str:
        return f"{self.args[0]} {self.args[1]}"

    def about(self, subject: str) -> "BudgetError":
        return BudgetError(subject, *self.args[1:])


class Damaged(InputError):
    """What lies at `location` is not what was written there."""

    def __init__(self, location: str, complaint: str) -> None:
        super().__init__(location, complaint)
        self.location = location

    def __str__(self) -> str:
        return f"{self.args[0]} {self.args[1]}"


class StoreError(OSError):
    """An object store could not be reached. Commands exit with 1."""


class ClusterError(RuntimeError):
    """The cluster could not finish a pass. Commands exit with 1."""


class Stopped(ClusterError):
    """The run was told to stop, and saved its work first."""


class LofiWarning(UserWarning):
    """The result stands, with a reservation that the message explains."""


def suggest(word: object, valid: Iterable[object]) -> str:
    """A sentence that offers the nearest valid name, or else lists the first of them."""
    names = {str(name).lower(): name for name in valid}
    if nearest := get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Choose from {some_of(map(repr, names.values()), 20)}."


def some_of(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return (
                f"{count / size:.3g} {unit}"
                if count < 999.5 * size
                else f"{count / size:,.0f} {unit}"
            )
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s"
