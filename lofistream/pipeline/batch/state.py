"""The scheduler's view of the job in a folder's job.json."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lofistream.engine.sites.schedulers import SCHEDULERS
from lofistream.engine.sites.schedulers.base import JobState, summarize_states
from lofistream.engine.sites.schedulers.pbs import SUCCESSOR
from lofistream.errors import ClusterError


def job_state(record: dict[str, Any]) -> str:
    """One line. It is never an error that the scheduler cannot be asked."""
    if not record.get("id") or record.get("scheduler") not in SCHEDULERS:
        return "No job was submitted"
    job = f"{SCHEDULERS[record['scheduler']].title} job {current_id(record)}"
    try:
        states = job_states(record)
    except ClusterError as error:
        return f"{job}: state unknown. {error}"
    return f"{job}: {summarize_states(states) or 'no longer in the queue'}"


def last_logged(record: dict[str, Any]) -> str:
    """Where the job's log is and how it ends, which is why a job that failed did."""
    pattern = "task-*.log" if record["tasks"] else Path(record["log"]).name
    logs = list(Path(record["batch_folder"]).glob(pattern))
    if not logs:
        return f"{record['log']} (not yet written)"
    newest = max(logs, key=lambda log: log.stat().st_mtime)
    last = newest.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"{newest}, which ends: {last}"


def job_states(record: dict[str, Any]) -> list[JobState]:
    return SCHEDULERS[record["scheduler"]].states(record["name"], [current_id(record)])


def current_id(record: dict[str, Any]) -> str:
    with suppress(OSError):
        return (Path(record["batch_folder"]) / SUCCESSOR).read_text().strip() or record["id"]
    return record["id"]
