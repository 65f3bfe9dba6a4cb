"""Random samples of the rows, and keeping one at hand for many short passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.sums.rows import Collect


def some_rows(source: Source, rows: int, seed: int, copies: int = 1) -> Source:
    """At most `rows`, with each run of `copies` kept together. Samples of one seed are nested."""
    rows = max(rows // copies, 1) * copies
    return Subset(source, rows, seed, copies=copies) if rows < source.rows else source


def room(runner: Runner) -> int:
    """The bytes that may be `gathered`. Joining the pieces takes as many again."""
    return (runner.resources.memory - runner.resources.held) // 4


@contextmanager
def gathered(features: Features, runner: Runner) -> Iterator[Source]:
    """x and y in the client's memory, where plans made meanwhile count them."""
    resources = runner.resources
    arrays = run_once(features, Pass((Collect("x"), Collect("y"))), runner, "gathering rows")
    runner.resources = resources.holding(sum(array.nbytes for array in arrays))
    try:
        yield open_data(tuple(arrays))
    finally:
        runner.resources = resources
