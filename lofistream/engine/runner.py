"""The Runner abstraction, and the runner on in-process threads."""

import ctypes
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from dask.local import get_sync
from dask.task_spec import DataNode
from dask.threaded import get as get_threaded

from lofistream.arrays.blas_threads import blas_threads, shared_blas_threads
from lofistream.arrays.device import Device
from lofistream.data.lease import Lease
from lofistream.engine.checkpoints import Checkpoints
from lofistream.engine.progress import Progress, Silent
from lofistream.engine.resources import Resources

ATTEMPTS = 3  # at work whose worker dies
Graph: TypeAlias = Mapping[Any, Any]
Stop: TypeAlias = Callable[[], None]


class WorkerLost(RuntimeError):
    """A worker went away with something that a graph needed. Place it again, and retry."""


class Runner(ABC):
    """Executes Dask graphs. Values are placed on the workers first, and graphs refer to them."""

    def __init__(self, resources: Resources, progress: Progress) -> None:
        self.resources, self.progress = resources, progress
        # Where this process does its own algebra, between passes.
        self.device: Device = resources.device if resources.in_process else "cpu"
        self.checkpoints = Checkpoints()

    def drive(self, job: "WholeJob") -> Any:
        """Run a job whose solvers are heavy in a process that has a GPU, if the workers do."""
        return job(self)

    def leasing(self, folder: Path) -> AbstractContextManager[Lease]:
        """Hold a folder's lease, and stop at the end of a round if it is lost."""
        on_loss = partial(setattr, self.checkpoints, "lost")
        return Lease(folder, self.progress.report).held(self.progress.note, on_loss)

    @property
    def crowding(self) -> int:
        """The most planned workers whose lanes one of the remaining workers must hold."""
        return 1

    def require_visible(self, locations: Sequence[str]) -> None:  # noqa: B027
        """Name any worker that cannot see one of `locations`."""

    def witnessing(self) -> AbstractContextManager[tuple[Any, list[Any]]]:
        """A function (lane, place) for tasks to call, and a list that is filled on leaving with
        the last place of each lane whose worker died."""
        return nullcontext((None, []))

    @abstractmethod
    def place(self, values: Sequence[Any]) -> list[Any]:
        """References to `values`, the i-th held by the worker of lane i for as long as it lives."""

    def share(self, value: Any, lanes: int) -> list[Any]:
        """For each of `lanes`, a reference to the same value."""
        return self.place([value]) * lanes

    @abstractmethod
    def compute(
        self, graph: Graph, roots: list[Any], lanes: Mapping[Any, int], stop: Stop
    ) -> list[Any]:
        """The values of the tasks `roots`.

        Each task prefers the worker of its lane in `lanes`. `stop` asks running tasks to give up.
        """

    @abstractmethod
    def side_by_side(self, jobs: Sequence["WholeJob"]) -> Iterator[tuple[int, Any]]:
        """Run whole jobs in order, one to a slot. Yields (index, result) as they end."""

    @abstractmethod
    def release(self) -> None:
        """Give back to the system the memory of values that are no longer referred to."""


WholeJob: TypeAlias = Callable[[Runner], Any]


class ThreadRunner(Runner):
    """Nothing to start, and no port open."""

    def place(self, values: Sequence[Any]) -> list[Any]:
        return [DataNode(None, value) for value in values]

    def compute(
        self, graph: Graph, roots: list[Any], lanes: Mapping[Any, int], stop: Stop
    ) -> list[Any]:
        if len(graph) == 1:
            return list(get_sync(graph, roots))
        with ThreadPoolExecutor(self.resources.threads, "lofistream") as pool:
            try:
                return list(get_threaded(graph, roots, pool=pool))
            finally:
                stop()

    def side_by_side(self, jobs: Sequence[WholeJob]) -> Iterator[tuple[int, Any]]:
        (slots, one), stopped = self.resources.slots(), threading.Event()
        with ThreadPoolExecutor(slots, "lofistream-job") as pool:
            indexes = {pool.submit(run_alone, job, one, stopped): i for i, job in enumerate(jobs)}
            try:
                for future in as_completed(indexes):
                    yield indexes[future], future.result()
            finally:
                stopped.set()
                pool.shutdown(cancel_futures=True)

    def release(self) -> None:
        trim_heap()


def run_alone(job: WholeJob, resources: Resources, stopped: threading.Event | None = None) -> Any:
    """Run a job in one slot."""
    runner = ThreadRunner(resources, Silent(stopped or threading.Event()))
    # A job on one core must not start more BLAS threads for its solvers either.
    with shared_blas_threads(1) if resources.threads == 1 else blas_threads(1):
        return job(runner)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB, which later, larger arrays cannot reuse."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
