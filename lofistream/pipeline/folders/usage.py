"""Recording in run.json what each step of a run took."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

from lofistream.data.lease import Lease
from lofistream.engine.meter import Meter
from lofistream.engine.runner import Runner
from lofistream.pipeline.folders.folder import RunFolder


@contextmanager
def measuring(folder: RunFolder, runner: Runner, lease: Lease) -> Iterator[None]:
    """Around all of a run that writes run.json or enters a step."""
    earlier, meter = folder.read("run.json"), Meter()

    def record(*, finished: bool) -> None:
        meter.enter(None)
        lease.check()
        if run := folder.read("run.json"):
            steps = {name: asdict(usage) for name, usage in meter.steps.items()}
            if not finished and steps:
                steps[list(steps)[-1]]["unfinished"] = True
            folder.write("run.json", {**run, "measured": _joined(earlier, run, steps)})

    runner.progress.meter = meter
    try:
        # A sweep's points share one process, whose memory is no one point's.
        with nullcontext() if folder.shared else meter.watching_memory():
            yield
    except BaseException:
        with suppress(Exception):  # the first failure is the one to report
            record(finished=False)
        raise
    else:
        record(finished=True)
    finally:
        runner.progress.meter = None


def _joined(
    earlier: dict[str, Any], run: dict[str, Any], steps: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """A step that was kept keeps its figures, and one that was resumed adds to them."""
    same = []
    for stage, inputs in run["inputs"].items():
        if earlier.get("inputs", {}).get(stage) != inputs:
            break
        same.append(stage)
    joined = {n: u for n, u in earlier.get("measured", {}).items() if _stage_of(n) in same}
    for name, usage in steps.items():
        if (begun := joined.get(name, {})).get("unfinished"):
            usage["seconds"] += begun["seconds"]
            usage["memory"] = max(usage["memory"], begun["memory"])
        joined[name] = {**usage, "seconds": round(usage["seconds"], 4)}
    return joined


def _stage_of(step: str) -> str:
    first, *rest = step.split()
    if first in ("labels", "standardize"):
        return "intake"
    return first + rest[0] if first == "layer" else first
