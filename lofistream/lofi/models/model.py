"""A fitted network, as its user sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field
from lofistream.data.source import Source
from lofistream.display import Display
from lofistream.engine.execution import Execution
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError, suggest
from lofistream.features.base import FeatureMap
from lofistream.features.network import Network
from lofistream.features.nystrom import KernelLift
from lofistream.lofi.correction.task import Correction
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.models.collecting import collect
from lofistream.lofi.models.describing import Result, model_display
from lofistream.lofi.models.exporting import export_features, export_predictions
from lofistream.lofi.models.folding import as_layers, plain_network
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.models.named_weights import layer_numbers, named_weights, with_named_weights
from lofistream.lofi.outputs import Predictions, Probabilities, evaluate
from lofistream.lofi.readouts.readout import Readout
from lofistream.sums.saliency import Saliency


@dataclass(frozen=True, repr=False)
class Model:
    """A fitted network. Each method's `data` is an array of rows, a data frame, an xarray Dataset,
    the path of a store or a file, or a path with reading options, as
    {"source": "new.csv", "unseen": "ignore"}.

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
        return model_display(self.intake, self.layers, self.readout, self.result)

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
        return collect(
            Features(self.intake.open(data, x, absent), maps), "prediction", Execution(**where)
        )

    def predict_proba(
        self, data: Any, *, x: str | None = None, absent: str = "error", **where: Any
    ) -> np.ndarray:
        """A logistic readout's probabilities [row, class], in the order of `classes`."""
        maps = (*self.scoring_maps(), self._probabilities())
        return collect(
            Features(self.intake.open(data, x, absent), maps), "probability", Execution(**where)
        )

    def scores(
        self, data: Any, *, x: str | None = None, absent: str = "error", **where: Any
    ) -> np.ndarray:
        """The readout's own [row, output], whose sign or arg max decides a class."""
        maps = self.scoring_maps()
        return collect(Features(self.intake.open(data, x, absent), maps), "x", Execution(**where))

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
        maps = self.scoring_maps() + ((self._probabilities(),) if probabilities else ())
        features = Features(self.intake.open(data, x, absent, identifier or ""), maps)
        return export_predictions(features, self.intake, identifier, out, Execution(**where))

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
        """Write what `transform` gives to the store `out`, as the array `x`, or to a .csv file, out
        of core. Returns the row count."""
        maps = self.feature_maps(layer, stage)
        features = Features(self.intake.open(data, x, absent, identifier or ""), maps)
        return export_features(features, identifier, out, Execution(**where))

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
        return collect(Features(self.intake.open(data, x, absent), maps), "x", Execution(**where))

    def weights(self, *, fold: bool = True) -> dict[str, np.ndarray]:
        """The model as named arrays of plain dense and convolutional layers, for any framework or
        to be saved by `np.savez(path, **weights)`. Without `fold`, filters stay apart."""
        named = named_weights(self.network(fold=fold), self.intake.first_map, self.intake.shape)
        if self.classes is not None:
            named["classes"] = np.array(self.classes.tolist())
        return named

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
        network, source = self.network(fold=fold), self.intake.open(data, x, absent)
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
        intake, logistic = self.intake, bool(self.readout and self.readout.logistic)
        scores = Features(encoded, self.scoring_maps())
        return evaluate(scores, intake.labels, intake.label_variance, runner, logistic=logistic)

    def maps_before(self, layer: int) -> tuple[FeatureMap, ...]:
        return sum((earlier.maps for earlier in self.layers[:layer]), (self.intake.first_map,))

    def _probabilities(self) -> Probabilities:
        if not (self.readout and self.readout.logistic):
            raise InputError(
                'Only a logistic readout gives probabilities. Fit with readout.kind = "logistic".'
            )
        return Probabilities()
