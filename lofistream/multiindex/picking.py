"""Splitting rows into those that a fit sees, and those that are left fresh."""

from dataclasses import dataclass
from functools import partial

from lofistream.data.selection import Subset, Window
from lofistream.data.source import Source
from lofistream.engine.passes import Features


@dataclass(frozen=True)
class Picking:
    """Takes rows from all over, since they may be sorted. Without a `seed`, it takes the first."""

    seed: int | None
    copies: int  # consecutive rows that are one example, and so stay together

    def split(self, features: Features, count: int) -> tuple[Features, Features | None]:
        """`count` rows, and any others."""
        source, whole = features.source, -(-count // self.copies) * self.copies
        if whole >= source.rows:
            return Features(Window(source, 0, min(count, source.rows)), features.maps), None
        taken = source
        others: Source = Window(source, whole, source.rows)
        if self.seed is not None:
            part = partial(Subset, source, whole, self.seed, copies=self.copies)
            taken, others = part(), part(rest=True)
        return Features(Window(taken, 0, count), features.maps), Features(others, features.maps)

    def sample(self, features: Features, most: int) -> Features:
        return self.split(features, most)[0]
