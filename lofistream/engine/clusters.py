"""Starting and joining `distributed` clusters."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Security

from lofistream.data.stores import require_path
from lofistream.engine.resources import allocated_cores, default_memory
from lofistream.errors import InputError, some_of, suggest
from lofistream.version import VERSION

CONNECT_SECONDS = 10
_OWN_CLUSTER = {
    # Dask's default returns every freed tile to the system, to be faulted in again for the next.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def connect(cluster: str, scratch: Path | None) -> Iterator[Client]:
    """A client of "local" or "cuda" workers that we start, an address, or a scheduler file."""
    if cluster in ("local", "cuda"):
        with (
            _start(cluster, scratch) as started,
            Client(started, set_as_default=False, direct_to_workers=True) as client,
        ):
            yield client
        return
    where: dict[str, Any] = {"address": cluster}
    if Path(cluster).is_file() or ":" not in cluster:
        if not (Path(cluster).exists() or Path(cluster).suffix or os.sep in cluster):
            raise InputError(
                f"--cluster {cluster} is not an address or a scheduler file. "
                + suggest(cluster, ["local", "cuda"])
            )
        require_path(Path(cluster))
        where = {"address": _address_in(Path(cluster))}
    try:
        client = Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {where['address']} ({error}). "
            "Check the address, and that the scheduler is running."
        ) from None
    with client:
        yield client


def check_workers(client: Client) -> None:
    """Name any worker that lacks this version of lofistream."""

    def version() -> str:  # nested, so that it travels as code rather than as a name to import
        try:
            from lofistream.version import VERSION
        except ImportError:
            return "no lofistream"
        return VERSION

    if wrong := [f"{a} has {v}" for a, v in client.run(version).items() if v != VERSION]:
        raise InputError(f"Install lofistream {VERSION} on every worker: {some_of(wrong)}.")


def _address_in(file: Path) -> str:
    # Dask would wait without end for a file that it cannot parse.
    try:
        return json.loads(file.read_bytes())["address"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{file} is not a scheduler file. Make one with `dask scheduler --scheduler-file`."
        ) from None


@contextmanager
def _start(kind: str, scratch: Path | None) -> Iterator[Any]:
    """Workers on this machine: TLS with a throwaway key, and every listener on loopback."""
    start: Callable[..., Any] = LocalCluster
    sizes: dict[str, Any] = {"n_workers": allocated_cores(), "threads_per_worker": 1}
    if kind == "cuda":
        start, sizes = _cuda_cluster(), {"device_memory_limit": 0}
    environment = dict(os.environ)
    try:
        with (
            dask.config.set(_OWN_CLUSTER),
            start(
                **sizes,
                memory_limit=0,  # the planner keeps the budget
                host="127.0.0.1",
                protocol="tls",
                security=Security.temporary(),
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                local_directory=scratch and str(scratch),
                silence_logs=logging.CRITICAL,
            ) as cluster,
        ):
            yield cluster
    finally:  # the nanny and Dask-CUDA set variables in our own environment
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)


def _cuda_cluster() -> Callable[..., Any]:
    gpu_memory()
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster


def gpu_memory() -> list[int]:
    """The memory of each visible GPU, found without creating a CUDA context."""
    try:
        import cupy  # noqa: F401
        from dask_cuda.utils import cuda_visible_devices, get_device_total_memory, nvml_device_index
    except ImportError as error:
        raise InputError(
            f"--cluster cuda needs CuPy and Dask-CUDA ({error}). In the lofistream folder, run "
            'pip install ".[cuda12]" or ".[cuda13]", to match the driver.'
        ) from None
    try:
        visible = cuda_visible_devices(0)
        count = len(visible.split(",")) if visible else 0
        sizes = [get_device_total_memory(nvml_device_index(i, visible)) for i in range(count)]
    except Exception as error:  # NVML has an error class for each way of having no driver
        raise InputError(
            f"--cluster cuda found no GPU ({error!r}). Check that nvidia-smi works."
        ) from None
    if not sizes:
        raise InputError("--cluster cuda found no GPU. Check CUDA_VISIBLE_DEVICES.")
    # A device that shares the host's memory reports none of its own.
    return [size or default_memory() for size in sizes]
