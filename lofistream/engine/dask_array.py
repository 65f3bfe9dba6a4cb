"""A Dask array as a source."""

import bisect
import copy
import itertools
import uuid
from typing import Any

import dask
import numpy as np
from dask.local import get_sync
from dask.task_spec import DataNode

from lofistream.arrays.device import Array, device_of, namespace
from lofistream.arrays.tile import Field
from lofistream.data.memory import native
from lofistream.data.source import ReadCost, Reader, Source
from lofistream.errors import InputError


class DaskArray(Source):
    """A lane computes the blocks that it needs by itself, so a pass stays one task a lane."""

    def __init__(self, name: str, array: Any) -> None:
        if np.isnan(array.shape).any():
            raise InputError(
                f"{name} has chunks of unknown size. Call .compute_chunk_sizes() on it."
            )
        self._name = name
        self.rows, self.chunk_rows = array.shape[0], max(1, *array.chunks[0])
        self.fields = {name: Field(array.shape[1:], native(array.dtype))}
        self.device = device_of(array._meta)
        (bands,) = dask.optimize(array.rechunk(dict.fromkeys(range(1, array.ndim), -1)))
        self._keys = list(dask.core.flatten(bands.__dask_keys__()))
        self._starts = [0, *itertools.accumulate(bands.chunks[0])]
        # The blocks of a persisted array are futures, which optimising leaves out of the graph.
        futures = {key: node for key, node in array.__dask_graph__().items() if _is_future(node)}
        self._graph = {**bands.__dask_graph__(), **futures}
        self.needs_task = bool(futures)

    def reader(self) -> Reader:
        held: dict[int, Array] = {}

        def read(start: int, stop: int) -> dict[str, Array]:
            pieces = []
            for band in self._bands(start, stop):
                if band not in held:
                    held.clear()
                    held[band] = self._compute(self._keys[band])
                first = self._starts[band]
                pieces.append(held[band][max(start - first, 0) : stop - first])
            xp, dtype = namespace(pieces[0]), self.fields[self._name].dtype
            return {self._name: xp.ascontiguousarray(xp.concatenate(pieces), dtype)}

        return read

    def read_cost(self, rows: int) -> ReadCost:
        size = self.fields[self._name].nbytes
        return ReadCost(
            size / 5e8 + 3e-4 / self.chunk_rows, (2 * rows + 3 * self.chunk_rows) * size
        )

    def fingerprint(self) -> str:
        # Dask names an array after the store it reads, not after what the store holds.
        return uuid.uuid4().hex

    def part(self, start: int, stop: int) -> Source:
        part = copy.copy(self)
        part._graph = self._needed([self._keys[band] for band in self._bands(start, stop)])
        return part

    def _bands(self, start: int, stop: int) -> range:
        first = bisect.bisect_right(self._starts, start) - 1
        return range(first, bisect.bisect_left(self._starts, stop))

    def _needed(self, keys: list[Any]) -> dict[Any, Any]:
        return dask.optimization.cull(self._graph, keys)[0]

    def _compute(self, key: Any) -> Array:
        graph = {
            name: DataNode(name, _fetch(node)) if _is_future(node) else node
            for name, node in self._needed([key]).items()
        }
        return get_sync(graph, key)


def _is_future(node: Any) -> bool:
    return hasattr(node, "bind_client")


def _fetch(future: Any) -> Array:
    if future.client:
        return future.result()
    from distributed import worker_client

    with worker_client() as client:
        return client.submit(copy.copy, future, pure=False).result()
