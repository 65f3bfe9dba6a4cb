"""IBM Spectrum LSF."""

from collections.abc import Sequence
from typing import Any

from lofistream.engine.sites.schedulers.base import (
    OWN_LOG,
    REQUEUE_STATUS,
    JobState,
    Scheduler,
    given,
    mebibytes,
)
from lofistream.engine.sites.settings import Site

_STATES = {
    "RUN": JobState("running", "running"),
    "PEND": JobState("queued", "queued"),
    "DONE": JobState("ended", "completed"),
    "EXIT": JobState("ended", "failed"),
}


class Lsf(Scheduler):
    title, prefix, submitter, canceller = "LSF", "#BSUB", "bsub", "bkill"
    id_pattern, task_variable = r"Job <(\d+)>", "LSB_JOBINDEX"
    id_variable, jobqueue_class = "LSB_JOBID", "LSFCluster"
    launcher = 'blaunch -no-shell -z "$(sort -u "$LSB_DJOB_HOSTFILE" | xargs)"'

    def requests(self, site: Site, name: str, tasks: int | None) -> list[str]:
        return [
            f'-J "{name}[1-{tasks}]"' if tasks else f"-J {name}",
            *given(("-P ", site.account), ("-q ", site.queue)),
            f"-W {_minutes(site)}",
            f"-n {site.nodes * site.cores}",
            f'-R "span[ptile={site.cores}]"',
            f'-R "rusage[mem={mebibytes(site.memory)}MB/host]"',
            *_gpus(site),
            f'-Q "{REQUEUE_STATUS}"',
            f"-o {OWN_LOG}",
        ]

    def jobqueue_options(self, site: Site) -> dict[str, Any]:
        return {
            "project": site.account,
            "walltime": _minutes(site),
            "job_extra_directives": _gpus(site),
        }

    def requeue(self, *, array: bool) -> str:
        return f"exit {REQUEUE_STATUS}"

    def states(self, name: str, ids: Sequence[str]) -> list[JobState]:
        listing = self.ask("bjobs", "-noheader", "-o", "stat", *ids, unknown="is not found")
        words = [line.strip() for line in listing.splitlines() if line.strip().isupper()]
        return [_STATES.get(word, JobState("queued", f"waiting ({word})")) for word in words]


def _minutes(site: Site) -> str:
    minutes = -(-site.time // 60)
    return f"{minutes // 60:02}:{minutes % 60:02}"


def _gpus(site: Site) -> list[str]:
    return [f'-gpu "num={site.gpus}:j_exclusive=yes"'] * bool(site.gpus)
