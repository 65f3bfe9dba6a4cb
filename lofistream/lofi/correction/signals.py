"""The passes of a round of backward correction."""

from dataclasses import dataclass, replace
from typing import Any

from lofistream.arrays.device import Array, to_host
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.stream import Stream
from lofistream.features.backward import Align, Backward, Reread
from lofistream.features.base import FeatureMap
from lofistream.features.positions import InSlabs
from lofistream.sums.crosses import Cross, Squares
from lofistream.sums.positions import OverSlabs
from lofistream.sums.spread import Spread


@dataclass(frozen=True)
class Signals:
    """A boundary has the number of the layer above it. Its δ is the signal at that layer's h, and
    its z the input of the layer below, or at boundary 0 of the same one.

    A dense network's signals are streamed, so lanes can cache them. Those of maps are too wide:
    each pass makes the ones that it needs, a slab at a time.
    """

    backward: Backward
    features: Features  # the input of its first layer

    @property
    def streamed(self) -> Features:
        source, maps = self.features.source, self.features.maps
        if self._in_slabs:
            return Features(source, maps[:-1]) if self._widening else self.features
        return self.features.then(self.backward)

    @property
    def measuring(self) -> Pass:
        """For each layer, the spread of its columns' sizes and of their effects."""
        spreads = tuple(
            Spread(f"{name}{index}")
            for index, layer in enumerate(self.backward.layers)
            for name in ("size" if layer.sides else "filtered", "effect")
        )
        return self._pass(spreads, (), replace(self.backward, lowest=len(self.backward.layers)))

    def gradient(self, index: int, block: Array | None = None, *, sizes: bool = False) -> Pass:
        """A = Ê[δ zᵀ], or A @ block; with `sizes`, also the mean squares of z along that."""
        z, aligning = self._input(index)
        squares = (Squares(f"input{max(index - 1, 0)}", block),) * sizes
        return self._at(index, (Cross(f"signal{index}", z, block), *squares), aligning)

    def transposed(self, index: int, block: Array) -> Pass:
        z, aligning = self._input(index)
        return self._at(index, (Cross(z, f"signal{index}", block),), aligning)

    def pairing(self, index: int, left: Array, reread: Reread) -> Pass:
        """Q = Ê[z′ (Uᵀδ)ᵀ], for the lower layer's new output z′."""
        aligning = (Align("x", self.backward.layers[index]),) * self._in_slabs
        cross = Cross("aligned" if aligning else "x", f"signal{index}", left)
        return self._at(index, (cross,), (reread, *aligning))

    def sizing(self, index: int, paired: Array, reread: Reread) -> Pass:
        return self._at(index, (Squares("x", paired),), (reread,))

    def run_on_device(self, stream: Stream, work: Pass) -> list[Any]:
        results = stream.run_on_device(work)
        return results[0] if self._in_slabs else results

    def run(self, stream: Stream, work: Pass) -> list[Any]:
        return to_host(self.run_on_device(stream, work))

    @property
    def _in_slabs(self) -> bool:
        return bool(self.backward.layers[0].sides)

    @property
    def _widening(self) -> tuple[FeatureMap, ...]:
        """The convolution that the features end with."""
        last = self.features.maps[-1] if self.features.maps else None
        return last.maps if isinstance(last, InSlabs) else ()

    def _input(self, index: int) -> tuple[str, tuple[Align, ...]]:
        name, layers = f"input{max(index - 1, 0)}", self.backward.layers
        if not self._in_slabs:
            return name, ()
        return "aligned", (Align(name, layers[index], layers[index - 1] if index else None),)

    def _at(
        self, index: int, statistics: tuple[Statistic[Any], ...], maps: tuple[FeatureMap, ...]
    ) -> Pass:
        return self._pass(statistics, maps, replace(self.backward, lowest=index, effects=False))

    def _pass(
        self, statistics: tuple[Statistic[Any], ...], maps: tuple[FeatureMap, ...], own: Backward
    ) -> Pass:
        if not self._in_slabs:
            return Pass(statistics, maps)
        return Pass((OverSlabs(statistics, (*self._widening, own, *maps)),))
