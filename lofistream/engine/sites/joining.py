"""The client's side of a meeting: where its scheduler listens, and the wait for the workers."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Client

from lofistream.engine.clusters import LOOPBACK_PAGES, require_interface
from lofistream.engine.progress import Progress
from lofistream.engine.resources import Resources
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.schedulers.base import JobState, summarize_states
from lofistream.engine.sites.sizing import BUDGET, Sizing
from lofistream.engine.stopping import WARNED, stopped_by_warning
from lofistream.errors import ClusterError, InputError, format_seconds, some_of

ASK_SECONDS = (1.0, 30.0)  # between questions to the batch system: at first, and at most


def scheduler_options(interface: str | None) -> dict[str, Any]:
    """One address that the nodes can reach, and no page beyond loopback."""
    require_interface(interface)
    try:
        where = {"interface": interface} if interface else {"host": _own_address()}
    except OSError:
        raise InputError(
            f"The name {socket.gethostname()} has no address. Set interface in the site file."
        ) from None
    return {**where, "port": 0, "dashboard": False, "dashboard_address": LOOPBACK_PAGES}


def _own_address() -> str:
    return socket.gethostbyname(socket.gethostname())


@contextmanager
def hosting(cluster: Any, meeting: Meeting) -> Iterator[Client]:
    """A client of `cluster`, whose key is on offer to the nodes meanwhile. It closes both."""
    batched = logging.getLogger("distributed.batched")
    with ExitStack() as stack:
        stack.callback(batched.setLevel, batched.level)
        stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=True))
        try:
            meeting.offer_key(cluster.scheduler_address, cluster.security)
            yield client
        finally:
            meeting.withdraw_key()
            # The scheduler and its workers report each other's end with tracebacks.
            batched.setLevel(logging.WARNING)
            for nanny in (False, True):
                hush = partial(client.run, logging.disable, nanny=nanny, on_error="ignore")
                with suppress(OSError):  # a timeout too: a node may be out of reach
                    client.sync(hush, callback_timeout=2)


def await_nodes(
    client: Client,
    meeting: Meeting,
    ask: Callable[[], list[JobState]],
    progress: Progress,
    *,
    queue_wait: int,
    logs: str,
) -> None:
    """Wait until every node has joined, or no more will. `ask` gives the state of each node's job.

    The plan is made for the workers that are there, so it pays to wait for all of them.
    """
    sizing, started = meeting.sizing(), time.monotonic()
    wanted, next_question, told = sizing.nodes * sizing.workers, started, ""
    starts: list[float] = []  # when each node was first seen running
    while (workers := len(client.nthreads())) < wanted:
        if WARNED.is_set():
            raise stopped_by_warning()
        if (now := time.monotonic()) >= next_question:
            next_question = now + min(max((now - started) / 10, ASK_SECONDS[0]), ASK_SECONDS[1])
            states = ask()
            queued = [state for state in states if state.phase == "queued"]
            running = sum(state.phase == "running" for state in states)
            starts += [now] * (sizing.nodes - len(queued) - len(starts))
            failures = meeting.failures()
            silent = min(running, sizing.nodes - len(queued) - len(failures))
            silent -= workers // sizing.workers
            if queued and (text := summarize_states(queued)) != told:
                progress.note(f"waiting for {len(queued)} of {sizing.nodes} job(s): {text}")
                told = text
            connecting = silent > 0 and now < starts[-1] + sizing.connect_wait
            if not connecting and not (queued and now < started + queue_wait):
                why = _why_absent(queued, silent, failures, sizing, queue_wait)
                if not workers:
                    raise ClusterError(f"No worker joined. {why} {logs}")
                progress.note(f"Going on with {workers} of {wanted} workers. {why} {logs}")
                return
        time.sleep(0.1)
    meeting.withdraw_key()  # everyone who needs it has it
    threads = sorted(set(client.nthreads().values()))
    kind = "one GPU" if sizing.gpu_memory else f"{'/'.join(map(str, threads))} thread(s)"
    progress.note(f"{sizing.nodes} node(s) joined, each with {sizing.workers} worker(s) of {kind}")


def _why_absent(
    queued: list[JobState], silent: int, failures: list[str], sizing: Sizing, queue_wait: int
) -> str:
    causes = []
    if queued:
        causes.append(
            f"{len(queued)} job(s) are still in the queue after {format_seconds(queue_wait)}: "
            f"{summarize_states(queued)}. Raise queue_wait, ask for less, or use lofistream submit."
        )
    if silent > 0:
        causes.append(
            f"{silent} node(s) are running, but did not connect within "
            f"{format_seconds(sizing.connect_wait)}. Check the site's interface and shared_folder."
        )
    if failures:
        causes.append(f"{len(failures)} node(s) failed. {some_of(failures, 1)}")
    return (
        " ".join(causes) or "The missing nodes ended before they connected; check setup and python."
    )


def joined_resources(client: Client, addresses: list[str], sizing: Sizing) -> Resources:
    """As the nodes found them, which may be less than the site file asked for."""
    everyone = client.scheduler_info(n_workers=-1)["workers"]
    workers = [everyone[address] for address in addresses]
    return replace(
        sizing.resources(),
        workers=len(workers),
        threads=min(worker["nthreads"] for worker in workers),
        worker_memory=int(min(worker["resources"][BUDGET] for worker in workers)),
    )
