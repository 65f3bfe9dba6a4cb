"""Slurm."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lofistream.engine.sites.schedulers.base import JobState, Scheduler, clock, given, mebibytes
from lofistream.engine.sites.settings import Site

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


class Slurm(Scheduler):
    title, prefix, submitter, canceller = "Slurm", "#SBATCH", "sbatch", "scancel"
    id_pattern, task_variable = r"^Submitted batch job (\d+)", "SLURM_ARRAY_TASK_ID"
    id_variable, jobqueue_class = "SLURM_JOB_ID", "SLURMCluster"
    # Not every release of srun inherits the cores. One node's failure leaves the others running.
    launcher = (
        'srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}"'
        " \\\n    --export=ALL --kill-on-bad-exit=0 --wait=0"
    )

    def requests(self, site: Site, name: str, tasks: int | None) -> list[str]:
        return [
            f"--job-name={name}",
            *given(("--account=", site.account), ("--partition=", site.queue)),
            *given(("--array=1-", tasks)),
            f"--time={clock(site.time)}",
            f"--nodes={site.nodes}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={site.cores}",
            f"--mem={mebibytes(site.memory)}M",
            *given(("--gres=gpu:", site.gpus)),
            f"--signal=B:USR1@{site.warning_seconds}",
            "--requeue",
        ]

    def jobqueue_options(self, site: Site) -> dict[str, Any]:
        return {
            "account": site.account,
            "log_directory": None,
            "walltime": clock(site.time),
            "job_mem": f"{mebibytes(site.memory)}M",
            "job_extra_directives": given(("--gres=gpu:", site.gpus)),
        }

    def submit_command(self, log: Path) -> list[str]:
        """Slurm fills in % patterns all along a log's path, unless that has a backslash."""
        path = str(log)
        escaped = path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
        return [self.submitter, f"--output={escaped}", "--open-mode=append"]

    def requeue(self, *, array: bool) -> str:
        # One task has the array's own id, by which every task would be queued again.
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if array else "$SLURM_JOB_ID"
        return f'scontrol requeue "{job}"'

    def states(self, name: str, ids: Sequence[str]) -> list[JobState]:
        """Asked for by name, since an id that Slurm has forgotten is an error, or another's."""
        options = ("--noheader", "--all", "--array", "--states=all", "--format=%F|%T|%L|%r")
        rows = (
            row.split("|", 3) for row in self.ask("squeue", f"--name={name}", *options).splitlines()
        )
        states = [_state(*row[1:]) for row in rows if row[0] in ids]
        if len(states) > 1:  # the times left would keep them from being counted together
            return [JobState(s.phase, "running") if s.phase == "running" else s for s in states]
        return states


def _state(state: str, left: str, reason: str) -> JobState:
    if state in _ENDED:
        return JobState("ended", state.lower().replace("_", " "))
    if state == "RUNNING":
        return JobState("running", f"running, {left} of its time left")
    if state == "COMPLETING":  # which a job also is on its way back to the queue
        return JobState("running", "leaving its nodes")
    text = "queued" if state == "PENDING" else state.lower().replace("_", " ")
    return JobState("queued", text if reason == "None" else f"{text} ({reason})")
