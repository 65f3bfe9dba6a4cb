"""A cluster whose client stays here, and whose nodes are jobs that dask-jobqueue submits."""

import logging
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Security, Status

from lofistream.engine.clusters import OWN_CLUSTER
from lofistream.engine.progress import Progress
from lofistream.engine.sites.joining import await_nodes, hosting, scheduler_options
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.schedulers import SCHEDULERS
from lofistream.engine.sites.schedulers.base import OWN_LOG, JobState
from lofistream.engine.sites.settings import Site
from lofistream.engine.sites.shell import node_command, prepare_function, quote, shebang
from lofistream.engine.sites.sizing import Sizing
from lofistream.errors import ClusterError, InputError

_IN_FOLDER = 'cd "$0" && exec "$@"'


@contextmanager
def queued_workers(site: Site, progress: Progress) -> Iterator[Client]:
    scheduler = SCHEDULERS[site.scheduler]
    scheduler.require()
    Path(site.shared_folder).mkdir(parents=True, exist_ok=True)
    prefix = time.strftime("workers-%Y%m%d-%H%M%S-")
    meeting = Meeting(Path(tempfile.mkdtemp(prefix=prefix, dir=site.shared_folder)))
    meeting.write_sizing(Sizing.of(site, with_client=False))
    with (
        _unwinding_on_signals(),
        dask.config.set(OWN_CLUSTER),
        hosting(cluster := make_cluster(site, meeting.folder), meeting) as client,
    ):
        ids = _submit(cluster, site)
        progress.note(f"submitted {len(ids)} job(s); their logs go to {meeting.folder}")

        def states() -> list[JobState]:
            try:
                return scheduler.states(cluster.job_name, ids)
            except ClusterError as error:  # a busy controller is no reason to give up
                return [JobState("queued", f"state unknown ({error})")] * len(ids)

        logs = f"The logs are in {meeting.folder}"
        await_nodes(client, meeting, states, progress, queue_wait=site.queue_wait, logs=logs)
        yield client


def make_cluster(site: Site, folder: Path) -> Any:
    """A dask-jobqueue cluster with no jobs yet, whose nodes meet and log in `folder`."""
    try:
        import dask_jobqueue
    except ImportError:
        raise InputError(
            "A site file as --cluster needs dask-jobqueue. Run "
            'pip install "lofistream[jobqueue]". lofistream submit works without it.'
        ) from None
    scheduler = SCHEDULERS[site.scheduler]
    kind = getattr(dask_jobqueue, scheduler.jobqueue_class)
    submitter = scheduler.submit_command(folder / OWN_LOG)
    body = (
        f"set -e\nmeeting={quote(folder)}\n"
        f'exec >>"$meeting/node-${{{scheduler.id_variable}}}.log" 2>&1\n\n'
        f'{prepare_function(site)}\nprepare\nexec {node_command(site)} "$meeting"\n'
    )

    class NodeJob(kind.job_cls):  # type: ignore[name-defined]
        """dask-jobqueue quotes nothing, so it writes only the header, and that has no path."""

        submit_command = shlex.join(["sh", "-c", _IN_FOLDER, str(folder), *submitter])
        refusal = ""

        def job_script(self) -> str:
            return f"{shebang(site)}\n{self.job_header}\n\n{body}"

        async def start(self) -> None:
            try:
                await super().start()
            except (RuntimeError, ValueError) as error:  # which Dask would only log
                self.refusal = str(error).rpartition("stderr:")[2].strip() or str(error)
                self.status = Status.failed

    class Cluster(kind):  # type: ignore[valid-type, misc]
        job_cls = NodeJob

        def _get_worker_security(self, security: Security) -> None:
            """It would write the key to files of its own, which outlive the cluster."""

    options: dict[str, Any] = {"log_directory": ".", **scheduler.jobqueue_options(site)}
    ours = options.pop("job_extra_directives", [])
    kept = [line for line in ours if not any(text in line for text in site.omit)]
    return Cluster(
        job_name=f"lofistream-{folder.name[-8:]}",
        queue=site.queue,
        cores=site.cores,
        memory=site.memory,
        processes=1,
        job_extra_directives=[*kept, *scheduler.extra_directives(site)],
        job_directives_skip=site.omit,
        security=Security.temporary(),
        scheduler_options=scheduler_options(site.interface),
        silence_logs=logging.CRITICAL,
        **options,
    )


def _submit(cluster: Any, site: Site) -> list[str]:
    cluster.scale(jobs=site.nodes)
    while True:
        jobs = list(cluster.workers.values())
        if len(jobs) == site.nodes and all(job.job_id or job.refusal for job in jobs):
            break
        time.sleep(0.05)
    if refusal := next((job.refusal for job in jobs if job.refusal), ""):
        raise SCHEDULERS[site.scheduler].refusal(refusal)
    return [job.job_id for job in jobs]


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A closed terminal or a plain kill must still cancel the jobs and remove the key."""
    main = threading.current_thread() is threading.main_thread()
    fatal = [
        s for s in (signal.SIGHUP, signal.SIGTERM) if main and signal.getsignal(s) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
