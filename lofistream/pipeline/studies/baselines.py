"""A pipeline beside its baselines: test scores and training times, at any numbers of rows."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lofistream.arrays.tile import placeholder
from lofistream.data.places import remove, remove_if_empty
from lofistream.data.stores import finished_mark
from lofistream.diagnostics.findings import Findings, along
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.base import trace_maps
from lofistream.features.lift import RandomLift
from lofistream.lofi.layers.geometry import geometry_of
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.models.model import Model
from lofistream.lofi.settings import CONVOLUTION_KEYS, LayerSettings
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.lofi.training.task import TrainingTask
from lofistream.naming import digest
from lofistream.pipeline.fitting.inputs import stage_inputs
from lofistream.pipeline.fitting.planned import forecast
from lofistream.pipeline.fitting.saved import fit_intake
from lofistream.pipeline.folders.folder import CHECKPOINTS, RunFolder
from lofistream.pipeline.folders.records import load_record, save_record
from lofistream.pipeline.job import Job
from lofistream.pipeline.run import run_job
from lofistream.pipeline.settings import Pipeline

METHODS = ("LoFi", "ridge", "random features", "layer-wise GD", "SGD")
TWINS = {"layer-wise GD": "vanishing", "SGD": "random"}  # how their weights start
_CURVE_POINTS = 8
_POOLING_KEYS = {"filter_pool", "filter_pooling", "normalize"}
_LIFT_KEYS = {"lift", "degree", "width", "activation", "bias", "rows", "whiten", "flatten"}
Entry = dict[str, Any]  # of the table: scores, "seconds", a "note", and for SGD a "curve"


@dataclass(frozen=True)
class Comparison:
    """Finished entries are kept in `folder`, and unfinished ones resume there."""

    job: Job
    runner: Runner
    folder: Path
    run: RunFolder | None = None  # where the job itself has been fitted already
    sgd: Mapping[str, Any] = field(default_factory=dict)  # settings other than the defaults
    layerwise: Mapping[str, Any] = field(default_factory=dict)

    def table(self, methods: Sequence[str] = METHODS, rows: Sequence[int] = ()) -> Findings:
        """A method that does not apply to the pipeline has NaN, and a note that says why."""
        job = self.job
        if not job.test():
            raise InputError(
                "Baselines are compared by their predictions for test rows. "
                + " ".join(
                    job.doubts if self.run and job.doubts else ["Give data.test and a readout."]
                )
            )
        sizes = sorted(set(rows)) or [self._own_rows]
        if sizes[-1] > (most := job.sources["train"].rows):
            raise InputError(f"rows has {sizes[-1]:,}, but there are {most:,} training rows.")
        for origin, asked in (("sgd", self.sgd), ("layerwise", self.layerwise)):
            own = {key: value for key, value in asked.items() if key != "scale"}
            TrainingSettings.parse({"steps": 10**12, "rate": 1, **own}, origin)
        entries = [[self._entry(method, size) for size in sizes] for method in methods]
        scores = ["mse", *["error"] * bool(job.labels.classes)]
        table = {
            key: [[entry.get(key, blank) for entry in row] for row in entries]
            for key, blank in dict.fromkeys(
                [*scores, "seconds", "search_seconds"], math.nan
            ).items()
        }
        notes = [[entry.get("note", "") for entry in row] for row in entries]
        variables = along("learner", learner=methods) | along("rows", rows=sizes)
        variables |= along("learner", "rows", **table, note=notes)
        if "SGD" in methods:
            variables |= _curves(entries[methods.index("SGD")], [*scores, "seconds", "step"])
        return Findings(variables, {"test_rows": job.sources["test"].rows})

    @property
    def _own_rows(self) -> int:
        return self.job.pipeline.data.rows or self.job.sources["train"].rows

    def _entry(self, method: str, rows: int) -> Entry:
        job = self.job
        if rows != self._own_rows:
            job = _changed(job, data=job.pipeline.data.model_copy(update={"rows": rows}))
        elif method == "LoFi" and self.run:
            return _run_entry(self.run)
        self.runner.progress.note(f"{method}, on {rows:,} rows")
        if method == "LoFi":
            return self._fit(job)
        try:
            if method == "ridge":
                return self._fit(_baseline(job, [], "ridge"))
            if not any(layer.lifts for layer in job.pipeline.layers):
                raise InputError("The pipeline has no lift, so there is no network to copy.")
            if method == "random features":
                kind = "logistic" if job.pipeline.readout.kind == "logistic" else "ridge"
                return self._fit(_baseline(job, _unfiltered(job.pipeline.layers), kind))
            return self._train(job, method)
        except InputError as error:
            return {"note": str(error)}

    def _name(self, job: Job, inputs: dict[str, Any], *more: Any) -> str:
        return digest(inputs, job.sources["test"].fingerprint(), *more)

    def _fit(self, job: Job) -> Entry:
        resources, inputs = self.runner.resources, stage_inputs(job, job.train().fingerprint())
        folder = RunFolder(self.folder / f"run-{self._name(job, inputs)}")
        try:
            if not folder.read("result.json"):
                run_job(
                    job, forecast(job, resources), inputs, folder, self.runner, time.monotonic()
                )
        finally:
            self.runner.resources = resources
        return _run_entry(folder)

    def _train(self, job: Job, method: str) -> Entry:
        layerwise, asked = method != "SGD", {"seed": job.pipeline.seed, "start": TWINS[method]}
        asked |= self.layerwise if layerwise else self.sgd
        train, test, layers = job.train(), job.test(), _shapes(job)
        if isinstance(batch := asked.get("batch"), int):
            asked["batch"] = min(batch, train.rows)
        name = self._name(job, stage_inputs(job, train.fingerprint()), repr(asked))
        record, saved = self.folder / f"descent-{name}.zarr", self.folder / CHECKPOINTS / name
        assert test

        def compute(runner: Runner) -> Entry:
            started = time.monotonic()
            model = Model(fit_intake(job, train, runner), layers, None)
            standardizing = time.monotonic() - started
            task = TrainingTask.of(model, train.rows, asked, "layerwise" if layerwise else "sgd")
            if not layerwise:
                steps = task.settings.steps
                task = task.with_snapshots(
                    np.geomspace(1 + steps // 100, steps, _CURVE_POINTS).round()
                )
            with runner.checkpoints.stage(saved):
                trained = task.fit(train, runner, lambda model: model.evaluate(test, runner))
            facts, scores = trained.result["training"], trained.evaluate(test, runner)
            curve = [
                {**seen, "step": step, "seconds": standardizing + facts["snapshot_seconds"][step]}
                for step, seen in trained.snapshots.items()
            ]
            note = f"{facts['steps']:,} steps" + (
                " a layer" if layerwise else f" at rate {facts['rate']:.2g}"
            )
            times = {
                "seconds": standardizing + facts["seconds"],
                "search_seconds": facts["search_seconds"],
            }
            return {**scores, **times, "curve": curve, "note": note}

        if not finished_mark(record):
            save_record(record, self.runner.drive(compute))
            remove(saved)
            remove_if_empty(saved.parent)
        return load_record(record, allow_code=False)


def fit_seconds(folder: RunFolder) -> float:
    """Of the fit alone, if the finished run measured its steps."""
    steps = folder.read("run.json").get("measured", {})
    seconds = sum(step["seconds"] for name, step in steps.items() if name not in ("test", "truth"))
    return seconds or folder.read("result.json")["seconds"]


def _run_entry(folder: RunFolder) -> Entry:
    result = folder.read("result.json")
    times = {"seconds": fit_seconds(folder), "search_seconds": 0.0}
    return {**result["test"], **times, "note": " ".join(result["warnings"])}


def _curves(entries: list[Entry], keys: list[str]) -> dict[str, Any]:
    curves = [entry.get("curve", ()) for entry in entries]
    values = np.full((len(keys), len(curves), max(map(len, curves))), np.nan)
    for index, curve in enumerate(curves):
        values[:, index, : len(curve)] = [[point[key] for point in curve] for key in keys]
    return along("rows", "snapshot", **{f"curve_{k}": v for k, v in zip(keys, values, strict=True)})


def _changed(job: Job, **settings: Any) -> Job:
    settings |= {"keep_features": False, "precision": job.asked_precision}
    return job.with_settings(job.pipeline.model_copy(update=settings))


def _baseline(job: Job, layers: list[LayerSettings], readout: str) -> Job:
    """It chooses its own penalty: the pipeline's was meant for other features."""
    plain = Pipeline.parse({"data": job.pipeline.data, "readout": {"kind": readout}}, "")
    changes = {"layers": layers, "correction": plain.correction, "readout": plain.readout}
    return _changed(job, estimator=None, **changes)


