"""Fitting a job's stages in order, and reusing those that an earlier run finished."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once, write_once
from lofistream.features.affine import Cast
from lofistream.features.base import FeatureMap
from lofistream.lofi.layer import Layer
from lofistream.lofi.model import Intake, Model
from lofistream.lofi.whitening import standardizer
from lofistream.pipeline.folder import RunFolder
from lofistream.pipeline.forecast import WRITE_BACK, Forecast
from lofistream.pipeline.job import Job
from lofistream.pipeline.records import load_record, save_record
from lofistream.sums.spread import Spread


@dataclass(frozen=True)
class Fitting:
    job: Job
    train: Source
    label_variance: float
    forecast: Forecast
    stages: list[str]
    folder: RunFolder
    runner: Runner

    def model(self) -> Model:
        """Every part is read back from its record, so that the model scored is the one saved."""
        job, runner = self.job, self.runner
        intake = self._stage(0, "standardize", self._fit_intake)
        features, layers = Features(self.train, (intake.first_map,)), []
        for task in job.layers:
            store = self.folder.store(self.stages[task.index + 1], "projected")
            layer = self._stage(
                task.index + 1, f"layer {task.index}", task.fit, features, runner, store
            )
            layers.append(layer)
            features = self._through(features, layer, task.index)
        readout = None
        if job.readout:
            readout = self._stage(-1, "readout", job.readout.fit, features, runner)
        return Model(intake, tuple(layers), readout)

    def _stage(self, index: int, step: str, fit: Callable[..., Any], *arguments: Any) -> Any:
        record = self.folder.record(self.stages[index])
        if not record.exists():
            save_record(record, fit(*arguments))
        elif step in self.forecast.steps:
            self.runner.progress.note(f"{step}: kept from the last run")
            self.runner.progress.skip(self.forecast.steps[step][1].estimate.seconds)
        return load_record(record, allow_code=True, code_folder=self.job.folder)

    def _fit_intake(self) -> Intake:
        pipeline, shape = self.job.pipeline, self.train.fields["x"].shape
        first: FeatureMap = Cast(pipeline.precision)
        if pipeline.data.standardize:
            features = Features(self.train.only("x"))
            (columns,) = run_once(features, Pass((Spread(),)), self.runner, "standardizing")
            first = standardizer(columns, shape, pipeline.precision)
        return Intake(pipeline.data.x, shape, first, self.job.labels, self.label_variance)

    def _through(self, features: Features, layer: Layer, index: int) -> Features:
        """The layer's output, read from its stores wherever anything later will need them."""
        unfitted = not all(self.folder.record(stage).exists() for stage in self.stages[index + 2 :])
        needed = unfitted or self.job.pipeline.keep_features
        stored = {"projected": layer.projection is not None, "lifted": self.forecast.lifted[index]}
        for name, maps in layer.stages().items():
            features = features.then(*maps)
            if needed and stored.get(name):
                path = self.folder.store(self.stages[index + 1], name)
                features = self._stored(features, path, name, index)
        return features

    def _stored(self, features: Features, path: Path, name: str, index: int) -> Features:
        if not path.exists():
            step = f"layer {index}: writing the {name} features"
            write_once(features, WRITE_BACK, self.runner, path, "features", step, stage=name)
        return Features(open_data(path))
