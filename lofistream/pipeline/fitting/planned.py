"""A job's steps, planned from shapes alone: the passes that fitting makes, with placeholders."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from lofistream.arrays.device import array_bytes
from lofistream.arrays.tile import placeholder, row_bytes
from lofistream.data.generators.base import Generated
from lofistream.data.sink import planned_store
from lofistream.data.source import Source, Zip
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Estimate, Plan
from lofistream.engine.planner import plan_passes
from lofistream.engine.resources import Resources
from lofistream.errors import BudgetError
from lofistream.features.affine import Cast, Standardize
from lofistream.features.base import FeatureMap, trace_maps
from lofistream.lofi.layers.layer import Layer
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.outputs import planned_scores, scoring
from lofistream.lofi.rank.rehearsal import Rehearsal
from lofistream.lofi.rank.vetting import Vetting, is_tested, plan_noise, widest
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.pipeline.forecast import Forecast
from lofistream.pipeline.job import Job
from lofistream.sums.spread import Spread

WRITE_BACK, WRITE_LABELS = Pass(writes=("x", "y")), Pass(writes=("y",))
_WIDEST_STORED = 2**14  # unless it is asked for
_MODEL_RATE = 1e8  # bytes a second at which parameters are drawn, hashed, saved and read back
_THEORY_SECONDS = 0.3  # for an estimator's limits
_SOLVERS_BYTES = 40 * 10**6  # SciPy's optimisers and special functions, and a link's tables
_CACHE_MARGIN = 1.02  # for parameters that are a little larger than their placeholders


def forecast(job: Job, resources: Resources) -> Forecast:
    """Raises if a rank is too high or a step cannot fit, before any of x is read."""
    return _Planning(job, replace(resources, ceilings={}, libraries=_library_bytes(job))).forecast()


def _library_bytes(job: Job) -> int:
    learns = job.pipeline.estimator or any(task.weights == "learned" for task in job.layers)
    return max(each.libraries for each in job.sources.values()) + _SOLVERS_BYTES * bool(learns)


class _Planning:
    def __init__(self, job: Job, resources: Resources) -> None:
        self._job, self._estimator, train = job, job.estimator, job.train()
        self._steps: dict[str, tuple[str, Plan]] = {}
        self._first = first = _planned_intake(job)
        x = first.fields(train.fields)["x"]
        begin = self._begin = (first, *(self._estimator.planned(x) if self._estimator else ()))
        self._vetting = Vetting(
            Rehearsal(job.layers, train, lambda _: begin), bool(self._estimator)
        )
        self._tasks: list[LayerTask] = []  # with "auto" at its highest rank
        self._layers: list[Layer] = []
        self._maps: tuple[FeatureMap, ...] = begin
        for asked in job.layers:
            self._tasks.append(task := widest(asked, features := Features(train, self._maps)))
            self._layers.append(task.planned(features.fields["x"], train.rows))
            self._maps += self._layers[-1].maps
        self._resources = resources.holding(self._model_bytes())

    def forecast(self) -> Forecast:
        job, resources, train = self._job, self._resources, self._intake()
        if self._estimator:
            with _naming("estimator"):
                self._steps |= self._estimator.plan(Features(train, (self._first,)), resources)
        with _naming("rehearsal"):
            self._steps |= self._vetting.rehearsal_plans(resources)
        inputs, lifted = [Features(train, self._begin)], []
        for task, layer in zip(self._tasks, self._layers, strict=True):
            with _naming(name := f"layer {task.index}"):
                features = self._layer(name, task, layer, inputs[-1])
            lifted.append(_stores_lifted(job, task.index, features, resources))
            if lifted[-1]:
                features = _stored(features, self._pass(f"{name} write-back", features, WRITE_BACK))
            inputs.append(features)
        features, maps = inputs[-1], self._maps
        if correction := job.correction:
            uncorrected = inputs[correction.first]
            with _naming("correction"):
                self._steps["correction"] = correction.plan(uncorrected, self._layers, resources)
            features = correction.planned_output(uncorrected, self._layers)
        if job.readout:
            expansion = job.readout.planned_expansion(features.fields["x"])
            features, maps = features.then(*expansion), maps + expansion
            with _naming("readout"):
                self._steps["readout"] = self._readout(job.readout, features)
        if test := job.test():
            scores = planned_scores(features.fields["x"], job.labels)
            work = scoring(job.labels, logistic=job.pipeline.readout.kind == "logistic")
            self._pass("test", Features(test, (*maps, scores)), work)
        self._add_label_scan()
        planned = Forecast(self._steps, tuple(lifted), resources, self._other_seconds())
        ceilings = {pool: int(_CACHE_MARGIN * peak) for pool, peak in planned.total.peaks.items()}
        return replace(planned, resources=replace(resources, ceilings=ceilings))

    def _model_bytes(self) -> int:
        """The client holds every map, and each filter's float64 eigenvectors beside its basis."""
        job, held = self._job, array_bytes(self._maps)
        for task, layer in zip(self._tasks, self._layers, strict=True):
            held += (4 if task.settings.refine else 2) * array_bytes(layer.projection)
        held *= 1 + any(map(self._vetting.rehearses, job.layers))
        return held + (job.correction.held_bytes(self._layers) if job.correction else 0)

    def _add_label_scan(self) -> None:
        """It is no step of its own. A generator has to draw its rows for it."""
        if self._steps and not self._job.costly_labels:
            labels, work = Features(self._job.train().only("y")), Pass((Spread("y"),))
            with _naming("labels"):
                scan = plan_passes(labels, [(work, 1)], self._resources).estimate
            name, (route, plan) = next(iter(self._steps.items()))
            drawing = scan.seconds * isinstance(self._job.sources["train"], Generated)
            estimate = plan.estimate + Estimate(seconds=drawing, **scan.peaks)
            self._steps[name] = route, replace(plan, estimate=estimate)

    def _other_seconds(self) -> float:
        theory = self._estimator and isinstance(self._job.sources["train"], Generated)
        return array_bytes(self._maps) / _MODEL_RATE + _THEORY_SECONDS * bool(theory)

    def _pass(self, name: str, features: Features, work: Pass) -> Plan:
        with _naming(name):
            self._steps[name] = "", plan_passes(features, [(work, 1)], self._resources)
        return self._steps[name][1]

    def _intake(self) -> Source:
        """The training rows, as the later steps read them."""
        job, train = self._job, self._job.train()
        if job.costly_labels:
            labels = Features(train.only("y"))
            stored = _stored(labels, self._pass("labels", labels, WRITE_LABELS), WRITE_LABELS)
            train = Zip(train.only("x"), stored.source)
        if job.pipeline.data.standardize:
            self._pass("standardize", Features(train.only("x")), Pass((Spread(),)))
        return train

    def _layer(self, name: str, task: LayerTask, layer: Layer, features: Features) -> Features:
        """Its output."""
        steps, resources = self._steps, self._resources
        if learner := task.learner(features.fields["x"]):
            steps[f"{name} weights"] = "", learner.plan(features, resources)
        if task.reads_rows:
            route, plan = task.plan(features, resources)
            steps[name] = route.name if route else "", plan
        if is_tested(self._job.layers[task.index]):
            steps[f"{name} noise"] = "", plan_noise(task, features, resources)
        for stage, maps in layer.stages().items():
            features = features.then(*maps)
            if stage == "projected":
                features = _stored(features, plan) if layer.projection else features
                steps |= task.infinite.steps(layer, features, resources)
        return features

    def _readout(self, task: ReadoutTask, features: Features) -> tuple[str, Plan]:
        """With room to be redone in float64, which only its sums can tell that it needs."""
        chosen = task.plan(features, self._resources)
        estimate = chosen.plan.estimate
        with suppress(BudgetError):
            again = task.plan(features, self._resources, np.dtype(np.float64)).plan.estimate
            estimate += Estimate(**again.peaks)
        return chosen.name, replace(chosen.plan, estimate=estimate)


