"""The parts of spectra, emergence, decay and the information exponent."""

from lofistream.features.fluctuations import GroupWeights, RandomSigns, RowMoments, UnitWeights
from lofistream.features.hermite_products import HermiteProducts
from lofistream.multiindex.classical.matrices import RandomHalves
from lofistream.sums.powers import Powers
from parts import SAMPLE

TILE = SAMPLE
MAPS = [
    RandomHalves(2),
    UnitWeights(),
    RandomSigns(1, 5, 2),
    RowMoments(),
    GroupWeights(2, 4),
    HermiteProducts(4),
]
STATISTICS = [Powers(4)]
