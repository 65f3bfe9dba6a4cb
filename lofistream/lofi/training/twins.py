"""A model's twins: networks of the same widths, without filters, trained from random weights."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lofistream.data.labels import Labels
from lofistream.data.selection import Subset
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import InputError
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network, Step
from lofistream.features.structured import StructuredLift
from lofistream.lofi.labelling import target_spread
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.models.folding import MOST_WEIGHTS, formless
from lofistream.lofi.training.descending import Observe, Trained, diverged, train_network
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.naming import split_seed
from lofistream.sums.backpropagation import Diverged, NetworkGradient
from lofistream.sums.moments import MeanSquare

_SMALL_READOUT = 1e-4
_SAMPLE_ROWS, _POWER_STEPS = 1024, 10


def random_network(
    layers: Sequence[Layer], features: Features, labels: Labels, runner: Runner, seed: int
) -> Network:
    """With the lifts and pooling of `layers`, whose own weights are not used. Pre-activations have
    mean square 1, as a fitted model's do, and the outputs start near the targets' mean."""
    sample, steps = _sample(features, _SAMPLE_ROWS, seed), list[Step]()
    rng = np.random.default_rng(seed)

    def drawn(taps: int | None, like: RandomLift | StructuredLift) -> RandomLift:
        x = (before := sample.then(*steps)).fields["x"]
        inputs = taps * x.shape[-1] if taps else x.width
        if inputs * like.width > MOST_WEIGHTS:
            raise InputError(
                f"Without filters, a layer would have {inputs * like.width:,} weights; the limit "
                f"is {MOST_WEIGHTS:,}. Lower the widths, or pool more."
            )
        (square,) = run_once(before, Pass((MeanSquare("x"),)), runner)
        scale = math.sqrt(float(square[0]) * inputs / x.width) or 1.0
        matrix = rng.standard_normal((inputs, like.width), np.float32).astype(x.dtype) / scale
        bias = None if like.bias is None else rng.standard_normal(like.width).astype(x.dtype) / 2
        return RandomLift(matrix, bias, like.activation, 1.0)

    for layer in layers:
        steps += layer.after_filter or ()
        if isinstance(lift := layer.lift, ConvLift):
            steps.append(replace(lift, lift=drawn(lift.patches.taps, lift.lift)))
        elif isinstance(lift, RandomLift | StructuredLift):
            steps.append(drawn(None, lift))
        elif lift:
            raise formless(lift)
    targets = target_spread(features.source, labels, runner)
    top = drawn(None, RandomLift(np.empty((0, labels.outputs)), None, "identity", 1.0))
    gain = 1.0 if labels.classes else math.sqrt(targets.variance.mean()) or 1.0
    bias = (targets.mean / gain).astype(top.matrix.dtype)
    return Network((*steps, RandomLift(top.matrix / 4, bias, "identity", gain)))


def scaled(network: Network, scale: float) -> Network:
    """With the weights of each hidden layer multiplied by `scale`."""
    *hidden, top = network.layers
    return network.with_layers([*(replace(a, matrix=scale * a.matrix) for a in hidden), top])


def vanishing(network: Network) -> Network:
    """With no hidden biases, a smooth activation in ReLU's place, and a readout so small that the
    residual stays the centred label."""
    *hidden, top = network.layers
    for index, layer in enumerate(hidden):
        smooth = "softplus" if layer.activation == "relu" else layer.activation
        hidden[index] = RandomLift(layer.matrix, None, smooth, 1.0)
    signs = np.sign(top.matrix) * (_SMALL_READOUT / len(top.matrix))
    return network.with_layers([*hidden, replace(top, matrix=signs)])


def train_layerwise(
    network: Network,
    features: Features,
    settings: TrainingSettings,
    runner: Runner,
    observe: Observe,
) -> Trained:
    """Each hidden layer in turn from the bottom, for `settings.steps` steps, with the rest frozen.

    The rate is in units of the inverse of the loss's largest curvature in that layer, which for
    small weights is |ā|·σ″(0)·|λ₁|. The numbers of the steps run on from layer to layer.
    """
    count, losses = len(network.layers), []
    snapshots: dict[int, Any] = {}
    seconds: dict[int, float] = {}
    if count == 1:
        raise InputError("There is no hidden layer to train. Give a layer a width.")
    elapsed, passes = 0.0, 0
    for index in range(count - 1):
        started, first = time.monotonic(), index * settings.steps
        runner.progress.step(f"layer {index}: measuring the curvature")
        own = {
            "rate": settings.rate / _curvature(network, index, features, settings, runner),
            "frozen": [other for other in range(count) if other != index],
            "snapshots": [step for step in settings.snapshots if step or not index],
        }
        elapsed += time.monotonic() - started
        turn = settings.model_copy(update=own)
        label = f"layer {index}: training"
        try:
            part = train_network(network, features, turn, runner, observe, label)
        except Diverged:  # in the user's own units
            raise diverged(first, settings.rate) from None
        snapshots |= {first + step: value for step, value in part.snapshots.items()}
        seconds |= {first + step: elapsed + value for step, value in part.seconds.items()}
        network, elapsed = part.network, elapsed + part.seconds[settings.steps]
        losses.append(part.losses)
        passes += part.passes + _POWER_STEPS + 1
    return Trained(
        network, snapshots, seconds, np.concatenate(losses), part.span, part.route, passes
    )


def _curvature(
    network: Network, index: int, features: Features, settings: TrainingSettings, runner: Runner
) -> float:
    """Power iteration on differences of the gradient, over steps as long as one unit is."""
    lower, upper = network.split(index)
    if settings.batch:
        features = _sample(features, max(settings.batch, 2 * _SAMPLE_ROWS), settings.seed)
    features, (layer, *rest) = features.then(*lower), upper.layers
    frozen, dtype = tuple(range(1, len(upper.layers))), layer.matrix.dtype

    def work(offset: np.ndarray | float) -> Pass:
        moved = upper.with_layers(
            [replace(layer, matrix=(layer.matrix + offset).astype(dtype)), *rest]
        )
        return Pass((NetworkGradient(moved, settings.loss, frozen),))

    def gradient(offset: np.ndarray | float) -> np.ndarray:
        ((_, gradients),) = stream.run(work(offset))
        return gradients[0][0]

    client = Client(held=6 * layer.matrix.nbytes)
    plan = plan_passes(features, [(work(0), _POWER_STEPS + 1)], runner.resources, client)
    length = float(np.linalg.norm(layer.matrix)) / math.sqrt(layer.width)
    change = np.random.default_rng(settings.seed).standard_normal(layer.matrix.shape)
    with Stream(features, plan, runner) as stream:
        origin = gradient(0)
        for _ in range(_POWER_STEPS):
            change = gradient(change * (length / (np.linalg.norm(change) or 1))) - origin
    if (size := float(np.linalg.norm(change))) < 1e6 * np.finfo(dtype).tiny:
        raise InputError(
            f"The loss has no curvature in layer {index} at small weights. Use an activation such "
            'as softplus, fewer layers, or precision = "float64".'
        )
    return size / length


def _sample(features: Features, rows: int, seed: int) -> Features:
    if rows >= features.rows:
        return features
    return Features(Subset(features.source, rows, split_seed(seed, "sample")), features.maps)
