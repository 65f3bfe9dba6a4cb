"""Dividing a sweep between commands that share nothing but its folder."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from lofistream.data.places import is_url
from lofistream.errors import InputError
from lofistream.pipeline.sweeps.points import Point


def require_file_system(out: object) -> None:
    if is_url(out):
        raise InputError(
            "The parts of a sweep share their work through file locks, so --out must be on a file "
            "system. Give such a folder, or run the sweep whole."
        )


@dataclass(frozen=True)
class Share:
    number: int  # from 1
    count: int

    @classmethod
    def parse(cls, text: str) -> "Share":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise InputError(f"--part needs I/N, with I from 1 to N, such as 2/8, not {text!r}.")
        return cls(int(found[1]), int(found[2]))

    def of(self, points: Collection[Point]) -> list[Point]:
        """Dealt in turn, by nothing that depends on the machine or on what is finished.

        Points that share a solve stay together, unless that would leave a part with none.
        """
        families = defaultdict(list)
        for point in points:
            families[point.family].append(point)
        hands = list(families.values())
        if len(hands) < self.count:
            hands = [[point] for family in hands for point in family]
        return [point for hand in hands[self.number - 1 :: self.count] for point in hand]
