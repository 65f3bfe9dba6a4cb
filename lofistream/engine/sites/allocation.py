"""A cluster on the nodes of the batch job that this process is in. Its script starts the nodes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import dask
from distributed import Client, Scheduler, Security, SpecCluster

from lofistream.engine.clusters import OWN_CLUSTER
from lofistream.engine.progress import Progress
from lofistream.engine.sites.joining import await_nodes, hosting, scheduler_options
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.schedulers.base import JobState


@contextmanager
def allocation_workers(meeting: Meeting, progress: Progress) -> Iterator[Client]:
    sizing, security = meeting.sizing(), Security.temporary()
    options = {**scheduler_options(sizing.interface), "protocol": "tls", "security": security}

    def states() -> list[JobState]:
        return [] if meeting.nodes_ended() else [JobState("running", "running")] * sizing.nodes

    with dask.config.set(OWN_CLUSTER):
        scheduler = {"cls": Scheduler, "options": options}
        cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL)
        with hosting(cluster, meeting) as client:
            logs = "The nodes' own messages are in this log."
            await_nodes(client, meeting, states, progress, queue_wait=0, logs=logs)
            yield client
