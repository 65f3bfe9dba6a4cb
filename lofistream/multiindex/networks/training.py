"""Training the first layer on some of the rows, and then the readout on the rest."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.affine import Standardize
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.lofi.labelling import target_spread
from lofistream.lofi.training.descending import plan_training, train_network
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.multiindex.estimator import Recovery, Steps, as_columns
from lofistream.multiindex.networks.limits import coordinates, training_limits
from lofistream.multiindex.networks.measures import Observer
from lofistream.multiindex.networks.random_features import RandomFeaturesTask
from lofistream.multiindex.networks.settings import MOST_RANK, GiantStepSettings, SgdSettings
from lofistream.multiindex.networks.targets import Centred
from lofistream.multiindex.picking import Picking
from lofistream.multiindex.verdict import (
    LEAST_ROWS,
    MOST_ROWS,
    plan_verdict,
    relevant_directions,
)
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
        used, fresh = self._split(features, settings)
        rows = used.then(Centred(0.0, network if _offsets(settings) else None))
        steps = {"estimator": plan_training(network, rows, self._training(settings), resources)}
        if fresh and fresh.rows >= LEAST_ROWS:
            tested = self._picking("verdict").sample(fresh, MOST_ROWS)
            steps["verdict"] = "", plan_verdict(tested, self._rank(x.width), resources)
        return steps | (super().plan(fresh, resources) if fresh else {})

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        x, settings = features.fields["x"], self._checked(features)
        layer, (used, fresh) = self.first_layer(x), self._split(features, settings)
        network = self._network(layer)
        mean = self._label_mean(used, runner) if settings.center else 0.0
        gains = [m.gain for m in features.maps if isinstance(m, Standardize)]
        observe = Observer(
            network, self._rank(x.width), settings.sphere, self.setup.teacher(), *gains[:1]
        )
        rows = used.then(Centred(mean, network if _offsets(settings) else None))
        try:
            trained = train_network(network, rows, self._training(settings), runner, observe)
        except Diverged:
            raise Diverged(
                f"The steps diverged at rate = {settings.rate:.3g}. Lower it, or standardize x."
            ) from None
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
        doubts: tuple[str, ...] = (_UNTESTED,) if observe.teacher is None else ()
        if fresh and fresh.rows >= LEAST_ROWS:
            runner.progress.enter("verdict")
            tested = self._picking("verdict").sample(fresh, MOST_ROWS)
            seed = self.setup.seed("solver", "verdict")
            found = relevant_directions(tested, basis, seed, runner)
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

    @property
    def _shuffles(self) -> bool:
        asked = self.settings.shuffle
        return not self.setup.generated if asked is None else asked

    def _picking(self, purpose: str) -> Picking:
        seed = self.setup.seed("rows", purpose) if self._shuffles else None
        return Picking(seed, self.setup.copies)

    def _split(self, features: Features, settings: SgdSettings) -> tuple[Features, Features | None]:
        """The rows of the batches, and any others."""
        return self._picking("steps").split(features, settings.batches * settings.batch)

    def _training(self, settings: SgdSettings) -> TrainingSettings:
        """The trainer's rate is on the whole loss, in which a neuron counts for 1/√p."""
        alike = {"batch", "repeats", "loss", "sphere", "shuffle_rows", "route"}
        return TrainingSettings(
            steps=settings.step_count,
            rate=settings.rate * math.sqrt(settings.width),
            frozen=[1],
            shuffle=self._shuffles,
            seed=self.setup.seed("rows", "order"),
            snapshots=settings.recorded_steps,
            **settings.model_dump(include=alike),
        )

    def _label_mean(self, used: Features, runner: Runner) -> float:
        sample = self._picking("mean").sample(used, _MEAN_ROWS)
        spread = target_spread(sample.source, self.setup.labels, runner)
        if not spread.variance.any():
            raise InputError(
                f"The {sample.rows:,} row(s) that train the first layer have one label value. "
                f"Give the steps more rows{'' if self._shuffles else ', or set shuffle = true'}."
            )
        return float(spread.mean[0])

    def _as_sgd(self, rows: int) -> SgdSettings:
        """Generated rows need no verdict, since their overlap is known."""
        if self.setup.readout:
            return self.settings.as_sgd(max(rows // 2, 1))
        spare = 0 if self.setup.generated else min(rows // 5, MOST_ROWS)
        return self.settings.as_sgd(rows - spare * (spare >= LEAST_ROWS))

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
_UNTESTED = (
    f"Not tested: the steps leave fewer than {LEAST_ROWS} fresh rows, so the first layer's leading "
    "directions may be noise. Give more data, or lower rows."
)


def _offsets(settings: SgdSettings) -> bool:
    """Whether to subtract the initial output, so that the first steps of both losses agree."""
    return settings.loss == "squared"
