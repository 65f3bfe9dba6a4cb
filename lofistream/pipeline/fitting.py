"""Fitting a job's stages in order, and reusing those that an earlier run finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lofistream.data.source import Source, Zip
from lofistream.data.stores import open_arrays
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once, write_once
from lofistream.features.affine import Cast
from lofistream.features.base import FeatureMap
from lofistream.lofi.filter import Filter
from lofistream.lofi.labelling import target_variance
from lofistream.lofi.layer import Layer
from lofistream.lofi.layer_task import LayerTask
from lofistream.lofi.model import Intake, Model
from lofistream.lofi.whitening import standardizer
from lofistream.pipeline.folder import RunFolder
from lofistream.pipeline.forecast import WRITE_BACK, WRITE_LABELS, Forecast
from lofistream.pipeline.job import Job
from lofistream.pipeline.records import load_record, save_record
from lofistream.pipeline.stages import spectrum_name, stage_names
from lofistream.sums.spread import Spread


@dataclass(frozen=True)
class Fitting:
    job: Job
    forecast: Forecast
    inputs: dict[str, dict[str, Any]]
    folder: RunFolder
    runner: Runner

    @cached_property
    def stages(self) -> list[str]:
        return stage_names(self.inputs)

    def model(self) -> Model:
        """Every part is read back from its record, so that the model scored is the one saved."""
        job, train = self.job, self._train()
        intake = self._stage(self.stages[0], "standardize", self._fit_intake, train)
        features, layers = Features(train, (intake.first_map,)), []
        for task in job.layers:
            stage = self.stages[task.index + 1]
            layers.append(
                self._stage(stage, f"layer {task.index}", self._fit_layer, task, features)
            )
            features = self._through(features, layers[-1], task.index)
        readout = None
        if job.readout:
            readout = self._stage(
                self.stages[-1], "readout", job.readout.fit, features, self.runner
            )
        return Model(intake, tuple(layers), readout)

    def _stage(self, stage: str, step: str, fit: Callable[..., Any], *arguments: Any) -> Any:
        with self.folder.claim(record := self.folder.record(stage)):
            if not record.exists():
                save_record(record, fit(*arguments))
            elif step in self.forecast.steps:
                self.runner.progress.note(f"{step}: kept from the last run")
                self.runner.progress.skip(self.forecast.steps[step][1].estimate.seconds)
        return load_record(record, allow_code=True, code_folder=self.job.folder)

    def _train(self) -> Source:
        """Generated labels that cost as much as a pass are computed once, and stored."""
        train = self.job.train()
        if not (self.job.costly_labels and self._needs_rows(0)):
            return train
        with self.folder.claim(path := self.folder.store(self.stages[0], "labels")):
            if not path.exists():
                labels = Features(train.only("y"))
                write_once(labels, WRITE_LABELS, self.runner, path, "labels", "generating labels")
        return Zip(train.only("x"), *open_arrays(str(path), {"y": "y"}))

    def _fit_intake(self, train: Source) -> Intake:
        pipeline, shape, labels = self.job.pipeline, train.fields["x"].shape, self.job.labels
        first: FeatureMap = Cast(pipeline.precision)
        if pipeline.data.standardize:
            features = Features(train.only("x"))
            (columns,) = run_once(features, Pass((Spread(),)), self.runner, "standardizing")
            first = standardizer(columns, shape, pipeline.precision)
        variance = target_variance(train, labels, self.runner)
        return Intake(pipeline.data.x, shape, first, labels, variance, self.job.schema)

    def _fit_layer(self, task: LayerTask, features: Features) -> Layer:
        before, stage = self.stages[task.index : task.index + 2]

        def remember(solve: Callable[[], Filter]) -> Filter:
            """Saved apart where another run may use it, or a long refinement comes after it."""
            if not (self.folder.shared or task.settings.refine):
                return solve()
            return self._stage(spectrum_name(before, self.inputs[f"layer{task.index}"]), "", solve)

        with self.folder.claim(store := self.folder.store(stage, "projected")):
            return task.fit(features, self.runner, store, remember)

    def _needs_rows(self, first: int) -> bool:
        """Whether anything from the stage `first` on has yet to be computed."""
        fitted = all(self.folder.record(stage).exists() for stage in self.stages[first:])
        return not fitted or self.job.pipeline.keep_features

    def _through(self, features: Features, layer: Layer, index: int) -> Features:
        """The layer's output, read from its stores wherever anything later will need them."""
        needed = self._needs_rows(index + 2)
        stored = {"projected": layer.projection is not None, "lifted": self.forecast.lifted[index]}
        for name, maps in layer.stages().items():
            features = features.then(*maps)
            if needed and stored.get(name):
                path = self.folder.store(self.stages[index + 1], name)
                features = self._stored(features, path, name, index)
        return features

    def _stored(self, features: Features, path: Path, name: str, index: int) -> Features:
        with self.folder.claim(path):
            if not path.exists():
                step = f"layer {index}: writing the {name} features"
                write_once(features, WRITE_BACK, self.runner, path, "features", step, stage=name)
        return Features(open_data(path))
