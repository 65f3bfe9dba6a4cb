"""Models by gradient descent: from a fitted model's weights, or from new ones of its shape."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from lofistream.data.epochs import STRIPS
from lofistream.data.source import Source
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.network import Network
from lofistream.lofi.models.model import Model
from lofistream.lofi.outputs import Targets
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.settings import ReadoutSettings
from lofistream.lofi.training.descending import Observe, Trained, diverged, train_network
from lofistream.lofi.training.rate_search import search_rate
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.lofi.training.twins import random_network, scaled, train_layerwise, vanishing
from lofistream.naming import split_seed
from lofistream.settings import Settings
from lofistream.sums.backpropagation import Diverged

_BATCH, _STEPS = 512, 1000
_LAYERWISE = {"steps": 30, "rate": 0.2}
_VANISHING_SCALE = 0.3
_RETRIES = 3  # at half the rate each, if one that was searched for diverges


class Start(Settings):
    start: Literal["fitted", "random", "vanishing"] = "fitted"
    """The model's own weights; a random network of the same shape; or one with small weights, whose
    layers are trained in turn."""
    fold: bool = True
    """Merge each filter into the lift that follows it. False trains them as separate layers, which
    is much smaller."""
    scale: float | None = Field(None, gt=0)
    """Multiplies each hidden layer's new weights, which at 1 give pre-activations of mean square 1.
    By default 0.3 for `"vanishing"`, and for `"random"` ½, or 8^(−1/depth) beyond three layers."""


@dataclass(frozen=True, repr=False)
class TrainedModel(Model):
    """`snapshots` has the model after each chosen step, and `losses` the batches' own."""

    snapshots: dict[int, Any] = field(default_factory=dict)
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class TrainingTask:
    """Unless it starts "fitted", only the shapes of the model's layers matter."""

    model: Model
    start: Start
    settings: TrainingSettings
    searches: bool  # for a rate

    @classmethod
    def of(cls, model: Model, rows: int, asked: dict[str, Any], origin: str) -> "TrainingTask":
        """By default SGD sees every row at least once, and its rate warms up and then decays."""
        asked = {key: value for key, value in asked.items() if (key, value) != ("rate", None)}
        start = Start.parse(
            {key: asked.pop(key) for key in Start.model_fields if key in asked}, origin
        )
        layerwise, labels = start.start == "vanishing", model.intake.labels
        defaults: dict[str, Any] = dict(_LAYERWISE)
        if not layerwise:
            defaults = {
                "steps": _STEPS,
                "rate": 1,
                "batch": min(_BATCH, rows),
                "schedule": "cosine",
            }
        if start.start == "fitted":
            model.scoring_maps()  # refuses a model without a readout
            defaults["loss"] = "logistic" if model.readout and model.readout.logistic else "squared"
        defaults["strips"] = max(STRIPS, 4 * len(labels.classes))
        unchecked = {
            key: value for key, value in asked.items() if key not in ("snapshots", "warmup")
        }
        first = TrainingSettings.parse(defaults | unchecked, origin)
        if not layerwise:
            steps = max(_STEPS, math.ceil(rows / (first.batch or rows)) * first.repeats)
            defaults["steps"] = first.steps if "steps" in asked else steps
            defaults["warmup"] = defaults["steps"] // 10 * (first.schedule != "constant")
        settings = TrainingSettings.parse(defaults | asked, origin)
        if settings.loss == "logistic" and not labels.classes:
            raise InputError('loss = "logistic" needs classes, but the labels are numbers.')
        if layerwise and settings.frozen:
            raise InputError('start = "vanishing" trains each layer in turn. Remove frozen.')
        if (searches := not layerwise and "rate" not in asked) and settings.loss == "correlation":
            raise InputError("The correlation loss has no minimum to choose a rate by. Give one.")
        return cls(model, start, settings, searches)

    def with_snapshots(self, steps: Iterable[float]) -> "TrainingTask":
        """Unless some were asked for."""
        chosen = self.settings.snapshots or sorted(set(map(int, steps)))
        return replace(self, settings=self.settings.model_copy(update={"snapshots": chosen}))

    def fit(
        self, source: Source, runner: Runner, observe: Callable[[Model], Any] | None = None
    ) -> TrainedModel:
        """On rows with encoded labels. What `observe` returns is kept in place of each snapshot."""
        intake, settings, started = self.model.intake, self.settings, time.monotonic()
        features = Features(source, (intake.first_map, Targets(intake.labels)))
        network, searching = self._network(features, runner), 0.0
        preparing = time.monotonic() - started

        def seen(network: Network) -> Any:
            return observe(self._model(network)) if observe else network

        if self.start.start == "vanishing":
            trained = train_layerwise(vanishing(network), features, settings, runner, seen)
            model, started = self._model(trained.network), time.monotonic()
            ridge = ReadoutTask(
                ReadoutSettings(), intake.labels, split_seed(settings.seed, "readout")
            )
            hidden = Features(source, model.maps_before(len(model.layers)))
            model = replace(model, readout=ridge.fit(hidden, runner))
            preparing += time.monotonic() - started
        else:
            if self.searches:
                started = time.monotonic()
                settings = settings.model_copy(
                    update={"rate": self._rate(network, features, runner)}
                )
                searching = time.monotonic() - started
            trained, settings = self._descend(network, features, settings, runner, seen)
            model = self._model(trained.network)
        facts = {
            **self.start.model_dump(),
            **settings.model_dump(),
            "route": trained.route,
            "passes": trained.passes,
            "span": trained.span,
            "seconds": preparing + max(trained.seconds.values()),
            "search_seconds": searching,
            "snapshot_seconds": {step: trained.seconds[step] for step in trained.snapshots},
        }
        kept = {
            step: each if observe else self._model(each) for step, each in trained.snapshots.items()
        }
        model.result.update(train={"rows": source.rows}, training=facts)
        return TrainedModel(**vars(model), snapshots=kept, losses=trained.losses)

    def _network(self, features: Features, runner: Runner) -> Network:
        if self.start.start == "fitted":
            return self.model.network(fold=self.start.fold)
        seed = split_seed(self.settings.seed, "weights")
        drawn = random_network(self.model.layers, features, self.model.intake.labels, runner, seed)
        # Weights smaller than a fitted model's learn features sooner, until no signal gets through.
        usual = 8 ** (-1 / max(len(drawn.layers) - 1, 3))
        default = _VANISHING_SCALE if self.start.start == "vanishing" else usual
        return scaled(drawn, self.start.scale or default)

    def _model(self, network: Network) -> Model:
        return self.model.with_network(network, logistic=self.settings.loss == "logistic")

    def _rate(self, network: Network, features: Features, runner: Runner) -> float:
        """The curvature grows with the widths, and with the square of the outputs' scale."""
        widest = max(len(layer.matrix) for layer in network.layers)
        guess = self.settings.model_copy(update={"rate": 4 / widest / network.layers[-1].gain ** 2})
        return search_rate(network, features, guess, runner)

    def _descend(
        self,
        network: Network,
        features: Features,
        settings: TrainingSettings,
        runner: Runner,
        seen: Observe,
    ) -> tuple[Trained, TrainingSettings]:
        retries = _RETRIES * self.searches
        while True:
            try:
                trained = train_network(network, features, settings, runner, seen)
                self._refuse_blown_up(trained.losses, settings)
                return trained, settings
            except Diverged:
                if not retries:
                    raise
                runner.progress.note(f"diverged at rate {settings.rate:.3g}; trying half of it")
                settings, retries = (
                    settings.model_copy(update={"rate": settings.rate / 2}),
                    retries - 1,
                )

    def _refuse_blown_up(self, losses: np.ndarray, settings: TrainingSettings) -> None:
        """A short run can end before its growing weights overflow."""
        intake, last = self.model.intake, losses[-math.ceil(len(losses) / 10) :].mean()
        guessing = intake.label_variance * intake.labels.outputs
        if settings.loss != "correlation" and last > 100 * max(losses[0], guessing):
            raise diverged(0, settings.rate)
