"""Finding GPUs, and their memory. A request for one that cannot be met is always an error."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lofistream.errors import InputError

_OLD_DRIVER = 35  # cudaErrorInsufficientDriver, which no driver at all also gives


@dataclass(frozen=True)
class Card:
    identity: str  # equal for two processes on one host that share a GPU
    name: str
    free: int  # bytes that CuPy could still allocate


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise _missing(module, error) from None


def current_card() -> Card:
    """The GPU that this process computes on. Creates a CUDA context."""
    cupy = require("cupy")
    runtime = cupy.cuda.runtime
    try:
        free = runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
        facts = runtime.getDeviceProperties(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER and (driver := runtime.driverGetVersion() // 1000):
            raise InputError(
                f"The GPU driver supports CUDA {driver}, which is older than this CuPy's. Update "
                "the driver, or uninstall CuPy and run "
                f'pip install "lofistream[cuda{max(driver, 12)}]".'
            ) from None
        raise _no_gpu(error) from None
    try:
        cupy.cuda.cublas  # noqa: B018  (loads the library)
    except ImportError as error:
        raise _missing("cuBLAS", error) from None
    return Card(facts["uuid"][:16].hex(), facts["name"].decode(), free)


def visible_memory() -> list[int]:
    """The memory of each visible GPU, without a CUDA context. 0 if it shares the host's."""
    require("cupy")
    utils = require("dask_cuda.utils")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise _no_gpu("CUDA_VISIBLE_DEVICES hides them")
    try:
        names = [name for name in utils.cuda_visible_devices(0).split(",") if name]
        indexes = (utils.nvml_device_index(0, name) for name in names)
        sizes = [utils.get_device_total_memory(index) or 0 for index in indexes]
    except Exception as error:  # NVML has an error class for each way of having no driver
        raise _no_gpu(error) from None
    if not sizes:
        raise _no_gpu("the driver lists none")
    return sizes


def trim_pool(slack: int) -> None:
    """CuPy keeps freed blocks, which arrays of another size cannot use. Return any past `slack`."""
    pool = import_module("cupy").get_default_memory_pool()
    if pool.free_bytes() > slack:
        pool.free_all_blocks()


def _missing(name: str, error: ImportError) -> InputError:
    cause = " ".join(str(error).split())[:200]
    return InputError(
        f"A GPU needs {name}, which cannot be imported ({cause}). Run "
        'pip install "lofistream[cuda12]" or "lofistream[cuda13]", to match the CUDA version '
        "that nvidia-smi shows."
    )


def _no_gpu(cause: object) -> InputError:
    return InputError(
        f"Found no usable GPU ({cause}). Check that nvidia-smi works here and that "
        "CUDA_VISIBLE_DEVICES names one, or run on the CPU."
    )
