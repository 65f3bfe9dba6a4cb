"""A layer's kernels and windows, checked against the shape of its input."""

import math
from dataclasses import dataclass, replace

from lofistream.arrays.tile import Field
from lofistream.errors import InputError
from lofistream.features.convolution import ConvLift, Patches
from lofistream.features.lift import RandomLift
from lofistream.features.positions import Normalize, Pool
from lofistream.lofi.layers.describing import shape_text
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.settings import LayerSettings


@dataclass(frozen=True)
class Geometry:
    """Of a layer that works on each position of its input."""

    after_filter: tuple[Pool | Normalize, ...]  # pooling and normalising
    sides: tuple[int, ...]  # of the map that enters the lift
    patches: Patches | None  # of a convolutional lift
    pool: Pool

    @property
    def gathered(self) -> int:
        """How many positions the lift takes together: a patch, or for a dense one all."""
        return self.patches.taps if self.patches else math.prod(self.sides)

    def placed(self, layer: Layer) -> Layer:
        """A dense layer's parts, applied to each position or patch."""
        if self.patches and isinstance(layer.lift, RandomLift):
            layer = replace(layer, lift=ConvLift(layer.lift, self.patches, self.pool))
        return replace(layer, after_filter=self.after_filter)


def geometry_of(settings: LayerSettings, index: int, x: Field) -> Geometry | None:
    """None for a layer that flattens x. Only a convolutional layer hands on more than one axis."""
    asked, key = settings.spatial_keys, f"layers.{index}"
    if settings.flatten or not (asked or (index and len(x.shape) > 1)):
        return None
    if len(x.shape) < 2:
        fix = (
            "Put convolutions before dense layers"
            if index
            else "Store x as [sample, height, width, channel] or [sample, position, channel]"
        )
        raise InputError(
            f"{key} has {asked[0]}, which needs positions and channels, but its input is a flat "
            f"row of {x.width:,} values. {fix}."
        )

    if not index and _channels_first(x.shape):
        raise InputError(
            f"A row is {shape_text(x.shape)}, which looks like an image with its channels first. "
            "Store x as [sample, height, width, channel]: x.transpose(0, 2, 3, 1)."
        )
    if settings.refine:
        raise InputError(
            f"{key}.refine fits the label to whole rows, but this filter acts on each position. "
            "Remove it, or use it in a dense layer with flatten = true."
        )

    def sizes(name: str, limits: tuple[int, ...] | None = None) -> tuple[int, ...]:
        given, axes = getattr(settings, name), len(x.shape) - 1
        each = (given,) * axes if isinstance(given, int) else tuple(given)
        if len(each) != axes:
            raise InputError(
                f"{key}.{name} has {len(each)} sizes, but its input, {shape_text(x.shape)}, has "
                f"{axes} axes before its channels. Give one number, or one for each; a grey image "
                "needs a last axis of length 1."
            )
        if limits and any(size > limit for size, limit in zip(each, limits, strict=True)):
            raise InputError(
                f"{key}.{name} is {shape_text(each)}, but the map there is only "
                f"{shape_text(limits)}. Lower it, or pool and stride less before it."
            )
        return each

    early = Pool(sizes("filter_pool", x.shape[:-1]), settings.filter_pooling)
    after: tuple[Pool | Normalize, ...] = (early,) if max(early.window) > 1 else ()
    after += (Normalize(),) * settings.normalize
    sides, patches = early.sides(x.shape[:-1]), None
    if settings.lift == "conv":
        kernel = sizes("kernel_size", sides if settings.padding == "valid" else None)
        patches = Patches(sides, kernel, sizes("stride"), settings.padding)
    pool = Pool(sizes("pool", patches.counts if patches else None), settings.pooling)
    return Geometry(after, sides, patches, pool)


def _channels_first(shape: tuple[int, ...]) -> bool:
    """Only for squares: a thin strip with many channels is a map like any other."""
    return len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2] >= 16
