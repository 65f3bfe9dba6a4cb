"""The parts that see x as maps [row, height, width, channel]."""

import numpy as np

from lofistream.features.affine import Project
from lofistream.features.backward import Align, Backward
from lofistream.features.convolution import ConvLift, Patches, SamplePositions
from lofistream.features.lift import RandomLift
from lofistream.features.positions import InSlabs, Normalize, PerPosition, Pool
from lofistream.features.reversible import Weights
from lofistream.features.reversible_positions import Convolving, Flattening
from lofistream.sums.crosses import Cross, Squares
from lofistream.sums.moments import Linear, Quadratic
from lofistream.sums.positions import OverPositions, OverSlabs
from lofistream.sums.spread import Spread
from parts import ROWS, SAMPLE, WIDTH, normal
from parts.rows import DENSE, PULLS

TILE = SAMPLE.updated(x=normal(ROWS, 5, 6, 2))
CONVOLUTIONS = [
    ConvLift(
        RandomLift(normal(12, 4), normal(4), name, 0.5),
        Patches((5, 6), (3, 2), (1, 2), padding),
        Pool((2, 1), kind),
    )
    for name, padding, kind in (("relu", "same", "max"), ("gelu", "valid", "mean"))
]
PATCHES, POOL = Patches((2, 3), (3, 2), (1, 1), "same"), Pool((2, 1), "max")
AFTER_FILTER = Pool((2, 2), "max"), Normalize()
LAYERS = (
    Convolving(DENSE[0], (5, 6), AFTER_FILTER, PATCHES, POOL, PATCHES.table(POOL.window)),
    Flattening(DENSE[0], (1, 3), ()),
)
LAYER_WEIGHTS = tuple(
    Weights(normal(inputs, 4), normal(4 * taps, WIDTH) / 5, 1.0, np.ones(4, bool))
    for inputs, taps in ((2, 6), (WIDTH, 3))
)
MAPS = [
    Backward(LAYERS, LAYER_WEIGHTS, PULLS[0], normal(WIDTH, WIDTH), lowest=0),
    Align("x", LAYERS[0]),
    Align("x", LAYERS[1], LAYERS[0]),
    *CONVOLUTIONS,
    *(Pool((2, 4), kind) for kind in ("max", "mean")),
    *(SamplePositions(3, 1, lift) for lift in (None, CONVOLUTIONS[0])),
    Normalize(),
    PerPosition(Project(normal(2, 3))),
    InSlabs((CONVOLUTIONS[0], Normalize())),
]
STATISTICS = [
    OverPositions((Linear(), Quadratic(), Spread()), (CONVOLUTIONS[0],), 6),
    OverSlabs((Cross("x", "x"), Squares("x", normal(4, 2))), (CONVOLUTIONS[0],)),
]
