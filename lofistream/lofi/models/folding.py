"""From a fitted model's maps to a network of plain weights, and back."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.errors import InputError
from lofistream.features.affine import Cast, Project, Standardize
from lofistream.features.base import FeatureMap
from lofistream.features.convolution import ConvLift, Patches
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network, Step
from lofistream.features.positions import Normalize, PerPosition, Pool
from lofistream.features.structured import StructuredLift
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.outputs import Scores
from lofistream.lofi.readouts.readout import Readout

MOST_WEIGHTS = 2**29  # of one layer
PLAIN = "plain"  # the route of a readout that no solver of ours chose
_FORMLESS = {
    "HermiteLift": "a Hermite lift",
    "KernelLift": "a kernel lift",
    "Polynomial": "a polynomial readout",
}


def plain_network(
    maps: Sequence[FeatureMap], readout: Readout | None, x: Field, *, fold: bool
) -> Network:
    """The same function of x. With `fold`, each filter is multiplied into the weights after it,
    unless pooling or normalising lies between them."""
    steps: list[Step] = []
    linear: list[Project | Standardize] = []  # not yet part of a layer
    sides: tuple[int, ...] = ()  # of the positions that those act on

    def set_apart() -> None:
        if linear:
            steps.append(_linear_layer(linear, sides, x))
            linear.clear()

    for each in (*maps, *((*readout.expansion, _top(readout.scores)) if readout else ())):
        step = each.dense() if isinstance(each, StructuredLift) else each
        inner = step.inner if isinstance(step, PerPosition) else step
        if isinstance(inner, Project | Standardize):
            if not (spatial := inner is not step) and sides:
                set_apart()
            linear.append(inner)
            sides = x.shape[:-1] * spatial
        elif isinstance(step, Pool | Normalize):
            set_apart()
            steps.append(step)
        elif isinstance(step, RandomLift | ConvLift):
            factored = not fold and any(isinstance(one, Project) for one in linear)
            if factored or _pads_a_shift(step, linear):
                set_apart()
            lift = _folded(linear, step.lift if isinstance(step, ConvLift) else step)
            steps.append(replace(step, lift=lift) if isinstance(step, ConvLift) else lift)
            linear.clear()
        elif not isinstance(step, Cast):
            raise formless(step)
        x = each.fields({"x": x})["x"]
    set_apart()
    return Network(tuple(steps))


def formless(step: object) -> InputError:
    name = type(step).__name__
    return InputError(
        f"This model has {_FORMLESS.get(name, f'a step ({name})')}, which has no form in plain "
        "weights. Use random, structured or convolutional lifts, and a ridge or logistic readout."
    )


def as_layers(
    network: Network, *, logistic: bool | None
) -> tuple[tuple[Layer, ...], Readout | None]:
    """A model's parts. The last step is the readout, unless `logistic` is None."""
    layers: list[Layer] = []
    before: tuple[Pool | Normalize, ...] = ()
    for step in network.steps[: None if logistic is None else -1]:
        if isinstance(step, Pool | Normalize):
            before += (step,)
        else:
            layers.append(Layer(None, None, (), 1.0, step, after_filter=before or None))
            before = ()
    if before:
        layers.append(Layer(None, None, (), 1.0, None, after_filter=before))
    if logistic is None:
        return tuple(layers), None
    top = network.layers[-1]
    matrix, intercept = top.gain * top.matrix, top.gain * np.asarray(top.bias, np.float64)
    scores = Scores(np.zeros(len(matrix), matrix.dtype), matrix, intercept)
    readout = Readout(scores, 0.0, None, matrix.dtype.name, math.nan, (), logistic, PLAIN)
    return tuple(layers), readout


def _top(scores: Scores) -> RandomLift:
    matrix = scores.coefficients
    bias = scores.intercept - scores.origin.astype(np.float64) @ matrix
    return RandomLift(matrix, bias.astype(matrix.dtype), "identity", 1.0)


def _pads_a_shift(step: RandomLift | ConvLift, linear: list[Project | Standardize]) -> bool:
    """The padding is zero after the shift, which no bias of the convolution could imitate."""
    shifts = any(isinstance(each, Standardize) and each.mean.any() for each in linear)
    return shifts and isinstance(step, ConvLift) and bool(padding_of(step.patches).any())


def padding_of(patches: Patches) -> np.ndarray:
    """The zeros [axis, before or after] round a map."""
    reach = (np.array(patches.counts) - 1) * patches.stride + patches.kernel
    total = (reach - patches.sides).clip(0)
    return np.stack([total // 2, total - total // 2], axis=1)


def _linear_layer(
    linear: list[Project | Standardize], sides: tuple[int, ...], after: Field
) -> RandomLift | ConvLift:
    identity = np.eye(after.width // math.prod(sides), dtype=after.dtype)
    lift, ones = _folded(linear, RandomLift(identity, None, "identity", 1.0)), (1,) * len(sides)
    return ConvLift(lift, Patches(sides, ones, ones, "valid"), Pool(ones, "max")) if sides else lift


def _folded(linear: list[Project | Standardize], lift: RandomLift) -> RandomLift:
    """`lift` with the maps before it, which act on each tap or position that it reads."""
    if not linear:
        return lift
    dtype, matrix, bias = lift.matrix.dtype, lift.matrix.astype(np.float64), lift.bias
    for each in reversed(linear):
        channels = each.matrix.shape[1] if isinstance(each, Project) else len(each.gain)
        matrix = matrix.reshape(-1, channels, lift.width)
        if isinstance(each, Project):
            _check_size(len(matrix) * len(each.matrix) * lift.width)
            matrix = each.matrix.astype(np.float64) @ matrix
            continue
        matrix = each.gain[:, None] * matrix
        if each.mean.any():
            bias = (0 if bias is None else bias) - each.mean @ matrix.sum(axis=0)
    matrix = matrix.reshape(-1, lift.width).astype(dtype)
    return replace(lift, matrix=matrix, bias=None if bias is None else bias.astype(dtype))


def _check_size(count: int) -> None:
    if count > MOST_WEIGHTS:
        raise InputError(
            f"With its filter multiplied in, a layer would have {count:,} weights; the limit is "
            f"{MOST_WEIGHTS:,}. Give fold=False to keep the filters as layers of their own."
        )
