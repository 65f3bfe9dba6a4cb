"""The runner on a `distributed` cluster."""

import math
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Client, KilledWorker, get_worker, worker_client
from distributed.utils import sync

from lofistream.arrays.cuda.card import trim_pool
from lofistream.arrays.device import array_bytes
from lofistream.engine.checkpoints import Checkpoints
from lofistream.engine.progress import Progress
from lofistream.engine.relay import Relay, receive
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
from lofistream.engine.stopping import stopped_by_warning
from lofistream.engine.workers import check_visible, is_closed, wait_for_workers
from lofistream.errors import ClusterError

_RELAYED_BYTES = 2**19
_DRIVEN: WeakValueDictionary[str, Checkpoints] = WeakValueDictionary()  # on a worker


class ClusterRunner(Runner):
    """With `only_marked`, it uses only GPU workers. `home` is the worker that it runs on."""

    def __init__(
        self,
        client: Client,
        resources: Resources,
        progress: Progress,
        *,
        only_marked: bool = False,
        home: str | None = None,
    ) -> None:
        super().__init__(resources, progress)
        self._client, self._only_marked, self._home = client, only_marked, home
        self._addresses = self._workers()
        self._visible: set[str] = set()
        if home:
            self.device = resources.device

    def drive(self, job: WholeJob) -> Any:
        """The client may have no GPU, so the first worker runs the job, as a client itself."""
        if self.device == self.resources.device:
            return job(self)
        topic = f"lofistream-{uuid.uuid4().hex}"
        driver = partial(_drive, self.resources, self._only_marked, topic)
        self._client.subscribe_topic(topic, partial(receive, self.progress))
        try:
            for _ in range(ATTEMPTS):
                with suppress(WorkerLost), self._noticing_losses():
                    (sent,), first = self.share(job, 1), self._addresses[:1]
                    future = self._client.submit(driver, sent, workers=first, pure=False)
                    stop = partial(self._client.run, partial(_stop_driver, topic), workers=first)
                    return self._gather([future], first, stop)[0]
                self.progress.note("The worker that ran the solvers was lost; starting again.")
        finally:
            if not is_closed(self._client):
                self._client.unsubscribe_topic(topic)
        raise _repeated_deaths()

    @property
    def crowding(self) -> int:
        return math.ceil(self.resources.workers / len(self._addresses))

    def require_visible(self, locations: Sequence[str]) -> None:
        if unchecked := sorted(set(locations) - self._visible):
            with self._noticing_losses():
                check_visible(self._client, self._alive(), unchecked)
            self._visible.update(unchecked)

    @contextmanager
    def witnessing(self) -> Iterator[tuple[Any, list[Any]]]:
        topic, last_seen = f"lofistream-{uuid.uuid4().hex}", []  # type: ignore[var-annotated]
        yield partial(_witness, topic), last_seen
        alive = self._client.nthreads()
        for address, lanes in self._client.get_metadata(topic, {}).items():
            last_seen += [place for place in lanes.values() if place and address not in alive]

    def place(self, values: Sequence[Any]) -> list[Any]:
        # From a task's own thread, Dask would keep every value on that task's worker.
        with self._noticing_losses(), ThreadPoolExecutor(1) as outside:
            return list(outside.map(self._scatter, values, map(self._address, count())))

    def share(self, value: Any, lanes: int) -> list[Any]:
        """A large value goes down a tree, or every worker would fetch it from the first."""
        with self._noticing_losses():
            copies = [self._scatter(value, self._address(0))]
        if len(holders := self._addresses[:lanes]) > 3 and array_bytes(value) >= _RELAYED_BYTES:
            for index, address in enumerate(holders[1:]):
                where = {"workers": [address], "allow_other_workers": True, "pure": False}
                copies.append(self._client.submit(_relay, copies[index // 2], **where))
        return [copies[lane % len(copies)] for lane in range(lanes)]

    def compute(
        self, graph: Graph, roots: list[Any], lanes: Mapping[Any, int], stop: Stop
    ) -> list[Any]:
        preferred = {key: [self._address(lane)] for key, lane in lanes.items()}
        anywhere = self.resources.device == "cpu"
        annotations = {"workers": preferred.get, "allow_other_workers": anywhere}
        layer = MaterializedLayer(graph, annotations=annotations)
        with self._noticing_losses():
            tasks = HighLevelGraph({"round": layer}, {"round": set()})
            futures = self._client.get(tasks, roots, sync=False)
            return self._gather(futures, [] if anywhere else [a for (a,) in preferred.values()])

    def side_by_side(self, jobs: Sequence[WholeJob]) -> Iterator[tuple[int, Any]]:
        """A job's plan takes all of a worker, so each gets its next one only when it is free."""
        one, waiting = self.resources.slots()[1], deque((index, 1) for index in range(len(jobs)))
        running: dict[Any, tuple[str, int, int]] = {}
        ended = threading.Event()
        try:
            while waiting or running:
                busy = {address for address, *_ in running.values()}
                free = [a for a in self._workers() if a not in busy]
                for address in free[: len(waiting)]:
                    index, attempt = waiting.popleft()
                    job = partial(run_alone, jobs[index], one)
                    future = self._client.submit(job, workers=[address], pure=False)
                    running[future] = address, index, attempt
                    future.add_done_callback(lambda _: ended.set())
                ended.wait(1)  # a job whose worker is lost never ends, so look anyway
                ended.clear()
                if self.checkpoints.warned.is_set():  # the jobs keep checkpoints of their own
                    raise stopped_by_warning()
                alive = self._client.nthreads()
                for future, (address, index, attempt) in list(running.items()):
                    if future.status == "finished" or (future.done() and address in alive):
                        del running[future]
                        yield index, future.result()
                    elif address not in alive:
                        del running[future]
                        future.cancel()
                        if attempt == ATTEMPTS:
                            raise _repeated_deaths()
                        self.progress.note("A worker was lost; repeating its job.")
                        waiting.appendleft((index, attempt + 1))
        finally:
            self._client.cancel(list(running))

    def release(self) -> None:
        self._tidy(trim_heap)
        trim_heap()

    def return_device_memory(self) -> None:
        self._tidy(trim_pool, 0)

    def _tidy(self, function: Callable[..., None], *arguments: Any) -> None:
        """On every worker. It also follows failures, and must not hide them."""
        if not is_closed(self._client):
            self._client.run(function, *arguments, workers=self._alive(), on_error="ignore")

    def _gather(
        self, futures: list[Any], needed: list[str], stop: Callable[[str], Any] | None = None
    ) -> list[Any]:
        """A task that only a `needed` worker may run would wait for ever once that one retires.

        `stop` passes on a warning, or the loss of the run's folder.
        """
        try:
            ended = threading.Event()
            for future in futures:
                future.add_done_callback(lambda _: ended.set())
            while {future.status for future in futures} - {"finished"} == {"pending"}:
                if not ended.wait(1) and not set(needed) <= set(self._client.nthreads()):
                    raise CancelledError
                ended.clear()
                if stop and (self.checkpoints.warned.is_set() or self.checkpoints.lost):
                    stop(self.checkpoints.lost)
            if is_closed(self._client):  # its loop is ending, and would never answer
                raise CancelledError
            return self._client.gather(futures)
        finally:
            for future in futures:
                future.release()

    def _workers(self) -> list[str]:
        """Lane 0, where sums end up, is at home."""
        addresses = wait_for_workers(self._client, self.progress, only_marked=self._only_marked)
        return sorted(addresses, key=lambda address: address != self._home)

    def _alive(self) -> list[str]:
        """A call to a worker that has gone would wait out Dask's whole time for connecting."""
        return sorted(set(self._addresses) & set(self._client.nthreads()))

    def _address(self, lane: int) -> str:
        return self._addresses[lane % len(self._addresses)]

    def _scatter(self, value: Any, worker: str) -> Any:
        return self._client.scatter([value], workers=[worker], hash=False, timeout=5)[0]

    @contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_closed(self._client):  # a call to it now may never return
                raise ClusterError("The Dask client was closed during the run.") from error
            # These two are the task's own, a full disk say, unless a worker has gone.
            gone = isinstance(error, OSError | KeyError) and set(self._addresses) - {*self._alive()}
            if not (gone or isinstance(error, CancelledError | KilledWorker)):
                raise
            self._addresses = self._workers()
            raise WorkerLost(type(error).__name__) from error


def _drive(resources: Resources, only_marked: bool, topic: str, job: WholeJob) -> Any:
    progress, home = Relay(topic), get_worker().address
    with worker_client() as client:
        runner = ClusterRunner(client, resources, progress, only_marked=only_marked, home=home)
        runner.checkpoints.warned, _DRIVEN[topic] = threading.Event(), runner.checkpoints
        return job(runner)


def _relay(value: Any) -> Any:
    return value


def _stop_driver(topic: str, lost: str) -> None:
    if checkpoints := _DRIVEN.get(topic):
        checkpoints.lost = lost
        checkpoints.warned.set()


def _witness(topic: str, lane: int, place: Any) -> None:
    """Waits for the scheduler's answer: an event would die with the worker, unsent."""
    worker = get_worker()
    keys = [topic, worker.address, str(lane)]
    sync(worker.loop, worker.scheduler.set_metadata, keys=keys, value=place)


def _repeated_deaths() -> ClusterError:
    return ClusterError(
        f"Workers died {ATTEMPTS} times on one job. See their logs; if they ran out of memory, "
        "lower --memory."
    )
