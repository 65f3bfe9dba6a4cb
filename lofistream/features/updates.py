"""How a step of gradient descent changes the weights."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from lofistream.arrays.device import Array
from lofistream.features.backpropagation import Loss, copied
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network, weights_of

Schedule: TypeAlias = Literal["constant", "cosine", "linear", "inverse-root"]


@dataclass(frozen=True)
class UpdateRule:
    """With the *move* m = −rate·(∇Ê[loss] + weight_decay·w): v ← momentum·v + m, and w ← w + v.

    Biases do not decay. On the `sphere`, each unit's weights have norm 1, and move along it.
    """

    steps: int
    rate: float
    loss: Loss = "squared"
    frozen: tuple[int, ...] = ()
    schedule: Schedule = "constant"
    warmup: int = 0
    momentum: float = 0.0
    weight_decay: float = 0.0
    sphere: bool = False

    def rate_at(self, step: int) -> float:
        """Steps count from 0."""
        if step < self.warmup:
            return self.rate * (step + 1) / self.warmup
        if self.schedule == "constant":
            return self.rate
        done = step - self.warmup
        if self.schedule == "inverse-root":
            return self.rate / math.sqrt(1 + done / max(self.warmup, 1))
        share = done / (self.steps - self.warmup)
        return self.rate * (1 - share if self.schedule == "linear" else _half_cosine(share))

    def on_sphere(self, network: Network) -> list[bool]:
        """For each trained layer. A linear readout is free."""
        return [
            self.sphere and (layer.activation != "identity" or index < len(network.layers) - 1)
            for index, layer in enumerate(network.layers)
            if index not in self.frozen
        ]


@dataclass(frozen=True)
class Motion:
    """A network being trained. `velocities` has the trained layers', or none without momentum."""

    network: Network
    velocities: list[list[Array]]

    @classmethod
    def starting(cls, network: Network, rule: UpdateRule) -> "Motion":
        motion = cls(network, []).copy(rule)
        layers = motion.trained(rule)
        for layer, spherical in zip(layers, rule.on_sphere(network), strict=True):
            if spherical:
                normalize(layer.matrix)
        resting = [[0 * array for array in weights_of(layer)] for layer in layers if rule.momentum]
        return cls(motion.network, resting)

    def copy(self, rule: UpdateRule) -> "Motion":
        """Frozen layers are shared."""
        layers = enumerate(self.network.layers)
        own = [layer if index in rule.frozen else copied(layer) for index, layer in layers]
        return Motion(self.network.with_layers(own), copied(self.velocities))

    def trained(self, rule: UpdateRule) -> list[RandomLift]:
        return [layer for i, layer in enumerate(self.network.layers) if i not in rule.frozen]


class Updater:
    """Changes `motion` in place."""

    def __init__(self, motion: Motion, rule: UpdateRule) -> None:
        self._rule, self._velocities = rule, motion.velocities
        self._arrays = [weights_of(layer) for layer in motion.trained(rule)]
        self.spherical = rule.on_sphere(motion.network)

    def move(self, index: int, moves: list[Array], rate: float) -> None:
        """For a trained layer. `moves` are −rate times the mean gradient, and are overwritten."""
        rule, arrays, spherical = self._rule, self._arrays[index], self.spherical[index]
        if spherical:
            moves[0] -= (moves[0] * arrays[0]).sum(axis=0) * arrays[0]
        elif rule.weight_decay:
            moves[0] -= rate * rule.weight_decay * arrays[0]
        if rule.momentum:
            for velocity, move in zip(self._velocities[index], moves, strict=True):
                velocity *= rule.momentum
                velocity += move
            moves = self._velocities[index]
        arrays[0] += moves[0]
        if len(arrays) > 1:
            arrays[1] += moves[1]
        if spherical:
            normalize(arrays[0])


def normalize(matrix: Array) -> None:
    matrix *= (matrix * matrix).sum(axis=0) ** -0.5


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
