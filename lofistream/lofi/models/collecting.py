"""What a model computes for each row, as an array in memory."""

import numpy as np

from lofistream.arrays.kernels import bad_rows
from lofistream.arrays.tile import Tile
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import TILE_BYTES
from lofistream.engine.resources import client_threads
from lofistream.engine.stream import run_once
from lofistream.features.base import apply_maps, trace_maps
from lofistream.sums.rows import Collect

_HERE, _FEW_ROWS = Execution(), 256


def collect(features: Features, name: str, execution: Execution) -> np.ndarray:
    if execution == _HERE and (tile := _one_small_tile(features)):
        with client_threads(work=0):
            return np.array(apply_maps(features.maps, tile)[name])
    with execution.runner(features.source.device) as runner:
        return run_once(features, Pass((Collect(name),)), runner, step="predicting")[0]


def _one_small_tile(features: Features) -> Tile | None:
    """A few sound rows in memory, which take less time to map than a pass takes to plan."""
    source = features.source
    if source.device != "cpu" or source.rows > _FEW_ROWS or source.read_cost(source.rows).seconds:
        return None
    if source.rows * trace_maps(features.maps, source.fields)[1].scratch > TILE_BYTES["cpu"]:
        return None
    tile = Tile(0, source.reader()(0, source.rows))
    return None if len(bad_rows(tile["x"])) else tile
