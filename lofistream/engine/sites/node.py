"""One node's workers: `python -m lofistream.engine.sites.node MEETING_FOLDER`."""

import asyncio
import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask

from lofistream.arrays.cuda.card import require, visible_memory
from lofistream.engine.clusters import LOOPBACK_PAGES, OWN_CLUSTER, require_interface
from lofistream.engine.resources import allocated_cores, allocated_memory
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.settings import expand
from lofistream.engine.sites.sizing import BUDGET, Sizing
from lofistream.errors import ClusterError, InputError, format_bytes

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def serve(meeting: Meeting, node: str) -> None:
    """Run workers until the scheduler closes, or the job is told to end."""
    sizing = meeting.sizing().within(allocated_cores(), allocated_memory())
    if not sizing.threads:
        raise InputError(
            f"It has {sizing.cores} core(s) for {sizing.workers} workers. Lower workers, or check "
            "that the site's directives do not override cores."
        )
    require_interface(sizing.interface)
    devices = own_devices(sizing.workers, len(visible_memory())) if sizing.gpu_memory else []
    os.environ.update(dict.fromkeys(_THREAD_LIMITS, str(sizing.threads)))
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    print(
        f"{node}: {sizing.workers} worker(s) x {sizing.threads} thread(s), BLAS included, on "
        f"{sizing.cores} core(s); {format_bytes(sizing.worker_budget)} each"
        + f"; one each of the GPUs {', '.join(devices)}"
        * bool(devices),
        flush=True,
    )
    try:
        address, security = meeting.await_key(sizing.connect_wait)
    except FileNotFoundError:  # the run has ended, and its reason should stay the log's last line
        return
    with (
        tempfile.TemporaryDirectory(prefix="lofistream-", dir=_scratch(sizing, node)) as scratch,
        dask.config.set(OWN_CLUSTER),
    ):
        os.environ["TMPDIR"] = scratch
        os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "warning")  # read by each worker
        logging.getLogger("distributed").setLevel(os.environ["DASK_LOGGING__DISTRIBUTED"].upper())
        asyncio.run(_run_workers(address, sizing, worker_options(sizing, security, scratch)))


def own_devices(wanted: int, visible: int) -> list[str]:
    """Not every scheduler hides the GPUs that were not asked for."""
    if visible < wanted:
        raise InputError(
            f"It shows {visible} GPU(s), but the site file says gpus = {wanted}. Lower that, or "
            "check the site's directives."
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else list(map(str, range(visible))))[:wanted]


def worker_options(sizing: Sizing, security: Any, scratch: str) -> dict[str, Any]:
    """For Dask's Nanny, or for Dask-CUDA's CUDAWorker, which starts one for each visible GPU."""
    options = {
        "security": security,
        "interface": sizing.interface,
        "memory_limit": 0,  # the planner keeps the budget
        "local_directory": scratch,
        "dashboard": False,
        "dashboard_address": LOOPBACK_PAGES,
        "death_timeout": sizing.connect_wait,
    }
    if sizing.gpu_memory:
        resources = f"{BUDGET}={sizing.worker_budget}"
        return {**options, "nthreads": 1, "device_memory_limit": 0, "resources": resources}
    return {**options, "nthreads": sizing.threads, "resources": {BUDGET: sizing.worker_budget}}


async def _run_workers(address: str, sizing: Sizing, options: dict[str, Any]) -> None:
    from distributed import Nanny

    if sizing.gpu_memory:
        nannies = require("dask_cuda").CUDAWorker(address, **options).nannies
    else:
        nannies = [Nanny(address, **options) for _ in range(sizing.workers)]

    async def work() -> None:
        try:
            await asyncio.gather(*nannies)
        except (OSError, RuntimeError) as error:
            raise ClusterError(
                f"Its workers could not join the scheduler at {address} "
                f"({error.__cause__ or error}). Set interface to a network that all nodes share."
            ) from error
        await asyncio.gather(*(nanny.finished() for nanny in nannies))

    working = asyncio.ensure_future(work())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, working.cancel)
    try:
        with suppress(asyncio.CancelledError):
            await working
    finally:
        await asyncio.gather(*(n.close(timeout=2) for n in nannies), return_exceptions=True)


def _scratch(sizing: Sizing, node: str) -> str | None:
    if not sizing.node_scratch:
        return None
    if (folder := expand(sizing.node_scratch)) is None:
        print(f"{node}: node_scratch names an unset variable; using {tempfile.gettempdir()}")
        return None
    os.makedirs(folder, exist_ok=True)
    return folder


def main(folder: str) -> None:
    meeting = Meeting(Path(folder))
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    try:
        serve(meeting, node)
    except (InputError, ClusterError, OSError) as error:
        with suppress(OSError):  # the folder itself may be what this node cannot see
            meeting.report_failure(node, str(error))
        sys.exit(f"{node}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
