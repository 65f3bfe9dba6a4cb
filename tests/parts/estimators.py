"""The parts of the multi-index estimators."""

import numpy as np

from lofistream.data.generators.link import Link
from lofistream.multiindex.assumed_link import Decoded
from lofistream.multiindex.classical.matrices import Affine, Gram, HalfQuadratic, SliceQuadratics
from lofistream.multiindex.eigenvectors.bulk import Pulls
from lofistream.multiindex.eigenvectors.held_out import Fold, HeldProfile
from lofistream.multiindex.eigenvectors.outliers import OptimalWeigh
from lofistream.multiindex.eigenvectors.search import MatrixProduct, symmetric_units
from lofistream.multiindex.message_passing.maps import CavityScores, Denoise, Mean
from lofistream.multiindex.message_passing.row_state import HeldState
from lofistream.multiindex.second_fit import Squares
from lofistream.multiindex.slices import SliceNumbers, SliceWeights
from lofistream.multiindex.theory.preprocessing import OptimalWeights
from parts import ROWS, SAMPLE, normal


def doubles(*shape):
    return normal(*shape).astype(float)


TILE = SAMPLE.updated(
    x=normal(ROWS, 6), w=doubles(ROWS, 3), cavity=doubles(ROWS, 2), correction=doubles(ROWS, 2)
)
EDGES, UNITS = np.array([1.0, 4.0]), symmetric_units(2)
WEIGHTS = OptimalWeights(np.arange(5.0), doubles(5, 2, 2), doubles(5), np.eye(2), False)
MAPS = [
    CavityScores(normal(6, 2), HeldState(doubles(2 * ROWS, 4)), doubles(4, 2), alone=True),
    CavityScores(normal(6, 2), units=UNITS),
    Denoise(Link("monomial", noise=0.5), np.eye(2) / 2, baseline=True),
    Decoded(doubles(7)),
    Squares(normal(6, 2)),
    OptimalWeigh(WEIGHTS, "scalar", 1),
    OptimalWeigh(WEIGHTS, "axes", 2),
    OptimalWeigh(WEIGHTS, "entries", 3),
    SliceWeights(EDGES, doubles(3, 2)),
    SliceNumbers(EDGES, np.arange(7.0), 5),
    Fold(3, 1, 4, 2),
    Affine(normal(6)),
]
STATISTICS = [
    Mean("cavity"),
    MatrixProduct(normal(6, 8), units=UNITS),
    Pulls(UNITS, doubles(3, 2, 2)),
    HeldProfile(EDGES),
    Gram(),
    HalfQuadratic(1),
    SliceQuadratics(6, 5, SliceNumbers(np.arange(1.0, 5))),
]
