"""Fitting a job's stages in order, and reusing those that an earlier run finished."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lofistream.data.places import entries, remove
from lofistream.data.source import Source, Zip
from lofistream.data.stores import finished_mark, open_arrays
from lofistream.data.trees import content_digest
from lofistream.data.writing import discard
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once, write_once
from lofistream.errors import Damaged, InputError, some_of
from lofistream.features.affine import Cast
from lofistream.features.base import FeatureMap
from lofistream.lofi.labelling import target_variance
from lofistream.lofi.layers.filter import Filter
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.models.model import Model
from lofistream.lofi.rank.rehearsal import Rehearsed
from lofistream.lofi.rank.vetting import is_tested
from lofistream.lofi.whitening import standardizer
from lofistream.multiindex.model import with_recovery
from lofistream.pipeline.fitting.planned import WRITE_BACK, WRITE_LABELS
from lofistream.pipeline.folders.folder import RunFolder
from lofistream.pipeline.folders.records import load_record, save_record
from lofistream.pipeline.folders.stages import interim_name, spectrum_name, stage_names
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.job import Job
from lofistream.sums.spread import Spread

_MOST_REPAIRS = 2  # of one store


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

    def _place(self, layer: int) -> int:
        """Of a layer among the stages."""
        return list(self.inputs).index(f"layer{layer}")

    def _stages_at(self, layer: int) -> tuple[str, str]:
        """The stage before a layer, and its own."""
        place = self._place(layer)
        return self.stages[place - 1], self.stages[place]

    def model(self) -> Model:
        """Whatever of ours turns out to be damaged is made again."""
        repairs: Counter[Path] = Counter()
        while True:
            try:
                return self._model()
            except Damaged as damage:
                ours = [*entries(self.folder.models), *entries(self.folder.features)]
                store = next((s for s in ours if f"{damage.location}/".startswith(f"{s}/")), None)
                if store is None or repairs[store] == _MOST_REPAIRS:
                    raise
                self.runner.progress.note(f"{store} is damaged; making it again")
                repairs[store] += 1
                with self.folder.claim(store):
                    discard(store)

    def _model(self) -> Model:
        """Every part is read back from its record, so that the model scored is the one saved."""
        job, train = self.job, self._train()
        intake = self._stage(
            self.stages[0], None, "standardize", fit_intake, job, train, self.runner
        )
        features, layers = Features(train, (intake.first_map,)), []
        inputs, recovery = [], None
        if estimator := job.estimator:
            before, stage = self.stages[:2]
            rows = self.folder.store(stage, "rows")
            fitting = (estimator.fit, features, self.runner, rows)
            recovery = self._stage(stage, before, "estimator", *fitting)
            features = features.then(*recovery.maps)
        vetting = job.vetting(train, intake, self.runner, keep=self._keep_rehearsed)
        for task in job.layers:
            inputs.append(features)
            before, stage = self._stages_at(task.index)
            step = f"layer {task.index}"
            how = (task, features, self.runner, partial(self._fit_layer, features))
            layers.append(self._stage(stage, before, step, vetting.fit, *how))
            features = self._through(features, layers[-1], task.index)
        readout, correction = None, None
        if correcting := job.correction:
            before, stage = self.stages[-3:-1]
            first, fit = correcting.first, correcting.fit
            arguments = (inputs[first], layers, self.runner)
            correction = self._stage(stage, before, "correction", fit, *arguments)
            layers = list(correction.applied(layers))
            features = inputs[first].then(*(m for layer in layers[first:] for m in layer.maps))
        if job.readout:
            before, stage = self.stages[-2:]
            readout = self._stage(stage, before, "readout", job.readout.fit, features, self.runner)
        return with_recovery(Model(intake, tuple(layers), readout, correction=correction), recovery)

    def _stage(
        self, stage: str, before: str | None, step: str, fit: Callable[..., Any], *arguments: Any
    ) -> Any:
        """A stage that is made again can differ within the tolerance, or by a sign. So work is
        kept only if it `follows` the very record that is now `before` it."""
        follows = before and self._content(before)
        with self.folder.claim(record := self.folder.record(stage)):
            if not _holds(record, follows):
                if step:
                    self.runner.progress.enter(step)
                discard(record)
                with self.runner.checkpoints.stage(
                    saved := self.folder.checkpoints / f"{stage}-{follows}"
                ):
                    fitted = fit(*arguments)
                self._refuse_changed_data(saved)
                save_record(record, fitted, follows)
                del fitted
                remove(saved)
            elif step in self.forecast.steps:
                self.runner.progress.note(f"{step}: kept from the last run")
                self.runner.progress.skip(self.forecast.steps[step][1].estimate.seconds)
        return load_record(record, allow_code=True, code_folder=self.job.folder)

    def _refuse_changed_data(self, checkpoints: Path) -> None:
        """What was made from it goes, or it would pass for sound once the data is put back."""
        train, began = self.job.train(), self.inputs["intake"]["the training data"]
        # A store that cannot be listed has a new fingerprint every time.
        if (
            train.locations()
            and began != (now := train.fingerprint())
            and now == train.fingerprint()
        ):
            remove(checkpoints)
            for store in entries(self.folder.features):
                if store.name.startswith(tuple(self.stages)):
                    discard(store)
            raise InputError(
                f"The training data, {some_of(train.locations())}, changed during the run. "
                "Run the command again once nothing writes to it."
            )

    def _content(self, stage: str) -> str | None:
        return finished_mark(self.folder.record(stage)).get("content")

    def _train(self) -> Source:
        """Generated labels that cost as much as a pass are computed once, and stored."""
        train = self.job.train()
        if not (self.job.costly_labels and self._needs_rows(0)):
            return train
        with self.folder.claim(path := self.folder.store(self.stages[0], "labels")):
            if not _holds(path, None):
                self.runner.progress.enter("labels")
                labels = Features(train.only("y"))
                write_once(labels, WRITE_LABELS, self.runner, path, "labels", "generating labels")
        return Zip(train.only("x"), *open_arrays(str(path), {"y": "y"}))

    def _fit_layer(self, features: Features, task: LayerTask) -> Layer:
        """`task` is the job's, at the rank that was chosen."""
        before, stage = self._stages_at(task.index)
        asked = self.job.layers[task.index]

        def remember(solve: Callable[[], Filter]) -> Filter:
            """Saved apart where another run may use it."""
            if not self.folder.shared or asked.settings.rank == "auto":
                return solve()
            spectrum = spectrum_name(before, self.inputs[f"layer{task.index}"])
            return self._stage(spectrum, before, "", solve)

        def fit() -> Layer:
            with self.folder.claim(store := self.folder.store(stage, "projected")):
                return task.fit(features, self.runner, store, remember)

        if not is_tested(asked):
            return fit()
        return self._stage(interim_name(stage, "untested", task.settings.rank), before, "", fit)

    def _keep_rehearsed(self, index: int, fit: Callable[[], Rehearsed]) -> Rehearsed:
        before, stage = self._stages_at(index)
        before = interim_name(before, "rehearsed") if index else before
        return self._stage(interim_name(stage, "rehearsed"), before, "", fit)

    def _needs_rows(self, first: int) -> bool:
        """Whether anything from the stage `first` on has yet to be computed."""
        chain = list(zip([None, *self.stages], self.stages, strict=False))[first:]
        fitted = all(_holds(self.folder.record(s), b and self._content(b)) for b, s in chain)
        return not fitted or self.job.pipeline.keep_features

    def _through(self, features: Features, layer: Layer, index: int) -> Features:
        """The layer's output, read from its stores wherever anything later will need them."""
        needed, stage = self._needs_rows(self._place(index) + 1), self.stages[self._place(index)]
        stored = {"projected": layer.projection is not None, "lifted": self.forecast.lifted[index]}
        for name, maps in layer.stages().items():
            features = features.then(*maps)
            if needed and stored.get(name):
                # The projected features are written before their layer has a record.
                early = name == "projected"
                follows = content_digest(layer.projection) if early else self._content(stage)
                with self.folder.claim(path := self.folder.store(stage, name)):
                    if not _holds(path, follows):
                        self.runner.progress.enter(f"layer {index} write-back")
                        step = f"layer {index}: writing the {name} features"
                        facts = {"stage": name, "follows": follows}
                        write_once(
                            features, WRITE_BACK, self.runner, path, "features", step, **facts
                        )
                features = Features(open_data(str(path)))
        return features


def fit_intake(job: Job, train: Source, runner: Runner) -> Intake:
    pipeline, shape, labels = job.pipeline, train.fields["x"].shape, job.labels
    first: FeatureMap = Cast(pipeline.precision)
    if pipeline.data.standardize:
        features = Features(train.only("x"))
        (columns,) = run_once(features, Pass((Spread(),)), runner, "standardizing")
        first = standardizer(columns, shape, pipeline.precision)
    variance = target_variance(train, labels, runner)
    return Intake(pipeline.data.x, shape, first, labels, variance, job.schema)


def _holds(store: Path, follows: str | None) -> bool:
    mark = finished_mark(store)
    return bool(mark) and mark.get("follows") == follows