def _planned_intake(job: Job) -> FeatureMap:
    width, precision = job.sources["train"].fields["x"].width, job.pipeline.precision
    if job.pipeline.data.standardize:
        return Standardize(placeholder(width), placeholder(width), precision)
    return Cast(precision)


def _stores_lifted(job: Job, index: int, lifted: Features, resources: Resources) -> bool:
    """Whether the wide features are stored, or lifted again from narrow ones in each pass."""
    settings, size = job.layers[index].settings, row_bytes(lifted.fields)
    if not settings.lifts or settings.store != "auto":
        return settings.lifts and settings.store == "lifted"
    if settings.lift in ("hermite", "conv") or lifted.fields["x"].width > _WIDEST_STORED:
        return False
    if job.pipeline.keep_features and settings.rank is None:
        return True  # the layer would otherwise leave no store
    cache = resources.workers * (resources.device_memory or resources.worker_memory or 0)
    cache = cache or resources.memory
    if index == len(job.layers) - 1 or lifted.rows * size < 0.7 * cache:
        return False  # they are computed only once
    again = rates.row_seconds(trace_maps(lifted.maps, lifted.source.fields)[1], resources.device)
    again += lifted.source.near(resources.device).read_cost(lifted.source.chunk_rows).seconds
    return again > 1.25 * size / rates.WRITING  # reading in each pass, and a share of the writing


def _stored(features: Features, plan: Plan, work: Pass = WRITE_BACK) -> Features:
    assert plan.layout
    return Features(planned_store(work.written(features.fields), features.rows, plan.layout))


@contextmanager
def _naming(step: str) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        raise error.about(f"The {step} step" if " " not in step else step.capitalize()) from None
