"""Checking a request, and handing it to the scheduler."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lofistream.data.lease import Lease
from lofistream.data.places import absolute, is_url
from lofistream.engine.execution import Execution
from lofistream.engine.progress import logger
from lofistream.engine.resources import Resources
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.schedulers import SCHEDULERS
from lofistream.engine.sites.schedulers.base import OWN_LOG, summarize_states
from lofistream.engine.sites.schedulers.pbs import SUCCESSOR
from lofistream.engine.sites.settings import read_site
from lofistream.errors import ClusterError, InputError
from lofistream.pipeline.batch.request import Request
from lofistream.pipeline.batch.script import REQUEUES, SCRIPT, batch_script, log_name
from lofistream.pipeline.batch.state import current_id, job_states
from lofistream.pipeline.drafts import Draft, parse_assignment, read_pipeline
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.job import make_job, open_sources
from lofistream.pipeline.sweeps.grid import asks_for_sweep
from lofistream.pipeline.sweeps.parts import require_file_system
from lofistream.pipeline.sweeps.schedule import plan_sweep


@dataclass(frozen=True)
class Submission:
    """A request that has been checked. Nothing is written until it is sent."""

    request: Request
    folder: RunFolder
    seconds: float  # planned, for the run or for an average task

    @property
    def script(self) -> str:
        return batch_script(self.request)

    def send(self) -> dict[str, Any]:
        """Returns what job.json now holds."""
        request, batch = self.request, self.request.batch_folder
        scheduler = SCHEDULERS[request.site.scheduler]
        scheduler.require()
        record = {
            "scheduler": request.site.scheduler,
            "id": None,
            "name": request.name,
            "command": "sweep" if request.sweep else "run",
            "tasks": request.tasks,
            "submitted": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "batch_folder": str(batch),
            "log": str(batch / log_name("*" if request.tasks else "")),
        }
        if not self.folder.read("job.json"):  # what marks a new folder as ours
            self.folder.write("job.json", record)
        # Not the run's own lease, which the job may want before this ends.
        with _leased(batch):
            self._refuse_if_busy()
            self.folder.write("job.json", record)
            for stale in (batch / SUCCESSOR, *batch.glob(f"{REQUEUES}*")):
                stale.unlink(missing_ok=True)
            if request.has_site_workers:
                Path(request.site.shared_folder).mkdir(parents=True, exist_ok=True)
                Meeting(batch).write_sizing(request.sizing)
            (batch / SCRIPT).write_text(self.script, encoding="utf-8")
            job = scheduler.submit(batch / SCRIPT, OWN_LOG if request.tasks else log_name(""))
            return self.folder.write("job.json", {**record, "id": job})

    def _refuse_if_busy(self) -> None:
        if (earlier := self.folder.read("job.json")).get("id"):
            scheduler, job = SCHEDULERS[earlier["scheduler"]], current_id(earlier)
            try:
                alive = [state for state in job_states(earlier) if state.phase != "ended"]
            except ClusterError as error:
                raise InputError(
                    f"Cannot tell whether {scheduler.title} job {job} still uses "
                    f"{self.request.out}. {error} If that job is over, delete job.json there."
                ) from None
            if alive:
                raise InputError(
                    f"{self.request.out} belongs to {scheduler.title} job {job}: "
                    f"{summarize_states(alive)}. Wait for it, run `{scheduler.canceller} {job}`, "
                    "or choose another folder."
                )
        with _leased(self.folder.path):  # refused while a run that was started by hand is writing
            pass


def _leased(folder: Path) -> AbstractContextManager[object]:
    return Lease(folder, dict).held(logger.info, lambda why: None)


def prepare(
    pipeline: str | Path,
    site_file: str | Path,
    out: str | Path,
    *,
    assignments: Sequence[str] = (),
    sweep: bool | None = None,
    tasks: int | None = None,
    scratch: str | None = None,
    **budgets: str | None,
) -> Submission:
    """By default a sweep if the pipeline has one. `tasks` makes a job array of it."""
    site, draft = read_site(site_file), read_pipeline(pipeline)
    typed = dict(map(parse_assignment, assignments))
    if sweep is None:
        sweep = asks_for_sweep(draft.values, typed) or bool(tasks)
    if tasks and not sweep:
        raise InputError("--array divides a sweep between jobs. Leave out --array or --no-sweep.")
    if tasks:
        require_file_system(out)
        site = site.model_copy(update={"nodes": 1})
    if site.nodes > 1 and not SCHEDULERS[site.scheduler].launcher:
        raise InputError(
            f"{site_file}: a job on {SCHEDULERS[site.scheduler].title} can have only one node. "
            f"Set nodes = 1, or use `lofistream run --cluster {site_file}`."
        )
    folder = RunFolder(out, scratch, kind="sweep" if sweep else "run")
    request = Request(
        str(Path(pipeline).absolute()),
        absolute(out).rstrip("/") if is_url(out) else str(folder.path),
        site,
        tuple(assignments),
        sweep,
        tasks,
        scratch and absolute(scratch),
        **budgets,
    )
    # Planning finds on the login node what would otherwise fail after hours in the queue.
    if not sweep:
        return Submission(request, folder, _planned_seconds(draft, typed, request.resources()))
    schedule = plan_sweep(draft, typed, request.resources())
    if tasks:  # PBS has no array of one
        tasks = min(tasks, len(schedule.points))
        request = replace(request, tasks=tasks if tasks > 1 else None)
    return Submission(request, folder, schedule.seconds() / (tasks or 1))


def _planned_seconds(draft: Draft, typed: dict[str, Any], resources: Resources) -> float:
    settings = draft.settings(typed)
    with Execution(progress=False).runner(start=False) as runner:
        sources = open_sources(settings, draft.folder)
        job = make_job(settings, draft.folder, sources, runner, sketch=True)
        return forecast(job, resources).total.seconds
