"""How far a run or a sweep has got, from its folder alone."""

import time
from pathlib import Path
from typing import Any

from lofistream.data.lease import is_alive, last_report
from lofistream.data.places import entries
from lofistream.data.stores import finished_mark
from lofistream.errors import format_seconds
from lofistream.pipeline.folders.folder import RunFolder, existing_folder, running_points
from lofistream.pipeline.folders.stages import stage_names

_RESUME = "Run the same command again to resume."


def status(location: str | Path) -> dict[str, str]:
    folder = existing_folder(location)
    report, run, sweep = last_report(folder.path), *map(folder.read, ("run.json", "sweep.json"))
    result = folder.read("result.json") or (sweep and finished_mark(folder.path / "results.zarr"))
    facts = {"state": _state(report, bool(result), bool(run or sweep))}
    if job := folder.read("job.json"):
        from lofistream.pipeline.batch.state import job_state, last_logged  # and Dask

        facts["job"] = job_state(job)
        if job.get("id") and not result:
            facts["log"] = last_logged(job)
    if run:
        stages = stage_names(run["inputs"])
        done = [s.partition("-")[0] for s in stages if finished_mark(folder.record(s))]
        facts["stages"] = f"{len(done)} of {len(stages)} done" + f": {', '.join(done)}" * bool(done)
    if sweep:
        running = len(running_points(folder))
        facts["points"] = _points(folder, set(sweep["points"].values())) + f", {running} running"
        if running and not is_alive(report):
            facts["state"] = "running in parts"
    if step := ", ".join(filter(None, (report.get("step"), report.get("position")))):
        facts["step"] = step
    if facts["state"].startswith("running") and report.get("left") is not None:
        facts["time left"] = f"about {format_seconds(report['left'])} ({report['share']:.0%} done)"
    return facts


def _state(report: dict[str, Any], finished: bool, begun: bool) -> str:
    if not report:
        return "finished" if finished else f"unfinished. {_RESUME}" if begun else "not started"
    if "ended" in report:
        return f"stopped: {report['ended']}"
    if not is_alive(report):
        silence = time.time() - report["time"]
        ago = f"on {report['host']}, last heard {format_seconds(silence)} ago"
        return "finished" if finished else f"killed or cut off {ago}. {_RESUME}"
    return f"running on {report['host']}"


def _points(folder: RunFolder, names: set[str]) -> str:
    begun = [entry for entry in entries(folder.path / "points") if entry.name in names]
    return f"{sum((entry / 'result.json').exists() for entry in begun)} of {len(names)} done"
