"""The parts that the report's pictures add."""

from lofistream.features.affine import Project, Standardize
from lofistream.features.lift import RandomLift
from lofistream.sums.sensitivity import Sensitivity
from parts import SAMPLE, WIDTH, normal

TILE = SAMPLE
STEPS = (
    Project(normal(WIDTH, 4)),
    Standardize(normal(4).astype(float), normal(4).astype(float), "float32"),
    RandomLift(normal(4, 9), normal(9), "relu", 1.0),
)
STATISTICS = [Sensitivity(STEPS, normal(3, 9)), Sensitivity((), normal(3, WIDTH))]
