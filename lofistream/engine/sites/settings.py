"""The site file: what to ask of a batch system, and how to prepare its nodes."""

import datetime
import math
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dask.utils import parse_timedelta
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lofistream.data.places import SECRET_URL
from lofistream.data.toml_file import read_toml
from lofistream.engine.resources import parse_size
from lofistream.errors import InputError
from lofistream.settings import Count, Natural, Settings

_MOST_THREADS = 8  # of one worker, whose threads share an interpreter lock
_CALLED = {
    "partition": "queue",
    "project": "account",
    "walltime": "time",
    "cpus": "cores",
    "modules": "setup",
    "scratch": "node_scratch",
}
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_SECRET = re.compile(
    r"""(\w*(?:SECRET|PASSWORD|TOKEN(?![A-Z])|(?:ACCESS|ACCOUNT|API)_KEY|CONNECTION_STRING)\w*)"""
    r"""(?<!_FILE)=["']?[^\s"'$`]""",
    re.IGNORECASE,
)


def _seconds(value: Any) -> int:
    """A bare number and "10:00" are refused, since each scheduler reads them its own way."""
    text = str(value).strip() if isinstance(value, str | datetime.time) else ""
    seconds = 0.0
    if clock := _CLOCK.fullmatch(text):
        sizes = (86400, 3600, 60, 1)
        seconds = sum(int(n or 0) * size for n, size in zip(clock.groups(), sizes, strict=True))
    elif spoken := re.fullmatch(
        r"(\d{1,9}(?:\.\d+)?)\s*(?:([smhd])|(s)ec(?:ond)?s?|(m)in(?:ute)?s?|(h)ours?|(d)ays?)",
        text.lower(),
    ):
        seconds = parse_timedelta("".join(filter(None, spoken.groups())))
    if seconds < 1:
        raise ValueError(f'needs a time such as "90min", "12h" or "12:00:00", not {value!r}.')
    return round(seconds)


def _bytes(value: Any) -> int | None:
    try:
        return parse_size(value if isinstance(value, str) else str(value), "it")
    except InputError:
        raise ValueError(f'needs a size with a unit, such as "64GB", not {value!r}.') from None


