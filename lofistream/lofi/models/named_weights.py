"""A network as named arrays, for any framework. docs/methods/gradient-descent.md names them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lofistream.errors import InputError, suggest
from lofistream.features.affine import Standardize
from lofistream.features.base import FeatureMap
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.features.positions import Pool
from lofistream.lofi.layers.describing import activation_name
from lofistream.lofi.models.folding import padding_of


def named_weights(
    network: Network, first_map: FeatureMap, shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Every value is an array of numbers or text, so `np.savez` needs no pickle."""
    size, steps = math.prod(shape), list(_described(network))
    scaling = first_map if isinstance(first_map, Standardize) else None
    named: dict[str, Any] = {
        "steps": [kind for kind, _ in steps],
        "input.mean": (scaling.mean if scaling else np.zeros(size)).reshape(shape),
        "input.gain": (scaling.gain if scaling else np.ones(size)).reshape(shape),
    }
    for index, (_, values) in enumerate(steps):
        named |= {f"{index}.{key}": value for key, value in values.items()}
    return {key: np.array(value, order="C") for key, value in named.items()}


def layer_numbers(network: Network) -> list[int]:
    """Each layer's number among the named steps."""
    return [index for index, (_, values) in enumerate(_described(network)) if "weight" in values]


def with_named_weights(network: Network, named: Mapping[str, Any]) -> Network:
    """With any of its weights and biases that are `named`."""
    steps, numbers, layers = list(_described(network)), layer_numbers(network), []
    known = [f"{number}.{part}" for number in numbers for part in ("weight", "bias")]
    if not (keys := [key for key in named if str(key).endswith((".weight", ".bias"))]):
        raise InputError('No array is named like "0.weight". Use the names that `weights` gives.')
    for number, layer in zip(numbers, network.layers, strict=True):
        given = {}
        for part in (part for part in ("weight", "bias") if f"{number}.{part}" in named):
            key, expected = f"{number}.{part}", steps[number][1][part]
            given[part] = np.asarray(named[key], expected.dtype)
            if given[part].shape != expected.shape:
                raise InputError(
                    f"{key} has shape {given[part].shape}, but this model's has {expected.shape}. "
                    "Give the model, and the value of fold, that the weights came from."
                )
            if not np.isfinite(given[part]).all():
                raise InputError(f"{key} holds NaN or infinity. Give finite weights.")
        if "weight" in given:  # from [unit, input, *kernel]
            taps_first = np.moveaxis(given["weight"], (0, 1), (-1, -2))
            layer = replace(
                layer, matrix=np.array(taps_first.reshape(layer.matrix.shape), order="C")
            )
        if "bias" in given and (layer.bias is not None or given["bias"].any()):
            layer = replace(layer, bias=given["bias"].copy())
        layers.append(layer)
    for key in (key for key in keys if key not in known):
        raise InputError(f"This model has no {key!r}. {suggest(key, known)}")
    return network.with_layers(layers)


def _described(network: Network) -> Iterator[tuple[str, dict[str, Any]]]:
    for step in network.steps:
        if isinstance(step, RandomLift):
            yield "dense", _layer(step, ())
        elif isinstance(step, ConvLift):
            patches = step.patches
            where = {"stride": patches.stride, "padding": padding_of(patches)}
            yield "conv", _layer(step.lift, patches.kernel) | where
            if max(step.pool.window) > 1:
                yield step.pool.kind, {"window": step.pool.window}
        elif isinstance(step, Pool):
            yield step.kind, {"window": step.window}
        else:
            yield "normalize", {}


def _layer(lift: RandomLift, kernel: tuple[int, ...]) -> dict[str, Any]:
    return {
        "weight": np.moveaxis(lift.matrix.reshape(*kernel, -1, lift.width), (-1, -2), (0, 1)),
        "bias": np.zeros(lift.width, lift.matrix.dtype) if lift.bias is None else lift.bias,
        "activation": activation_name(lift.activation),
        "gain": lift.gain,
    }
