"""What each batch system must supply, and calling its commands."""

import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lofistream.engine.sites.settings import Site
from lofistream.errors import ClusterError, InputError

COMMAND_SECONDS = 60
REQUEUE_STATUS = 99  # on which LSF and SGE queue a job again
# Directives name files relative to the folder of submission, so that no path is ever in one.
OWN_LOG = "scheduler.log"


@dataclass(frozen=True)
class JobState:
    """Of a job, or of one task of an array."""

    phase: Literal["queued", "running", "ended"]
    text: str


class Scheduler(ABC):
    title: str
    prefix: str  # of a directive
    submitter: str
    canceller: str
    id_pattern: str  # finds the id in what the submitter prints
    id_variable: str
    task_variable: str  # an array task's number, from 1
    jobqueue_class: str
    launcher: str | None  # bash that runs the command after it once on each node

    @abstractmethod
    def requests(self, site: Site, name: str, tasks: int | None) -> list[str]:
        """The directives of a whole job, or of an array of `tasks`."""

    @abstractmethod
    def jobqueue_options(self, site: Site) -> dict[str, Any]:
        """For a job of one node, beyond what dask-jobqueue takes from every scheduler."""

    @abstractmethod
    def requeue(self, *, array: bool) -> str | None:
        """Bash with which a job queues itself again, if it can. $batch is its script's folder."""

    @abstractmethod
    def states(self, name: str, ids: Sequence[str]) -> list[JobState]:
        """Of those jobs that the scheduler still knows."""

    def header(self, site: Site, name: str, tasks: int | None) -> list[str]:
        ours = self.requests(site, name, tasks)
        kept = [line for line in ours if not any(text in line for text in site.omit)]
        return [f"{self.prefix} {line}" for line in (*kept, *self.extra_directives(site))]

    def extra_directives(self, site: Site) -> list[str]:
        return [line.removeprefix(self.prefix).strip() for line in site.directives]

    def require(self) -> None:
        if not shutil.which(self.submitter):
            raise InputError(
                f"There is no {self.submitter} here. Run this on a login node of a {self.title} "
                "cluster, or change scheduler in the site file."
            )

    def submit_command(self, log: Path) -> list[str]:
        """Run in the log's folder. `log` is where the scheduler's own messages best go."""
        return [self.submitter]

    def submit(self, script: Path, log: str) -> str:
        """The new job's id. The script goes in on standard input, which LSF alone insists on."""
        command = self.submit_command(script.with_name(log))
        done = _call(command, cwd=script.parent, input=script.read_text(encoding="utf-8"))
        if done.returncode or not (found := re.search(self.id_pattern, done.stdout, re.M)):
            raise self.refusal(done.stderr or done.stdout)
        return found[1]

    def refusal(self, answer: str) -> InputError:
        lines = (line.removeprefix(f"{self.submitter}: error:") for line in answer.splitlines())
        reasons = "; ".join(filter(None, (line.strip().rstrip(".") for line in lines)))
        return InputError(
            f"{self.title} refused the job: {reasons}. "
            "Check the site file's account, queue, time and sizes."
        )

    def ask(self, *command: str, unknown: str | None = None) -> str:
        """What `command` prints. An error that matches `unknown` means that a job is long gone."""
        done = _call(command)
        if done.returncode and not (unknown and re.search(unknown, done.stderr + done.stdout)):
            raise ClusterError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
        return done.stdout


def summarize_states(states: Sequence[JobState]) -> str:
    counts = Counter(state.text for state in states)
    return ", ".join(f"{n} {text}" if len(states) > 1 else text for text, n in counts.items())


def given(*options: tuple[str, object]) -> list[str]:
    """Each (start of a directive, value) that has a value."""
    return [f"{start}{value}" for start, value in options if value]


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def mebibytes(count: int) -> int:
    return -(-count // 2**20)


def _call(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=COMMAND_SECONDS,
            check=False,
            **options,
        )
    except FileNotFoundError:
        raise ClusterError(f"There is no {command[0]} on this machine.") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} did not answer within {COMMAND_SECONDS} s.") from None
