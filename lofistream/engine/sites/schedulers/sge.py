"""Grid Engine."""

from collections.abc import Sequence
from typing import Any

from lofistream.engine.sites.schedulers.base import (
    OWN_LOG,
    REQUEUE_STATUS,
    JobState,
    Scheduler,
    clock,
    given,
    mebibytes,
)
from lofistream.engine.sites.settings import Site


class Sge(Scheduler):
    title, prefix, submitter, canceller = "Grid Engine", "#$", "qsub", "qdel"
    id_pattern, task_variable = r"Your job(?:-array)? (\d+)", "SGE_TASK_ID"
    id_variable, jobqueue_class = "JOB_ID", "SGECluster"
    launcher = None  # how slots spread over nodes is up to each site's parallel environments

    def requests(self, site: Site, name: str, tasks: int | None) -> list[str]:
        return [
            f"-N {name}",
            *given(("-P ", site.account), ("-q ", site.queue), ("-t 1-", tasks)),
            f"-l h_rt={clock(site.time)}",
            *_node(site),
            "-r y",
            "-cwd",
            "-j y",
            f"-o {OWN_LOG}",
        ]

    def jobqueue_options(self, site: Site) -> dict[str, Any]:
        return {
            "project": site.account,
            "walltime": clock(site.time),
            "job_extra_directives": _node(site),
        }

    def requeue(self, *, array: bool) -> str:
        return f"exit {REQUEUE_STATUS}"

    def states(self, name: str, ids: Sequence[str]) -> list[JobState]:
        rows = map(str.split, self.ask("qstat", "-g", "d", "-u", "*").splitlines())
        return [_state(row[4]) for row in rows if len(row) > 4 and row[0] in ids]


def _node(site: Site) -> list[str]:
    """Memory is counted for each slot."""
    return [
        f"-pe {site.parallel_environment} {site.cores}",
        f"-l mem_free={mebibytes(site.memory // site.cores)}M",
        *given(("-l gpu=", site.gpus)),
        "-S /bin/bash",
    ]


def _state(letters: str) -> JobState:
    if set(letters) & set("rt"):
        return JobState("running", "running")
    return JobState("queued", "queued" if letters == "qw" else f"waiting ({letters})")
