"""Choosing among ways to do one job, when some of them may not fit in memory.

If none fits, the refusal that is raised is the one that asks for the least.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from lofistream.errors import BudgetError

Way = TypeVar("Way")
Planned = TypeVar("Planned")


def all_fitting(ways: Iterable[Way], plan: Callable[[Way], Planned]) -> Iterator[Planned]:
    """`plan(way)` for each of the `ways` that the planner does not refuse."""
    refusals, fitted = [], False
    for way in ways:
        try:
            planned = plan(way)
        except BudgetError as error:
            refusals.append(error)
        else:
            fitted = True
            yield planned
    if not fitted:
        raise min(refusals, key=lambda error: error.needed)


def first_fitting(ways: Iterable[Way], plan: Callable[[Way], Planned]) -> Planned:
    """For `ways` in order of preference. Later ones are not planned."""
    return next(all_fitting(ways, plan))
