"""The long work of opening a table: the pass that summarises it, and keeping what was found."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lofistream.arrays.cost import Cost
from lofistream.arrays.tile import Fields, Tile
from lofistream.data.tables.summary import SPAN, SectionSummaries, Summary
from lofistream.engine.checkpoints import Checkpoints
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.progress import Progress
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once

_QUIET_CALLS = 8


@dataclass(frozen=True)
class _Summed(Statistic[Summary]):
    most: int  # values of a text column
    where: str

    def add(self, accumulator: Summary | None, tile: Tile) -> Summary | None:
        for summary in tile["summary"][-tile.start % SPAN :: SPAN]:
            accumulator = self.merge(accumulator, summary)
        return accumulator

    def merge(self, first: Summary | None, second: Summary | None) -> Summary | None:
        if first and second:
            return (first + second).within(self.most, self.where)
        return first or second

    def finish(self, total: Summary, rows: int) -> Summary:
        return total

    def cost(self, fields: Fields) -> Cost:
        return Cost()


class TableScanner:
    """Unless a `runner` is up, scans use this process's threads, so that no cluster waits for a
    typo. With a folder for `checkpoints`, they resume."""

    def __init__(self, runner: Runner | Execution | None, checkpoints: Path | None = None) -> None:
        self._runner, self._folder, self._calls = runner, checkpoints, Counter[str]()
        self._progress = runner.progress if isinstance(runner, Runner) else Progress()

    def summary(self, sections: SectionSummaries) -> Summary:
        if sections.rows == SPAN:
            return sections.summary(0)
        name = f"scan-{sections.fingerprint()}"

        def scan() -> Summary:
            work = Pass((_Summed(sections.most, sections.where),))
            with self._started() as runner, self._stage(runner.checkpoints, name):
                return run_once(Features(sections), work, runner, f"scanning {sections.where}")[0]

        return self.once(name, scan)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        with self._stage(checkpoints := Checkpoints(), name):
            if kept := checkpoints.recall():
                return kept[0]
            checkpoints.keep(value := compute(), 0)
            return value

    def waiting(self, step: str) -> None:
        """Says what is being done once it has gone on for a while, and then now and again."""
        self._calls[step] += 1
        if self._calls[step] == _QUIET_CALLS:
            self._progress.step(step)
        elif self._calls[step] > _QUIET_CALLS:
            self._progress.advance(0)

    def _started(self) -> AbstractContextManager[Runner]:
        if isinstance(runner := self._runner, Runner):
            return nullcontext(runner)
        return Execution(memory=runner.memory if runner else None, progress=False).runner()

    def _stage(self, checkpoints: Checkpoints, name: str) -> AbstractContextManager[None]:
        return checkpoints.stage(self._folder / name) if self._folder else nullcontext()
