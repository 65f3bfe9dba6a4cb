"""A fitted network, and what can be computed through it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.kernels import bad_rows
from lofistream.arrays.tile import Field, Tile
from lofistream.data.labels import Labels
from lofistream.data.schema import Schema
from lofistream.data.source import Source
from lofistream.display import Display
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_like
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import TILE_BYTES
from lofistream.engine.progress import logger
from lofistream.engine.resources import client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError, suggest
from lofistream.features.base import FeatureMap, apply_maps, trace_maps
from lofistream.features.network import Network
from lofistream.features.nystrom import KernelLift
from lofistream.lofi.correction.task import Correction
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.models.describing import Result, model_display
from lofistream.lofi.models.exporting import export
from lofistream.lofi.models.folding import PLAIN, as_layers, plain_network
from lofistream.lofi.models.named_weights import layer_numbers, named_weights, with_named_weights
from lofistream.lofi.outputs import Predictions, Probabilities, scoring
from lofistream.lofi.readouts.readout import Readout
from lofistream.sums.rows import Collect
from lofistream.sums.saliency import Saliency

_HERE, _FEW_ROWS = Execution(), 256


@dataclass(frozen=True)
class Intake:
    """What a model expects of its data, and the map that x goes through first."""

    name: str  # of x in a store
    shape: tuple[int, ...]
    first_map: FeatureMap
    labels: Labels
    label_variance: float  # of the training targets, averaged over outputs
    schema: Schema = field(default_factory=Schema)


@dataclass(frozen=True, repr=False)
class Model:
    """`data` below is an array of rows, a data frame, an xarray Dataset, the path of a store or a
    file, or a path with reading options, as {"source": "new.csv", "unseen": "ignore"}.

    Further keywords (`client=`, `cluster=`, `memory=`) say where to run; see `Execution`.
    """

    intake: Intake
    layers: tuple[Layer, ...]
    readout: Readout | None
    result: dict[str, Any] = field(default_factory=Result)
    correction: Correction | None = None  # which `layers` have had already

    def __repr__(self) -> str:
        return self._display().text()

    def _repr_html_(self) -> str:
        return self._display().html()

    def _display(self) -> Display:
        intake = self.intake
        shown = model_display(intake.shape, intake.labels, self.layers, self.readout, self.result)
        if self.readout and self.readout.route == PLAIN:  # it has no penalty to show
            kind = "logistic" if self.readout.logistic else "linear"
            return replace(shown, table=[*shown.table[:-1], ["readout", kind, shown.table[-1][2]]])
        return shown

    @property
    def classes(self) -> np.ndarray | None:
        """The values that `predict` gives, if the labels are classes."""
        labels = self.intake.labels
        return labels.answers if labels.classes else None

    def predict(
        self, data: Any, *, x: str | None = None, absent: str = "error", **where: Any
    ) -> np.ndarray:
        """A prediction for each row, in the training labels' own values."""
        maps = (*self.scoring_maps(), Predictions(self.intake.labels))
        return self._collect(self._open(data, x, absent), maps, "prediction", Execution(**where))

    def predict_proba(
        self, data: Any, *, x: str | None = None, absent: str = "error", **where: Any
    ) -> np.ndarray:
        """A logistic readout's probabilities [row, class], in the order of `classes`."""
        maps = (*self.scoring_maps(), self._probabilities())
        return self._collect(self._open(data, x, absent), maps, "probability", Execution(**where))

    def scores(
        self, data: Any, *, x: str | None = None, absent: str = "error", **where: Any
    ) -> np.ndarray:
        """The readout's own [row, output], whose sign or arg max decides a class."""
        maps = self.scoring_maps()
        return self._collect(self._open(data, x, absent), maps, "x", Execution(**where))

    def write_predictions(
        self,
        data: Any,
        out: str | Path,
        *,
        x: str | None = None,
        absent: str = "error",
        identifier: str | None = None,
        probabilities: bool = False,
        **where: Any,
    ) -> int:
        """Write the array `prediction` to the store `out`, or a .csv file, out of core.

        `identifier` is a table's column to copy beside it, and `probabilities` adds those of
        `predict_proba`, as the array `probability`. Returns the row count.
        """
        labels, names = self.intake.labels, self.intake.schema.labels
        header = ["prediction"]
        if (count := labels.predicted.width) > 1:
            header = [f"prediction_{name}" for name in names or range(count)]
        maps, facts = self.scoring_maps(), {}
        work = Pass(maps=(Predictions(labels),), writes=("prediction",))
        if probabilities:
            work = Pass((), (*work.maps, self._probabilities()), (*work.writes, "probability"))
            facts["classes"] = labels.answers.tolist()
            header += [f"probability_{name}" for name in facts["classes"]]
        features = Features(self._open(data, x, absent, identifier or ""), maps)
        return export(features, work, header, identifier, out, Execution(**where), **facts)

    def write_features(
        self,
        data: Any,
        out: str | Path,
        layer: int = -1,
        stage: str = "lifted",
        *,
        x: str | None = None,
        absent: str = "error",
        identifier: str | None = None,
        **where: Any,
    ) -> int:
        """The same for what `transform` gives, as the array `x`."""
        maps = self.feature_maps(layer, stage)
        features = Features(self._open(data, x, absent, identifier or ""), maps)
        header = [f"feature_{index}" for index in range(features.fields["x"].width)]
        return export(features, Pass(writes=("x",)), header, identifier, out, Execution(**where))

    def transform(
        self,
        data: Any,
        layer: int = -1,
        stage: str = "lifted",
        *,
        x: str | None = None,
        absent: str = "error",
        **where: Any,
    ) -> np.ndarray:
        """A layer's features: "projected" (Vᵀz), "filtered" (also whitened) or "lifted"."""
        maps = self.feature_maps(layer, stage)
        return self._collect(self._open(data, x, absent), maps, "x", Execution(**where))

    def weights(self, *, fold: bool = True) -> dict[str, np.ndarray]:
        """The same function as plain dense and convolutional layers, to be used in any framework
        or saved by `np.savez(path, **weights)`. Without `fold`, filters stay apart."""
        named = named_weights(self.network(fold=fold), self.intake.first_map, self.intake.shape)
        return (
            named if self.classes is None else named | {"classes": np.array(self.classes.tolist())}
        )

    def with_weights(self, weights: Mapping[str, Any], *, fold: bool = True) -> "Model":
        """A model with these weights and biases, named and laid out as by `weights`."""
        network = with_named_weights(self.network(fold=fold), weights)
        return self.with_network(network, logistic=self.readout.logistic if self.readout else None)

    def importance(
        self,
        data: Any,
        *,
        fold: bool = True,
        x: str | None = None,
        absent: str = "error",
        **where: Any,
    ) -> dict[str, np.ndarray]:
        """A guide to pruning: the mean square change of the scores, to first order, if one input or
        unit were held at its mean. The keys are "input" and the numbers of `weights`' layers."""
        network, source = self.network(fold=fold), self._open(data, x, absent)
        features, work = Features(source, (self.intake.first_map,)), Pass((Saliency(network),))
        with Execution(**where).runner(source.device) as runner:
            ((inputs, *units),) = run_once(features, work, runner, "measuring importance")
        numbers = map(str, layer_numbers(network)[: -1 if self.readout else None])
        return {
            "input": inputs.reshape(self.intake.shape),
            **dict(zip(numbers, units, strict=False)),
        }

    def network(self, *, fold: bool = True) -> Network:
        """All that follows the intake's map."""
        first, *maps = self.maps_before(len(self.layers))
        x = first.fields({"x": Field(self.intake.shape, np.dtype(np.float64))})["x"]
        return plain_network(maps, self.readout, x, fold=fold)

    def with_network(self, network: Network, *, logistic: bool | None) -> "Model":
        """It reads data as this one does. With `logistic` None, it has no readout."""
        result = Result(task=self.intake.labels.task)
        if settings := self.result.get("settings"):
            result["settings"] = {"data": settings["data"]}
        return Model(self.intake, *as_layers(network, logistic=logistic), result)

    def feature_maps(self, layer: int, stage: str) -> tuple[FeatureMap, ...]:
        count = len(self.layers)
        if not -count <= layer < count:
            raise InputError(f"There is no layer {layer}: the model has {count}, counted from 0.")
        if stage not in (stages := self.layers[layer].stages()):
            raise InputError(f"There is no stage {stage!r}. {suggest(stage, stages)}")
        maps = self.maps_before(layer % count)
        for name in list(stages)[: list(stages).index(stage) + 1]:
            maps += stages[name]
        return maps

    def scoring_maps(self) -> tuple[FeatureMap, ...]:
        if self.readout is None:
            raise InputError(
                'This model has no readout (readout.kind = "none"), so it cannot predict. '
                "Use transform, or run it again with a readout."
            )
        maps = (*self.maps_before(len(self.layers)), *self.readout.expansion)
        scores = self.readout.scores
        return (*maps, *scores.projected()) if isinstance(maps[-1], KernelLift) else (*maps, scores)

    def evaluate(self, encoded: Source, runner: Runner) -> dict[str, float]:
        """Scores on rows with encoded labels. A class's target is ±1, or one-hot."""
        labels = self.intake.labels
        features = Features(encoded, self.scoring_maps())
        work = scoring(labels, logistic=bool(self.readout and self.readout.logistic))
        losses, targets = run_once(features, work, runner, "scoring the test rows")
        squared, wrong, *surprise = losses.mean.tolist()
        variance = float(targets.variance.mean()) or self.intake.label_variance
        scores = {"rows": encoded.rows, "mse": squared / variance, "mse_raw": squared}
        scores |= dict(zip(["log_loss"], surprise, strict=False))
        return (
            {**scores, "error": round(wrong * encoded.rows) / encoded.rows}
            if labels.classes
            else scores
        )

    def maps_before(self, layer: int) -> tuple[FeatureMap, ...]:
        return sum((earlier.maps for earlier in self.layers[:layer]), (self.intake.first_map,))

    def _probabilities(self) -> Probabilities:
        if not (self.readout and self.readout.logistic):
            raise InputError(
                'Only a logistic readout gives probabilities. Fit with readout.kind = "logistic".'
            )
        return Probabilities()

    def _open(self, data: Any, x: str | None, absent: str, identifier: str | None = None) -> Source:
        intake = self.intake
        source = open_like(data, intake.schema, intake.shape, x or intake.name, absent, identifier)
        for note in source.notes:
            logger.info("%s", note)
        return source

    def _collect(
        self, source: Source, maps: tuple[FeatureMap, ...], name: str, execution: Execution
    ) -> np.ndarray:
        features = Features(source, maps)
        if execution == _HERE and (tile := _one_small_tile(features)):
            with client_threads(work=0):
                return np.array(apply_maps(features.maps, tile)[name])
        with execution.runner(source.device) as runner:
            return run_once(features, Pass((Collect(name),)), runner, step="predicting")[0]


def _one_small_tile(features: Features) -> Tile | None:
    """A few sound rows in memory, which take less time to map than a pass takes to plan."""
    source = features.source
    if source.device != "cpu" or source.rows > _FEW_ROWS or source.read_cost(source.rows).seconds:
        return None
    if source.rows * trace_maps(features.maps, source.fields)[1].scratch > TILE_BYTES["cpu"]:
        return None
    tile = Tile(0, source.reader()(0, source.rows))
    return None if len(bad_rows(tile["x"])) else tile