def _unfiltered(layers: Sequence[LayerSettings]) -> list[LayerSettings]:
    """A layer that only filters hands any pooling on to the next."""
    kept, carried = [], dict[str, Any]()
    for layer in layers:
        pooling = layer.model_dump(include=_POOLING_KEYS, exclude_defaults=True)
        if carried and (pooling or layer.flatten):
            break
        carried |= pooling
        if layer.lifts:
            own = layer.model_dump(include={*_LIFT_KEYS, *CONVOLUTION_KEYS})
            kept.append(LayerSettings(**own, **carried))
            carried = {}
    if carried:
        raise InputError(
            "A filter that pools, with no lift of its own, has no random-feature form."
        )
    return kept


def _shapes(job: Job) -> tuple[Layer, ...]:
    """Layers with the pipeline's lifts and pooling, and no weights."""
    layers, x = [], job.train().fields["x"]
    for task in job.layers:
        settings, lift = task.settings, None
        if settings.lift in ("hermite", "kernel"):
            raise InputError(f'A lift of kind "{settings.lift}" has no weights to train.')
        if settings.width:
            bias = placeholder(settings.width) if settings.bias else None
            lift = RandomLift(placeholder(1, settings.width), bias, task.activation, 1.0)
        layer, geometry = Layer(None, None, (), 1.0, lift), geometry_of(settings, task.index, x)
        layers.append(geometry.placed(layer) if geometry else layer)
        x = trace_maps(layers[-1].maps, {"x": x})[0]["x"] if geometry else replace(x, shape=(1,))
    return tuple(layers)
