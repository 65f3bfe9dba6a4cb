"""Choosing gradient descent's rate from short trials on the training rows."""

import math

from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.network import Network
from lofistream.lofi.training.descending import train_network
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.sums.backpropagation import Diverged

_TRIAL_STEPS, _TRIAL_ROWS = 40, 4096  # the least of each
_MOST_TRIALS = 40
_SLACK = 0.05


def search_rate(
    network: Network, features: Features, settings: TrainingSettings, runner: Runner
) -> float:
    """Doubles or halves `settings.rate`, up to the largest whose trial ends about as low as any.

    Short trials favour small rates, while a long run gains from all that is stable.
    """
    rows = settings.batch or features.rows
    steps = min(settings.steps, max(_TRIAL_STEPS, _TRIAL_ROWS // rows))
    short = {"steps": steps, "warmup": min(settings.warmup, steps // 2), "snapshots": []}
    ends: dict[int, float] = {}

    def trial(rate: float) -> float:
        asked = settings.model_copy(update=short | {"rate": rate})
        try:
            losses = train_network(network, features, asked, runner, label="trying rates").losses
        except Diverged:
            return math.inf
        return float(losses[-math.ceil(len(losses) / 4) :].mean())

    def end(power: int) -> float:
        if power not in ends:
            if len(ends) == _MOST_TRIALS:
                raise InputError(
                    f"None of {_MOST_TRIALS} rates that were tried stood out. Give one."
                )
            ends[power] = trial(settings.rate * 2.0**power)
        return ends[power]

    def good(power: int) -> bool:
        return end(power) <= (1 + _SLACK) * min(untrained, *ends.values())

    untrained, power = trial(0), 0
    while good(power) and good(power + 1):
        power += 1
    while end(power) > (1 + _SLACK) * min(untrained, end(power - 1)):
        power -= 1
    return settings.rate * 2.0**power
