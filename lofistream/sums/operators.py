"""Operators whose products are passes."""

from dataclasses import dataclass

import numpy as np

from lofistream.engine.stream import Stream
from lofistream.sums.moments import Product


@dataclass(frozen=True)
class StreamedMoment:
    """C = Ê[w z zᵀ] as a SymmetricOperator: each product with a block is one pass."""

    stream: Stream

    def statistic(self, block: np.ndarray) -> Product:
        return Product(np.ascontiguousarray(block, self.stream.features.fields["x"].dtype))

    def __matmul__(self, block: np.ndarray) -> np.ndarray:
        return self.stream.sum(self.statistic(block))
