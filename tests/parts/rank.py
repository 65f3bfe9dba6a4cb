"""What the tests of a filter's directions use."""

import numpy as np

from lofistream.features.draws import NullWeights
from lofistream.features.energy import Energy
from lofistream.features.hermite import HermiteLift
from lofistream.sums.quotients import Quadratics, Quotients, WeightedPowers
from parts import SAMPLE, WIDTH, normal

TILE = SAMPLE.updated(w=SAMPLE["target"][:, :2].copy())
MAPS = [Energy(), NullWeights(3, normal(50, 2).astype(float), np.ones(2), np.arange(12.0))]
STATISTICS = [
    WeightedPowers(),
    Quadratics(),
    Quotients(normal(WIDTH, 3), np.ones(2)),
    Quotients(normal(HermiteLift(WIDTH, 2).width, 3), np.zeros(2), HermiteLift(WIDTH, 2)),
]
