"""The operations and bytes that a job's passes have really taken."""

from typing import NamedTuple

from lofistream.arrays.tile import row_bytes
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.features.base import trace_maps


class Effort(NamedTuple):
    """What passes have done, by their stated costs. What a cache spared them is left out."""

    operations: float = 0
    work: float = 0  # the same, as float32 operations of equal duration
    solver_work: float = 0  # between passes, as planned
    bytes_read: float = 0  # decoded, from stores, arrays or generators
    bytes_written: float = 0

    def since(self, earlier: "Effort | None" = None) -> dict[str, int]:
        pairs = zip(self._fields, self, earlier or Effort(), strict=True)
        return {name: round(now - before) for name, now, before in pairs}


def pass_effort(features: Features, work: Pass, plan: Plan, rows: int, cached: bool) -> Effort:
    """Of one pass over `rows`. `cached` says whether an earlier one has filled the caches."""
    stored = features.source.fields
    fields, mapping = trace_maps(features.maps, stored)
    mapped = read = 1.0  # shares of the rows
    if cached:
        mapped = max(1 - plan.mapped_cache / (plan.lane_rows * row_bytes(fields)), 0)
        read = max(mapped - plan.decoded_cache / (plan.lane_rows * row_bytes(stored)), 0)
    summing = work.cost(fields)
    return Effort(
        operations=rows * (summing.operations + mapped * mapping.operations),
        work=rows * (summing.work + mapped * mapping.work),
        bytes_read=rows * read * row_bytes(stored),
        bytes_written=rows * row_bytes(work.written(fields)),
    )
