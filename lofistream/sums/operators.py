"""Operators whose products are passes."""

from dataclasses import dataclass

import numpy as np

from lofistream.engine.passes import Pass
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.sums.moments import Product


@dataclass(frozen=True)
class StreamedMoment:
    """C = Ê[w z zᵀ] as a SymmetricOperator: each product with a block is one pass."""

    stream: Stream
    view: View
    maps: tuple[FeatureMap, ...] = ()  # that change the weights

    def statistic(self, block: np.ndarray) -> Product:
        dtype = self.stream.features.fields["x"].dtype
        return Product(np.ascontiguousarray(block, dtype), self.view)

    def __matmul__(self, block: np.ndarray) -> np.ndarray:
        return self.stream.run(Pass((self.statistic(block),), self.maps))[0]
