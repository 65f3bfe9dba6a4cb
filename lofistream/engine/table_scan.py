"""The pass that summarises a table before its rows are read."""

from dataclasses import dataclass

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.tables.summary import SPAN, BlockSummaries, Summary
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once


@dataclass(frozen=True)
class _Summed(Statistic[Summary]):
    blocks: BlockSummaries

    def add(self, accumulator: Summary | None, tile: Tile) -> Summary | None:
        for summary in tile["summary"][-tile.start % SPAN :: SPAN]:
            accumulator = self.merge(accumulator, summary)
        return accumulator

    def merge(self, first: Summary | None, second: Summary | None) -> Summary | None:
        return self.blocks.checked(first + second) if first and second else first or second

    def finish(self, total: Summary, rows: int) -> Summary:
        return total

    def cost(self, fields: Fields) -> Cost:
        return Cost()


def scan_table(blocks: BlockSummaries, step: str, runner: Runner) -> Summary:
    return run_once(Features(blocks), Pass((_Summed(blocks),)), runner, step)[0]