def _name(value: Any) -> str:
    """Schedulers share no way to quote in a directive, so names must need none."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"needs a name in quotes, not {value!r}.")
    if not re.fullmatch(r"[\w@][\w.,:@+/-]*", name := str(value).strip(), re.ASCII):
        raise ValueError(f"needs a name of letters, digits and . , : @ + / - _, not {value!r}.")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _one_line(text: str) -> str:
    if not (_without_secret(text).strip() and text.isprintable()):
        raise ValueError(f"needs one line of text, not {text!r}.")
    return text.strip()


def _without_secret(text: str) -> str:
    if (named := _SECRET.search(text)) or SECRET_URL.search(text):
        secret = f"the value of {named[1]}" if named else "a URL's password"
        raise ValueError(
            f"{secret} would be copied into the batch script. Keep it in a file that only you "
            'can read, and put "source FILE" in setup.'
        )
    return text


def _shell_lines(text: str) -> str:
    return "\n".join(_without_secret(text).strip().splitlines())


_Seconds = Annotated[int, BeforeValidator(_seconds)]
_Bytes = Annotated[int, BeforeValidator(_bytes)]
_Name = Annotated[str, BeforeValidator(_name)]
_Lines = Annotated[list[Annotated[str, AfterValidator(_one_line)]], BeforeValidator(_listed)]
_Shell = Annotated[list[Annotated[str, AfterValidator(_shell_lines)]], BeforeValidator(_listed)]


class Site(Settings):
    """Times are in seconds and sizes in bytes. `cores`, `memory` and `gpus` are of each node."""

    scheduler: Literal["slurm", "pbs", "lsf", "sge"]
    """The batch system. PBS is Professional or OpenPBS. On SGE, `submit` takes one node only."""
    account: _Name | None = None
    """The project to charge."""
    queue: _Name | None = None
    """The partition or queue."""
    time: _Seconds
    """The limit of one job, such as `"90min"`, `"12h"` or `"1-12:00:00"`."""
    nodes: Count = 1
    """How many nodes to ask for."""
    cores: Count
    """Of each node."""
    memory: _Bytes
    """Of each node, such as `"120GB"` or `"112GiB"`."""
    gpus: Natural = 0
    """On each node."""
    gpu_memory: _Bytes | None = None
    """Of one GPU, so that a run can be planned without one."""
    workers: Count | None = None
    """CPU worker processes on each node. By default, enough for at most 8 threads each; a
    submitted job of one node then has only threads. One for each core suits a sweep of small
    points."""
    client_memory: _Bytes | None = None
    """In a submitted job with workers, what the first node sets aside for the solvers and the
    readout. By default, a quarter of `memory`."""
    parallel_environment: _Name = "smp"
    """SGE's name for the cores of one node."""
    directives: _Lines = Field(default=[])
    """Further directives for the scheduler, such as `"--qos=long"`."""
    omit: _Lines = Field(default=[])
    """Our own directives are left out if they contain any of these texts."""
    setup: _Shell = Field(default=[])
    """Shell lines, such as `module load`, that run first in a login shell."""
    python: Annotated[
        list[Annotated[str, AfterValidator(_without_secret)]], BeforeValidator(_listed)
    ] = Field(default=[])
    """The command that starts Python on a node, as a list of words. By default, the Python that
    submits."""
    interface: _Name | None = None
    """The network for Dask, such as `"ib0"`. With `--cluster`, this machine needs it too. By
    default, that of the host's name."""
    node_scratch: str | None = None
    """Each node's own disk, for workers' temporary files. `$NAME` is filled in on the node.
    Features never go here, but to the run folder or `--scratch`."""
    shared_folder: str = Field(default="~/.cache/lofistream", min_length=1)
    """A folder that all nodes see, for the run's key and for logs that have no place in the run
    folder. It may use `$NAME`. Old logs there can be deleted."""
    warning: _Seconds | None = None
    """How long before the time limit a job saves and stops. By default 5 minutes, or a quarter of
    `time` if that is less."""
    requeues: Natural = 10
    """How often a job may queue itself again."""
    queue_wait: _Seconds = 3600
    """How long `--cluster` waits for jobs that are queued."""
    connect_wait: _Seconds = 300
    """How long a node that is running may take to connect."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.gpus and not self.gpu_memory:
            raise ValueError('gpus needs gpu_memory, such as "80GB", to plan without a GPU.')
        if self.gpus and self.workers not in (None, self.gpus):
            raise ValueError("each GPU gets one worker. Remove workers.")
        if self.node_workers > self.cores:
            raise ValueError(f"{self.node_workers} workers need a core each. Raise cores.")
        if (self.client_memory or 0) >= self.memory:
            raise ValueError("client_memory is a part of the first node's memory. Lower it.")
        if self.warning_seconds >= self.time:
            raise ValueError("the warning must come after the job starts. Lower it, or raise time.")
        return self

    @property
    def node_workers(self) -> int:
        if self.gpus or self.workers:
            return self.gpus or self.workers or 1
        # The count that leaves the fewest cores idle, with threads of at least half the most.
        fewest = math.ceil(self.cores / _MOST_THREADS)
        return min(range(fewest, 2 * fewest), key=lambda count: self.cores % count)

    @property
    def warning_seconds(self) -> int:
        return self.warning or min(300, self.time // 4)

    @property
    def interpreter(self) -> list[str]:
        return self.python or [sys.executable]


def read_site(location: str | Path) -> Site:
    """With `shared_folder` made absolute."""
    path = Path(location).expanduser()
    values = read_toml(path, "site")
    if "scheduler" not in values and {"data", "layers"} & set(values):
        raise InputError(f"{path} is a pipeline. Give a site file, such as those in deploy/.")
    if theirs := next((key for key in values if key in _CALLED), None):
        raise InputError(f"{path}: {theirs} is called {_CALLED[theirs]} here. Rename it.")
    site = Site.parse(values, str(path))
    folder = expand(site.shared_folder)
    if folder is None or "://" in folder:
        raise InputError(
            f"{path}: shared_folder needs a folder that all nodes see, and any variable in it must "
            f"be set, not {site.shared_folder!r}."
        )
    return site.model_copy(update={"shared_folder": os.path.abspath(path.parent / folder)})


def expand(folder: str) -> str | None:
    """With ~ and $NAME filled in, without a shell. None if a name has no value here."""
    if not all(map(os.environ.get, re.findall(r"\$\{?([A-Za-z_]\w*)", folder))):
        return None
    return os.path.expanduser(os.path.expandvars(folder))
