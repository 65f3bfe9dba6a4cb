"""Operators whose products are passes."""

from dataclasses import dataclass

from lofistream.arrays.device import Array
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
    tensor_cores: bool = False

    def statistic(self, block: Array) -> Product:
        dtype = self.stream.features.fields["x"].dtype
        return Product(block.astype(dtype, order="C", copy=False), self.view)

    def completed(self, summed: Array) -> Array:
        """The product, from the sum of `statistic`."""
        return summed

    def __matmul__(self, block: Array) -> Array:
        work = Pass((self.statistic(block),), self.maps, tensor_cores=self.tensor_cores)
        return self.stream.run_on_device(work)[0]
