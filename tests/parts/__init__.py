"""An example of every feature map, statistic and generator, for tests/gpu/test_parts.py.

A module here gives the TILE that its parts see, and any of MAPS, STATISTICS and GENERATORS.
"""

import numpy as np

from lofistream.arrays.tile import Tile

ROWS, WIDTH = 203, 7
_RNG = np.random.default_rng(0)


def normal(*shape):
    return _RNG.standard_normal(shape, np.float32)


SAMPLE = Tile(
    40,
    {
        "x": normal(ROWS, WIDTH),
        "y": _RNG.integers(0, WIDTH, ROWS).astype(float),
        "w": normal(ROWS, 1).astype(float),
        "target": normal(ROWS, WIDTH).astype(float),
        "input0": normal(ROWS, WIDTH),
        "filtered0": normal(ROWS, 4),
        "held": normal(ROWS) > 1,
        "spoilt": np.array([0, np.nan, 1, -np.inf, 1e38], np.float32)[np.arange(ROWS) % 5],
    },
)
