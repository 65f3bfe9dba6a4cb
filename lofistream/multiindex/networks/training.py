"""Training the first layer on the first rows, and then the readout on the rest."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.epochs import Window
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.affine import Standardize
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.lofi.labelling import target_spread
from lofistream.lofi.training import diverged, plan_training, train_network
from lofistream.lofi.training_settings import TrainingSettings
from lofistream.multiindex.calling import as_columns
from lofistream.multiindex.estimator import Recovery, Steps
from lofistream.multiindex.networks.limits import coordinates, training_limits
from lofistream.multiindex.networks.measures import Observer
from lofistream.multiindex.networks.random_features import RandomFeaturesTask
from lofistream.multiindex.networks.settings import MOST_RANK, GiantStepSettings, SgdSettings
from lofistream.multiindex.networks.targets import Centred
from lofistream.multiindex.networks.verdict import LEAST_ROWS, plan_verdict, relevant_directions
from lofistream.sums.backpropagation import Diverged

_MEAN_ROWS = 2**20  # an error in the label's mean turns no neuron towards or away from U


@dataclass(frozen=True)
class TrainingTask(RandomFeaturesTask):
    settings: GiantStepSettings
    start: Any = None  # the user's own first layer [feature, neuron]

    def first_layer(self, x: Field) -> RandomLift:
        layer = super().first_layer(x)
        if self.start is None:
            return layer
        matrix = as_columns(self.start, x.width, "start")
        lengths = np.linalg.norm(matrix, axis=0)
        if len(lengths) != layer.width or not lengths.all():
            raise InputError(
                f"start needs {layer.width} column(s), one a neuron, and none of zeros."
            )
        return replace(layer, matrix=(matrix / lengths**self.settings.sphere).astype(x.dtype))

    def plan(self, features: Features, resources: Resources) -> Steps:
        x, settings = features.fields["x"], self._checked(features)
        network = self._network(self.placeholder_layer(x))
        used, fresh = _split(features, settings)
        rows = used.then(Centred(0.0, network if _offsets(settings) else None))
        steps = {"estimator": plan_training(network, rows, _training(settings), resources)}
        if fresh and fresh.rows >= LEAST_ROWS:
            steps["verdict"] = "", plan_verdict(fresh, self._rank(x.width), resources)
        return steps | (super().plan(fresh, resources) if fresh else {})

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        x, settings = features.fields["x"], self._checked(features)
        layer, (used, fresh) = self.first_layer(x), _split(features, settings)
        network = self._network(layer)
        mean = self._label_mean(used, runner) if settings.center else 0.0
        gains = [m.gain for m in features.maps if isinstance(m, Standardize)]
        observe = Observer(
            network, self._rank(x.width), settings.sphere, self.setup.teacher(), *gains[:1]
        )
        rows = used.then(Centred(mean, network if _offsets(settings) else None))
        try:
            trained = train_network(network, rows, _training(settings), runner, observe)
        except Diverged:
            raise diverged(0, settings.rate) from None  # with the rate as the user gave it
        layer = replace(layer, matrix=trained.network.layers[0].matrix)
        basis, strengths = observe.directions(layer.matrix)

        steps = settings.recorded_steps
        seen = [trained.snapshots[step] for step in steps]
        history = {"step": np.array(steps)} | {k: np.array([s[k] for s in seen]) for k in seen[0]}
        facts: dict[str, Any] = {
            **{key: float(values[-1]) for key, values in history.items() if values.ndim == 1},
            "steps": steps[-1],
            "rows": used.rows,
            "passes": trained.passes,
            "singular_values": strengths,
        }
        del facts["step"]
        if "move" in history:
            facts["move"] = coordinates(history["move"][-1])
        doubts: tuple[str, ...] = ()
        if fresh and fresh.rows >= LEAST_ROWS:
            runner.progress.enter("verdict")
            found = relevant_directions(fresh, basis, self.setup.seed("solver", "verdict"), runner)
            facts |= {"recovered": bool(found.any()), "recovered_rank": int(found.sum())}
            order = np.argsort(~found, kind="stable")
            basis, facts["singular_values"] = basis[:, order], strengths[order]
            doubts = () if found.any() else (_NOT_RECOVERED,)
        readout = self.read_out(fresh.then(layer), runner) if fresh else None
        return Recovery(settings.kind, (layer,), basis, facts, history, doubts, readout)

    def theory(self, dimension: int, rows: int) -> dict[str, Any]:
        if self.start is not None:
            return {}
        return training_limits(self._as_sgd(rows), self.setup, self.activation, dimension)

    def _label_mean(self, used: Features, runner: Runner) -> float:
        first = Window(used.source, 0, min(used.rows, _MEAN_ROWS))
        spread = target_spread(first, self.setup.labels, runner)
        if not spread.variance.any():
            raise InputError(
                f"The first {first.rows:,} row(s), which train the first layer, have one label "
                "value. Shuffle the data, or give the steps more rows."
            )
        return float(spread.mean[0])

    def _as_sgd(self, rows: int) -> SgdSettings:
        return self.settings.as_sgd(max(rows // 2, 1) if self.setup.readout else rows)

    def _checked(self, features: Features) -> SgdSettings:
        settings, rows, labels = self._as_sgd(features.rows), features.rows, self.setup.labels
        if labels.outputs > 1:
            raise InputError(
                f"The network has one output, but the labels need {labels.outputs}. "
                "Give one number a row, or two classes (data.positive)."
            )
        assert settings.rows
        if settings.rows > rows:
            fix = "rows" if self.settings.rows else "steps or batch, or set rows to go round again"
            raise InputError(
                f"The steps need {settings.rows:,} rows, but there are {rows:,}. Lower {fix}."
            )
        if settings.batch > settings.rows:
            raise InputError(
                f"batch is {settings.batch:,}, but rows is {settings.rows:,}. Lower the batch."
            )
        if self.setup.readout and rows - settings.rows < 2:
            raise InputError(
                f"The steps take {settings.rows:,} of the {rows:,} rows, which leaves the readout "
                'no fresh ones. Give them fewer, or set the readout\'s kind to "none".'
            )
        if (rank := settings.rank or 1) > (most := min(settings.width, features.fields["x"].width)):
            raise InputError(
                f"rank is {rank}, but the first layer has only {most} direction(s). Lower it."
            )
        return settings

    def _rank(self, dimension: int) -> int:
        own = self.setup.link.rank if self.setup.link else 1
        return self.settings.rank or min(own, self.settings.width, dimension, MOST_RANK)

    def _network(self, layer: RandomLift) -> Network:
        """Biases are for the readout's features only."""
        values = np.array(self.settings.second_values, layer.matrix.dtype)
        second = np.resize(values, (layer.width, 1))
        return Network((replace(layer, bias=None), RandomLift(second, None, "identity", 1.0)))


_NOT_RECOVERED = (
    "Not recovered: on fresh rows, the label depends no more on the first layer's leading "
    "directions than on random ones. Train on more rows, or change the rate or the activation."
)


def _split(features: Features, settings: SgdSettings) -> tuple[Features, Features | None]:
    """The rows of the batches, and any later ones."""
    source, used = features.source, settings.batches * settings.batch
    later = Features(Window(source, used, source.rows), features.maps)
    return Features(Window(source, 0, used), features.maps), later if later.rows else None


def _offsets(settings: SgdSettings) -> bool:
    """Whether to subtract the initial output, so that the first steps of both losses agree."""
    return settings.loss == "squared"


def _training(settings: SgdSettings) -> TrainingSettings:
    """The trainer's rate is on the whole loss, in which a neuron counts for 1/√p."""
    return TrainingSettings(
        steps=settings.step_count,
        rate=settings.rate * math.sqrt(settings.width),
        batch=settings.batch,
        repeats=settings.repeats,
        loss=settings.loss,
        frozen=[1],
        sphere=settings.sphere,
        shuffle=False,
        snapshots=settings.recorded_steps,
        route=settings.route,
    )
