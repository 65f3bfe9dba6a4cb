"""The parts of dense layers, and the generators."""

import numpy as np

from lofistream.data.labels import Labels
from lofistream.features.activations import ACTIVATIONS
from lofistream.features.affine import Cast, Project, Standardize
from lofistream.features.backward import Backward, Reread
from lofistream.features.draws import HoldOut, NullWeights, Thin
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.link import LearnedLink
from lofistream.features.logistic import CurvatureWeights
from lofistream.features.nystrom import KernelLift, Landmarks
from lofistream.features.polynomial import Polynomial
from lofistream.features.reversible import DenseLift, Weights
from lofistream.features.split import SplitOff
from lofistream.features.structured import StructuredLift
from lofistream.features.views import View
from lofistream.features.weights import ClassWeights, Weigh
from lofistream.lofi.outputs import Losses, Predictions, Probabilities, Pull, Scores, Targets
from lofistream.pipeline.fitting.overlaps import _Beside
from lofistream.pipeline.splitting import ClassCounts, Crossings
from lofistream.sums.classes import (
    ClassFanIn,
    ClassFanOut,
    ClassLinears,
    ClassQuadratics,
    ClassShares,
)
from lofistream.sums.crosses import Cross, Squares
from lofistream.sums.fans import FanIn, FanOut
from lofistream.sums.gradients import Gradient, ThinnedQuadratic
from lofistream.sums.moments import Linear, MeanSquare, Product, Quadratic
from lofistream.sums.residuals import Residuals
from lofistream.sums.rows import BadRows, Collect, Distinct
from lofistream.sums.spread import Covariance, Spread
from lofistream.user_code import UserFunction
from parts import SAMPLE, WIDTH, normal

TILE = SAMPLE
LABELS = Labels((), tuple("abcdefg"))
VIEWS = {View(): WIDTH, HermiteLift(WIDTH, 2): 28, HermiteLift(WIDTH, 3): 84}
KERNELS = [KernelLift(Landmarks.of(normal(5, WIDTH), a, 3.0, 0.5)).extended() for a in ACTIVATIONS]
WEIGHTS = Weights(normal(WIDTH, 4), normal(4, WIDTH) / 5, 1.0, np.ones(4, bool))
DENSE = DenseLift(None, "relu", 1.0), DenseLift(normal(WIDTH), "square", 0.5)
PULLS = [
    Pull(LABELS, np.ones(WIDTH)),
    Pull(LABELS, Scores(normal(WIDTH), normal(WIDTH, WIDTH), np.ones(WIDTH)), logistic=True),
]
MAPS = [
    Cast("float64"),
    Standardize(normal(WIDTH).astype(float), normal(WIDTH).astype(float), "float32"),
    *(view.projection(normal(width, 3)) for view, width in VIEWS.items()),
    *(RandomLift(normal(WIDTH, 9), normal(9), name, 0.5) for name in ACTIVATIONS),
    RandomLift(normal(WIDTH, 9), None, UserFunction("numpy:cos"), 0.5),
    HermiteLift(WIDTH, 2),
    HermiteLift(WIDTH, 3),
    *PULLS,
    Backward(DENSE, (WEIGHTS, WEIGHTS), PULLS[0], normal(WIDTH, WIDTH)),
    Reread(0, DENSE[0], WEIGHTS, np.array([3, 1])),
    *KERNELS,
    KERNELS[0].projection(normal(5, 2)),
    StructuredLift(normal(3, 2, 128) / 12, WIDTH, 200, normal(200), "tanh", 0.5),
    Polynomial(3),
    SplitOff(normal(WIDTH), normal(WIDTH, 2)),
    Weigh("tanh", 1.0, 2.0, 0.1),
    Weigh(UserFunction("numpy:sinc")),
    Weigh("tanh", np.ones(1), np.ones(1), np.ones(1), normal(1, 2).astype(float)),
    ClassWeights(*normal(2, WIDTH).astype(float)),
    *(HoldOut(3, 0.3, copies) for copies in (1, 2)),
    NullWeights(3, normal(50).astype(float), 0.1, np.arange(4.0)),
    Thin(3, normal(WIDTH) ** 2 / 9, 0.1),
    Targets(LABELS),
    Scores(normal(WIDTH), normal(WIDTH, 2), np.ones(2)),
    Predictions(LABELS),
    Losses(LABELS),
    Losses(LABELS, logistic=True),
    Probabilities(),
    *(CurvatureWeights(normal(WIDTH, n), np.ones(n)) for n in (1, 3)),
    _Beside("beside", (Project(normal(WIDTH, 2)),)),
]
SIGNS, LINK = np.array([0.0, 1, -1]), LearnedLink(0.1, 2.0, normal(11).astype(float))
STATISTICS = [
    *(Linear(view) for view in VIEWS),
    *(MeanSquare("x", view) for view in VIEWS),
    *(Product(normal(width, 3), view) for view, width in VIEWS.items()),
    *(Residuals(normal(n, 3) / n, SIGNS, 0.2, LINK, 3, 2, view) for view, n in VIEWS.items()),
    *(FanOut(normal(width, 3), 1, view) for view, width in VIEWS.items()),
    *(FanIn(normal(1, width, 3), view) for view, width in VIEWS.items()),
    *(ClassFanOut(normal(width, 3), WIDTH, view) for view, width in VIEWS.items()),
    *(ClassFanIn(normal(WIDTH, width, 3), view) for view, width in VIEWS.items()),
    ClassQuadratics(WIDTH, WIDTH),
    ClassLinears(WIDTH),
    ClassShares(WIDTH),
    *(Gradient(normal(WIDTH, WIDTH), np.ones(WIDTH), LABELS, each) for each in (False, True)),
    Gradient(normal(WIDTH, 1) / 9, np.ones(1), Labels((), (0, 1)), logistic=True),
    *(Cross("x", "filtered0", block) for block in (None, normal(4, 2))),
    Squares("x", normal(WIDTH, 2)),
    Quadratic(),
    ThinnedQuadratic(share=0.5),
    Spread(),
    Covariance(("x", "target"), "float32"),
    Covariance(("x",), "float64"),
    Collect("x"),
    BadRows("spoilt"),
    Distinct(5),
    ClassCounts(3, 2**62, WIDTH),
    Crossings(3, 2**62, np.arange(WIDTH) - 3),
]
GENERATORS = [
    {"generator": "planted", "dimension": 9, "strengths": [1, -0.5], "noise": 0.1},
    {"generator": "planted", "dimension": 300, "strengths": [1], "link": "numpy:sinc"},
    {"generator": "hierarchy", "dimension": 20, "link": "relu"},
    {"generator": "hierarchy", "dimension": 9, "degree": 3, "widths": [4, 2]},
    {"generator": "random-hierarchy", "vocabulary": 5, "synonyms": 3, "depth": 3},
]
