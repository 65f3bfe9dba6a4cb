"""The parts of the two-layer networks."""

import numpy as np

from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.multiindex.networks.targets import Centred
from parts import SAMPLE, WIDTH

_FIRST = np.random.default_rng(2).standard_normal((WIDTH, 4), np.float32)
_SECOND = np.ones((4, 1), np.float32)

TILE = SAMPLE
MAPS = [
    Centred(3.0),
    Centred(
        3.0,
        Network((RandomLift(_FIRST, None, "tanh", 0.5), RandomLift(_SECOND, None, "identity", 1))),
    ),
]
