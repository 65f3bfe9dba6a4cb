"""A pass that is under way: its sum so far, and the rows that it has yet to add."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lofistream.arrays.tile import Ranges
from lofistream.data.sink import Layout
from lofistream.engine.plan import Plan


@dataclass(frozen=True)
class Tally:
    left: Ranges
    layout: Layout | None  # of what the pass writes
    total: Any = None

    @property
    def rows_left(self) -> int:
        return sum(stop - start for start, stop in self.left)

    def rounds(self, plan: Plan) -> Iterator[Ranges]:
        """The ranges of each round to come. They are the plan's own, if it began the pass."""
        step = self.layout.object_rows if self.layout else 1
        size, lanes = step * math.ceil(plan.round_rows / step), len(plan.lanes)
        longest = max((stop - start for start, stop in self.left), default=0)
        layers = [
            [(a + skip, min(a + skip + size, b)) for a, b in self.left if a + skip < b]
            for skip in range(0, longest, size)
        ]
        if self.follows(plan):
            return iter(layers)
        pieces = [piece for layer in layers for piece in layer]
        return (pieces[first : first + lanes] for first in range(0, len(pieces), lanes))

    def follows(self, plan: Plan) -> bool:
        """Whether it is where `plan` would be between two rounds."""
        done = self.left[0][0] if self.left else 0
        remainder = [(start + done, stop) for start, stop in plan.lanes if start + done < stop]
        same_objects = self.layout in (None, plan.layout)
        return same_objects and not done % plan.round_rows and self.left == remainder

    def after(self, ranges: Ranges, total: Any) -> "Tally":
        """With a round's `ranges` added into `total`."""
        ends, left = dict(ranges), []
        for start, stop in self.left:
            while start < stop and start in ends:
                start = ends[start]
            left += [(start, stop)] * (start < stop)
        return Tally(left, self.layout, total)
