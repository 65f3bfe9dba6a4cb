"""PBS Professional and OpenPBS."""

import re
from collections.abc import Sequence
from typing import Any

from lofistream.engine.sites.schedulers.base import (
    OWN_LOG,
    JobState,
    Scheduler,
    clock,
    given,
    mebibytes,
)
from lofistream.engine.sites.settings import Site

SUCCESSOR = "successor"  # the file with the id of the job that took over
_STATES = {
    "R": JobState("running", "running"),
    "E": JobState("running", "leaving its nodes"),
    "H": JobState("queued", "held"),
    "F": JobState("ended", "finished"),
    "X": JobState("ended", "finished"),
}


class Pbs(Scheduler):
    title, prefix, submitter, canceller = "PBS", "#PBS", "qsub", "qdel"
    id_pattern, task_variable = r"^(\d+\S*)", "PBS_ARRAY_INDEX"
    id_variable, jobqueue_class = "PBS_JOBID", "PBSCluster"
    # pbsdsh passes on neither the environment nor the folder.
    launcher = """pbsdsh -- /bin/bash -lec "$(declare -f prepare)"'; prepare; exec "$@"' node"""

    def requests(self, site: Site, name: str, tasks: int | None) -> list[str]:
        return [
            f"-N {name}",
            *given(("-A ", site.account), ("-q ", site.queue), ("-J 1-", tasks)),
            f"-l walltime={clock(site.time)}",
            f"-l {_select(site, site.nodes)}",
            *["-l place=scatter"] * (site.nodes > 1),
            "-r y",
            "-S /bin/bash",
            "-j oe",
            f"-o {'scheduler-^array_index^.log' if tasks else OWN_LOG}",
        ]

    def jobqueue_options(self, site: Site) -> dict[str, Any]:
        return {
            "account": site.account,
            "walltime": clock(site.time),
            "resource_spec": _select(site, 1),
        }

    def requeue(self, *, array: bool) -> str | None:
        """Only operators may use qrerun, so the job submits its own script again."""
        return None if array else f'(cd "$batch" && qsub job.sh >{SUCCESSOR})'

    def states(self, name: str, ids: Sequence[str]) -> list[JobState]:
        listing = self.ask("qstat", "-f", "-t", *ids, unknown="Unknown Job|has finished")
        letters = re.findall(r"^\s*job_state = (\w)", listing, re.M)
        # B is an array as a whole, whose tasks are listed too.
        return [_STATES.get(s, JobState("queued", "queued")) for s in letters if s != "B"]


def _select(site: Site, nodes: int) -> str:
    chunk = f"select={nodes}:ncpus={site.cores}:mem={mebibytes(site.memory)}mb"
    return chunk + f":ngpus={site.gpus}" * bool(site.gpus)
