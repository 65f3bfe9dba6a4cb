"""What a whole run is expected to take."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from lofistream.display import Display
from lofistream.engine import rates
from lofistream.engine.pace import NOMINAL, Pace
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.resources import Resources
from lofistream.errors import format_bytes, format_seconds

_STEP_SECONDS = 0.03  # nominal, to plan a step again, and to save it and read it back


@dataclass(frozen=True, repr=False)
class Forecast:
    """The passes, operations, memory, disk and time of a run: `estimates` has them for each step,
    and `total` for the whole."""

    steps: dict[str, tuple[str, Plan]]  # by name: the route, if any, and the plan
    lifted: tuple[bool, ...]  # for each layer, whether its lifted features are stored
    resources: Resources  # with the model's own parameters counted
    other_seconds: float  # nominal, of what else a run does outside its passes
    pace: Pace = NOMINAL
    start_seconds: float = 0  # before the first step

    @property
    def nominal_seconds(self) -> float:
        """Of the steps' passes, by which progress is counted."""
        return sum(plan.estimate.seconds for _, plan in self.steps.values())

    @property
    def estimates(self) -> dict[str, Estimate]:
        """With times at the `pace` of the machine."""
        beside = _STEP_SECONDS + self.other_seconds / max(len(self.steps), 1)
        return {
            name: self.pace.scaled(plan.estimate + Estimate(seconds=beside))
            for name, (_, plan) in self.steps.items()
        }

    @property
    def total(self) -> Estimate:
        return sum(self.estimates.values(), Estimate(seconds=self.start_seconds))

    def after(self, seconds: float) -> "Forecast":
        """With that much more time before the first step."""
        return replace(self, start_seconds=self.start_seconds + seconds)

    def as_json(self) -> dict[str, Any]:
        estimates = self.estimates
        steps = {
            name: {"route": route or None, "lanes": len(plan.lanes), **asdict(estimates[name])}
            for name, (route, plan) in self.steps.items()
        }
        return {"start_seconds": self.start_seconds, "steps": steps, "total": asdict(self.total)}

    def __repr__(self) -> str:
        return _display(self).text()

    def _repr_html_(self) -> str:
        return _display(self).html()


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else format_seconds(seconds)


def _display(forecast: Forecast) -> Display:
    resources = forecast.resources
    budgets = {
        "memory": resources.memory,
        "worker_memory": resources.worker_memory,
        "device_memory": resources.device_memory,
    }
    pools = [pool for pool, budget in budgets.items() if budget]

    def cells(estimate: Estimate) -> list[str]:
        sizes = [format_bytes(getattr(estimate, name)) for name in (*pools, "disk")]
        counts = [str(estimate.passes), f"{estimate.operations:.2e}"]
        return [*counts, *sizes, f"{estimate.files:,}", _time(estimate.seconds)]

    memory = [pool.replace("_", " ") for pool in pools]
    table = [["step", "route", "lanes", "passes", "operations", *memory, "disk", "files", "time"]]
    table.append(["start", *[""] * (len(table[0]) - 2), _time(forecast.start_seconds)])
    for name, estimate in forecast.estimates.items():
        route, plan = forecast.steps[name]
        table.append([name, route, str(len(plan.lanes)), *cells(estimate)])
    table.append(["total", "", "", *cells(forecast.total)])
    limits = ", ".join(
        f"{name} {format_bytes(budgets[p] or 0)}" for name, p in zip(memory, pools, strict=True)
    )
    unit = "GPU" if resources.device == "cuda" else "core"
    speed = rates.FLOPS[resources.device] / forecast.pace.products / 1e9
    measured = "" if forecast.pace == NOMINAL else ", as measured here"
    notes = [
        f"{resources.workers} worker(s) with {resources.threads} thread(s). Budget: {limits}.",
        f"Times assume {speed:,.0f} GFLOP/s a {unit}{measured}.",
        "Solvers count their typical passes, refinement its most.",
    ]
    return Display("", table, notes, left=2)
