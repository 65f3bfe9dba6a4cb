"""The runner on a `distributed` cluster."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Client, KilledWorker

from lofistream.engine.progress import Progress
from lofistream.engine.resources import Resources
from lofistream.engine.runner import (
    ATTEMPTS,
    Graph,
    Runner,
    Stop,
    WholeJob,
    WorkerLost,
    run_alone,
    trim_heap,
)
from lofistream.errors import ClusterError

WAIT_SECONDS = 120


class ClusterRunner(Runner):
    def __init__(self, client: Client, resources: Resources, progress: Progress) -> None:
        super().__init__(resources, progress)
        self._client = client
        self._addresses = sorted(client.nthreads())

    def place(self, values: Sequence[Any]) -> list[Any]:
        with self._noticing_losses():
            return [self._scatter(value, [self._address(i)]) for i, value in enumerate(values)]

    def compute(
        self, graph: Graph, roots: list[Any], lanes: Mapping[Any, int], stop: Stop
    ) -> list[Any]:
        preferred = {key: [self._address(lane)] for key, lane in lanes.items()}
        annotations = {"workers": preferred.get, "allow_other_workers": True}
        layer = MaterializedLayer(graph, annotations=annotations)
        with self._noticing_losses():
            return self._client.get(HighLevelGraph({"round": layer}, {"round": set()}), roots)

    def side_by_side(self, jobs: Sequence[WholeJob]) -> Iterator[tuple[int, Any]]:
        """A job's plan takes all of a worker, so each gets its next one only when it is free."""
        one, waiting = self.resources.slots()[1], deque((index, 1) for index in range(len(jobs)))
        running: dict[Any, tuple[str, int, int]] = {}
        ended = threading.Event()
        try:
            while waiting or running:
                busy = {address for address, *_ in running.values()}
                free = [a for a in wait_for_workers(self._client, self.progress) if a not in busy]
                for address in free[: len(waiting)]:
                    index, attempt = waiting.popleft()
                    job = partial(run_alone, jobs[index], one)
                    future = self._client.submit(job, workers=[address], pure=False)
                    running[future] = address, index, attempt
                    future.add_done_callback(lambda _: ended.set())
                ended.wait(1)  # a job whose worker is lost never ends, so look anyway
                ended.clear()
                alive = self._client.nthreads()
                for future, (address, index, attempt) in list(running.items()):
                    if future.status == "finished" or (future.done() and address in alive):
                        del running[future]
                        yield index, future.result()
                    elif address not in alive:
                        del running[future]
                        future.cancel()
                        if attempt == ATTEMPTS:
                            raise ClusterError(
                                f"Workers died {ATTEMPTS} times on one job. See their logs; if "
                                "they ran out of memory, lower --memory."
                            )
                        self.progress.note("A worker was lost; repeating its job.")
                        waiting.appendleft((index, attempt + 1))
        finally:
            self._client.cancel(list(running))

    def release(self) -> None:
        self._client.run(trim_heap, on_error="ignore")
        trim_heap()

    def _address(self, lane: int) -> str:
        return self._addresses[lane % len(self._addresses)]

    def _scatter(self, value: Any, workers: list[str]) -> Any:
        return self._client.scatter([value], workers=workers, hash=False, timeout=5)[0]

    @contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, KilledWorker, OSError) as error:
            # An OSError is the task's own, a full disk say, unless a worker has gone.
            if isinstance(error, OSError) and set(self._addresses) <= set(self._client.nthreads()):
                raise
            self._addresses = wait_for_workers(self._client, self.progress)
            raise WorkerLost(type(error).__name__) from error


def wait_for_workers(client: Client, progress: Progress) -> list[str]:
    """The workers' addresses, once there is at least one."""
    deadline = time.monotonic() + WAIT_SECONDS
    if not client.nthreads():
        progress.note(f"The cluster has no workers; waiting up to {WAIT_SECONDS} s for one.")
    while not (workers := client.nthreads()):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"No worker joined within {WAIT_SECONDS} s. Start workers and run the command "
                "again; finished layers are kept."
            )
        time.sleep(0.2)
    return sorted(workers)
