"""Dask workers that start at once: forked from one process, which has done their imports."""

import os
import sys
from contextlib import contextmanager
from multiprocessing import forkserver
from unittest.mock import patch

import dask


@contextmanager
def forked_workers():
    """They keep the environment that the first of them had."""
    forkserver.set_forkserver_preload(["distributed", "lofistream.pipeline.run"])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # for CuPy's stand-in
        forkserver.ensure_running()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield
