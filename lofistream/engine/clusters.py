"""Starting and joining `distributed` clusters."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed import Client, LocalCluster, Security

from lofistream.arrays.cuda.card import require, visible_memory
from lofistream.data.stores import require_path
from lofistream.engine.resources import allocated_cores
from lofistream.errors import InputError, suggest

CONNECT_SECONDS = 10
LOOPBACK_PAGES = "127.0.0.1:0"  # Dask cannot be told to open no HTTP port at all
OWN_CLUSTER = {
    # Dask's default returns every freed tile to the system, to be faulted in again for the next.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def connect(
    cluster: str, scratch: Path | None, interface: str | None = None, protocol: str = "tls"
) -> Iterator[Client]:
    """A client of "local" or "cuda" workers that we start, an address, or a scheduler file."""
    if cluster in ("local", "cuda"):
        with (
            _start(cluster, scratch, _network(interface, protocol)) as started,
            Client(started, set_as_default=False, direct_to_workers=True) as client,
        ):
            yield client
        return
    where: dict[str, Any] = {"address": cluster}
    if Path(cluster).is_file() or ":" not in cluster:
        if not (Path(cluster).exists() or Path(cluster).suffix or os.sep in cluster):
            raise InputError(
                f"--cluster {cluster} is not an address, a scheduler file or a site file. "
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


def _address_in(file: Path) -> str:
    # Dask would wait without end for a file that it cannot parse.
    try:
        return json.loads(file.read_bytes())["address"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{file} is not a scheduler file. Make one with `dask scheduler --scheduler-file`."
        ) from None


def require_interface(interface: str | None) -> None:
    if interface and interface not in (known := psutil.net_if_addrs()):
        raise InputError(
            f"There is no network interface {interface!r}. {suggest(interface, known)}"
        )


def _network(interface: str | None, protocol: str) -> dict[str, Any]:
    """By default loopback, and TLS with a throwaway key."""
    require_interface(interface)
    if protocol == "ucx" and not find_spec("distributed_ucxx"):
        raise InputError(
            "--protocol ucx needs UCXX. Run pip install distributed-ucxx-cu12, or -cu13."
        )
    where = {"interface": interface} if interface else {"host": "127.0.0.1"}
    security = Security.temporary() if protocol == "tls" else None
    return {**where, "protocol": protocol, "security": security}


@contextmanager
def _start(kind: str, scratch: Path | None, network: dict[str, Any]) -> Iterator[Any]:
    """Workers on this machine. Their HTTP pages stay on loopback."""
    start: Callable[..., Any] = LocalCluster
    sizes: dict[str, Any] = {"n_workers": allocated_cores(), "threads_per_worker": 1}
    if kind == "cuda":
        visible_memory()  # an error now is clearer than Dask-CUDA's own
        start, sizes = require("dask_cuda").LocalCUDACluster, {"device_memory_limit": 0}
    environment = dict(os.environ)
    try:
        with (
            dask.config.set(OWN_CLUSTER),
            start(
                **sizes,
                **network,
                memory_limit=0,  # the planner keeps the budget
                dashboard_address=LOOPBACK_PAGES,
                worker_dashboard_address=LOOPBACK_PAGES,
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
