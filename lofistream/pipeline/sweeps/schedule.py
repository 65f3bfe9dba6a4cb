"""Which of a sweep's points run side by side, in what order, and for how long."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from lofistream.engine.execution import Execution
from lofistream.engine.pace import NOMINAL, Pace
from lofistream.engine.resources import Resources
from lofistream.errors import BudgetError, InputError, format_seconds
from lofistream.naming import digest
from lofistream.pipeline.drafts import Draft
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.sweeps.grid import read_grid
from lofistream.pipeline.sweeps.points import Point, distinct, make_points, naming

_ALWAYS_SMALL_SECONDS = 20
Planned = tuple[Point, Forecast]


@dataclass(frozen=True)
class Schedule:
    small: list[Planned]  # side by side, one to a slot
    large: list[Planned]  # one at a time, on everything
    slots: int
    on_threads: bool

    @classmethod
    def of(
        cls,
        points: Iterable[Point],
        resources: Resources,
        *,
        side_by_side: bool = True,
        plan: Callable[[Point, Resources], Forecast] = lambda p, given: forecast(p.job, given),
    ) -> Self:
        """A point is small if it fits one slot, and would not leave the other slots waiting."""
        slots, one = resources.slots()
        # The highest ranks first, so that one too high is refused in its own point's name.
        points = sorted(points, key=_total_rank, reverse=True)
        alone = {}
        for point in points if side_by_side and slots > 1 and len(points) > 1 else ():
            with naming(point.description), suppress(BudgetError):
                alone[point.name] = plan(point, one)
        fair = 1.2 * sum(planned.nominal_seconds for planned in alone.values()) / slots
        small, large = [], []
        for point in points:
            planned = alone.get(point.name)
            if planned and planned.nominal_seconds <= max(fair, _ALWAYS_SMALL_SECONDS):
                small.append((point, planned))
            else:
                with naming(point.description):
                    large.append((point, plan(point, resources)))
        return cls(_interleaved(small, slots), _interleaved(large, 1), slots, resources.in_process)

    @property
    def points(self) -> list[Point]:
        return [point for point, _ in self.large + self.small]

    @property
    def at_once(self) -> int:
        """How many small points run."""
        return max(min(self.slots, len(self.small)), 1)

    @property
    def nominal_seconds(self) -> float:
        """By which progress is counted."""
        return self._elapsed(lambda planned: planned.nominal_seconds)

    def seconds(self, pace: Pace = NOMINAL) -> float:
        """Threads take turns at what is not a pass, such as saving, since that is Python's."""
        between = sum(p.total.seconds - p.nominal_seconds for _, p in self.small) * pace.rest
        waiting = self.on_threads * between * (1 - 1 / self.at_once)
        return self._elapsed(lambda planned: replace(planned, pace=pace).total.seconds) + waiting

    def _elapsed(self, seconds: Callable[[Forecast], float]) -> float:
        small, large = (sum(seconds(p) for _, p in each) for each in (self.small, self.large))
        return small / self.at_once + large


def plan_sweep(draft: Draft, typed: Mapping[str, Any], resources: Resources) -> Schedule:
    """What `sweep` would do in an empty folder, without reading x."""
    known: dict[tuple[str, bool], Forecast] = {}

    def plan(point: Point, given: Resources) -> Forecast:
        """Seeds change no size."""
        sizes = point.job.pipeline.model_dump(mode="json", exclude={"seed", "seeds"})
        if (key := (digest(sizes), given is resources)) not in known:
            known[key] = forecast(point.job, given)
        return known[key]

    grid = read_grid(draft.values.get("sweep"), typed, draft.origin)
    with Execution(progress=False).runner(start=False) as runner:
        points = make_points(draft, grid, typed, runner, sketch=True)
        return Schedule.of(distinct(points), resources, plan=plan)


def describe_sweep_plan(draft: Draft, typed: Mapping[str, Any], one_run: Forecast) -> str:
    """To follow the plan of the pipeline itself, which holds whatever is wrong with its sweep."""
    try:
        schedule = plan_sweep(draft, typed, replace(one_run.resources, held=0))
    except InputError as error:
        return f"That is one run. Its sweep would be refused. {error}"
    count, time = len(schedule.points), format_seconds(schedule.seconds(one_run.pace))
    return f"That is one run. The sweep has {count:,} point(s), and is planned for {time}."


def _total_rank(point: Point) -> int:
    return sum(layer.rank for layer in point.job.pipeline.layers if isinstance(layer.rank, int))


def _interleaved(points: list[Planned], slots: int) -> list[Planned]:
    """Long families first, and one family for each slot at a time: points of one family wait for
    each other's solve, and its feature stores stay until the last of them is done."""
    families = defaultdict(list)
    for point, planned in points:
        families[point.family].append((point, planned))
    longest = sorted(
        families.values(), key=lambda family: -max(p.nominal_seconds for _, p in family)
    )
    places = {
        (index // slots, turn, index): member
        for index, family in enumerate(longest)
        for turn, member in enumerate(family)
    }
    return [places[place] for place in sorted(places)]
