"""The parts of gradient descent."""

import numpy as np

from lofistream.features.branch import Branch
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.features.positions import Normalize
from lofistream.features.updates import Motion, UpdateRule
from lofistream.sums.backpropagation import NetworkGradient
from lofistream.sums.correlations import CrossCovariance
from lofistream.sums.saliency import Saliency
from lofistream.sums.stepping import Steps, TrainingState
from parts import SAMPLE, WIDTH, images

_RNG = np.random.default_rng(1)


def _layer(inputs, units, activation):
    matrix, bias = (_RNG.standard_normal(s, np.float32) / 5 for s in ((inputs, units), units))
    return RandomLift(matrix, bias, activation, 0.5)


TILE = SAMPLE.updated(x=images.TILE["x"])
DENSE = Network((_layer(60, 5, "tanh"), _layer(5, WIDTH, "identity")))
CONVOLVING = Network((images.CONVOLUTIONS[0], Normalize(), _layer(24, WIDTH, "identity")))
RULES = {3: UpdateRule(50, 0.01, sphere=True), 40: UpdateRule(50, 0.01, "logistic", momentum=0.5)}
STATISTICS = [
    NetworkGradient(CONVOLVING),
    *(
        Steps(TrainingState.starting(Motion.starting(DENSE, rule), 50), rule, 50, batch)
        for batch, rule in RULES.items()
    ),
]
STATISTICS += [Saliency(CONVOLVING), CrossCovariance("input0", "filtered0", "float32")]
MAPS = [Branch("x", CONVOLVING.steps[:2], "other")]
