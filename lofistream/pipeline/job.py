"""A job: a pipeline joined to its data, and checked as far as the labels allow."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from lofistream.data.generators.base import Generated, Recipe
from lofistream.data.labels import Encoded, Labels, may_be_amounts
from lofistream.data.reading import Files
from lofistream.data.schema import Schema, lookalikes, row_numbers
from lofistream.data.selection import Mirrored, Subset
from lofistream.data.source import Source
from lofistream.data.stores import origin_of
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import check_like, open_path
from lofistream.engine.passes import Features
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.affine import working_dtype
from lofistream.features.base import FeatureMap
from lofistream.lofi.correction.task import CorrectionTask
from lofistream.lofi.labelling import check_test_labels, read_labels
from lofistream.lofi.layers.task import LayerTask, Learner
from lofistream.lofi.models.intake import Intake
from lofistream.lofi.rank.rehearsal import Rehearsal
from lofistream.lofi.rank.vetting import Vetting
from lofistream.lofi.readouts.task import ReadoutTask
from lofistream.lofi.tensor_cores import Precision, tensor_core_rule
from lofistream.multiindex.estimator import EstimatorTask, Setup, hidden_basis
from lofistream.multiindex.truth import known_link
from lofistream.pipeline.cleaning import clean_labels
from lofistream.pipeline.generate import check_apart, recipe_source, truth
from lofistream.pipeline.settings import Pipeline
from lofistream.pipeline.splitting import held_out_whole, split_rows, training_schema
from lofistream.user_code import named_function

_LONGEST_SKETCH_SCAN, _AUTO_TERMS = 10**7, 4096
_MANY_VALUES = 5 * 10**7  # of generated x: a few tenths of a second


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline  # resolved
    folder: Path  # where the user's own code is looked for
    sources: dict[str, Source]  # "train" and perhaps "test", with their labels as stored
    stored_rows: dict[str, int]  # before any were dropped
    labels: Labels
    layers: tuple[LayerTask, ...] = ()
    readout: ReadoutTask | None = None
    estimator_readout: ReadoutTask | None = None  # in its place, if the estimator fits it
    asked_precision: Precision = "auto"  # before it was resolved
    schema: Schema = field(default_factory=Schema)
    notes: tuple[str, ...] = ()  # on how the files were read
    doubts: tuple[str, ...] = ()  # about the data, to be given as warnings

    def with_settings(self, pipeline: Pipeline) -> "Job":
        """The job of a pipeline that has this one's data."""
        train = pipeline.data.train
        precision = working_dtype(self.sources["train"].fields["x"].dtype, pipeline.precision).name
        asked = pipeline.precision
        rule = tensor_core_rule(asked, pipeline.solver.tolerance)
        generated = isinstance(train, Recipe) or bool(_origin(train))
        pipeline = pipeline.resolved(self.labels.task, precision, generated=generated)
        pipeline = _within_polynomial(pipeline, self.labels)
        copies = 1 + pipeline.data.flip
        layers = tuple(
            LayerTask(
                index,
                settings,
                pipeline.solver,
                named_function(settings.weights, self.folder),
                named_function(settings.activation, self.folder),
                pipeline.stream_seed("lift", index),
                pipeline.stream_seed("solver", index),
                pipeline.stream_seed("rows", "held out"),
                rule,
                self.labels,
                after_kernel=index > 0 and pipeline.layers[index - 1].lift == "kernel",
                copies=copies,
                learning=_learning,
            )
            for index, settings in enumerate(pipeline.layers)
        )
        readout = None
        if pipeline.readout.kind != "none":
            seed = pipeline.stream_seed("solver", "readout")
            readout = ReadoutTask(pipeline.readout, self.labels, seed, rule, copies)
        own = pipeline.estimator_reads_out
        return replace(
            self,
            pipeline=pipeline,
            layers=layers,
            readout=None if own else readout,
            estimator_readout=readout if own else None,
            asked_precision=asked,
        )

    @property
    def correction(self) -> CorrectionTask | None:
        pipeline = self.pipeline
        if not (pipeline.correction.rounds and self.readout):
            return None
        seeds = [pipeline.stream_seed(each, "correction") for each in ("lift", "solver", "rows")]
        center = pipeline.layers[-1].center
        settings, first = pipeline.correction, pipeline.correction.first_filter(pipeline.layers)
        return CorrectionTask(settings, first, pipeline.solver, self.readout, center, *seeds)

    @property
    def estimator(self) -> EstimatorTask | None:
        """Joined to what is known of how the data was made."""
        pipeline, data, source = self.pipeline, self.pipeline.data, self.sources["train"]
        if not pipeline.estimator:
            return None
        own = not data.positive and (data.x, data.y) == ("x", "y")
        store = data.train if isinstance(data.train, str) else None
        link = known_link(source, store) if own else None
        known = (link, cache(lambda: hidden_basis(self.truth())))
        how = (pipeline.stream_seed, pipeline.solver, self.estimator_readout, self.folder)
        generated = bool(link) or isinstance(source, Generated)
        setup = Setup(self.labels, *how, *known, 1 + data.flip, generated, gaussian=bool(link))
        return pipeline.estimator.task(setup)

    def vetting(self, train: Source, intake: Intake, runner: Runner, **how: Any) -> Vetting:
        """An estimator before the layers has seen the labels, so a rehearsal fits it again too.

        `how` is for `Rehearsal`.
        """
        estimator, first = self.estimator, (intake.first_map,)

        def begin(rows: Source) -> tuple[FeatureMap, ...]:
            if not estimator:
                return first
            with runner.checkpoints.within("estimator"):
                return (*first, *estimator.fit(Features(rows, first), runner, None).maps)

        return Vetting(Rehearsal(self.layers, train, begin, **how), fitted_input=bool(estimator))

    @property
    def costly_labels(self) -> bool:
        """Whether they are stored. A filter sums them several times, and each draws x again."""
        source = self.sources["train"]
        if not isinstance(source, Generated):
            return False
        pipeline = self.pipeline
        filters = not pipeline.estimator and any(each.rank is not None for each in pipeline.layers)
        many = source.rows * source.fields["x"].width >= _MANY_VALUES
        return source.costly_labels or (filters and many)

    def truth(self) -> Any:
        """What the training labels were made from, if they were generated."""
        data, source = self.pipeline.data, self.sources["train"]
        if isinstance(source, Generated):
            return source.truth()
        known = (data.x, data.y) == ("x", "y") and _origin(data.train)
        return truth(data.train) if known else None

    def train(self) -> Source:
        """The training rows, with encoded labels: always one source, whose label sums are kept."""
        return self._train

    @cached_property
    def _train(self) -> Source:
        source, wanted = self.sources["train"], self.pipeline.data.rows
        if wanted and wanted > source.rows:
            raise InputError(
                f"data.rows is {wanted:,}, but there are {source.rows:,} training rows. Lower it."
            )
        if wanted and wanted < source.rows:
            source = Subset(source, wanted, self.pipeline.stream_seed("rows", "subset"))
        if self.pipeline.data.flip:
            source = Mirrored(source)
        return Encoded(source, self.labels)

    def test(self) -> Source | None:
        scored = "test" in self.sources and (self.readout or self.estimator_readout)
        return Encoded(self.sources["test"], self.labels) if scored else None

    def unseen(self) -> Source | None:
        """Labelled rows that no fit uses."""
        test = self.sources.get("test")
        if test is None or _same_rows(self.sources["train"], test):
            return None
        return Encoded(test, self.labels)


def _within_polynomial(pipeline: Pipeline, labels: Labels) -> Pipeline:
    """A rank of "auto" right before a polynomial readout must leave it few enough terms."""
    if not pipeline.layers or pipeline.readout.kind != "polynomial":
        return pipeline
    *earlier, last = pipeline.layers
    if last.rank != "auto" or last.lifts or last.solve_rank:
        return pipeline
    degree, linear = pipeline.readout.degree, last.linear * labels.outputs
    fitting = (k for k in range(2, 257) if math.comb(k + linear + degree, degree) <= _AUTO_TERMS)
    last = last.model_copy(update={"solve_rank": max(fitting, default=1)})
    return pipeline.model_copy(update={"layers": [*earlier, last]})


def _learning(*how: Any) -> Learner:
    from lofistream.multiindex.eigenvectors.weight_learning import (
        Learning,
    )  # SciPy's solvers are slow to import

    return Learning.for_filter(*how)


def open_sources(
    pipeline: Pipeline,
    folder: Path,
    runner: Runner | Execution | None = None,
    checkpoints: Path | None = None,
) -> dict[str, Source]:
    """Reads metadata only, except that a table's rows may have to be counted."""
    data = pipeline.data
    if data.test_rows and not (data.test or isinstance(data.train, Recipe)):
        raise InputError(
            "data.test_rows asks a generator for fresh rows, but data.train is a store. Give "
            "data.test, or remove it (--set data.test_rows=)."
        )
    sources: dict[str, Source] = {}
    origins = []
    own_test = isinstance(data.train, Files) and data.train.has_test and not data.test_fraction
    for role, location in (
        ("train", data.train),
        ("test", data.test or ((data.test_rows or own_test) and data.train)),
    ):
        if isinstance(location, Recipe):
            test_rows = (data.test_rows or location.count) if role == "test" else None
            sources[role] = generated = recipe_source(pipeline, location, folder, test_rows)
            origins.append(generated.origin())
        elif location:
            like: dict[str, Any] = {}
            if train := sources.get("train"):
                like = {"like": train.schema, "shape": train.fields["x"].shape}
            sources[role] = open_path(data.files(location), runner, checkpoints, role=role, **like)
            origins.append(_origin(location))
    if "test" in sources:
        train = sources["train"]
        check_like(sources["test"], train.schema, train.fields["x"].shape, "The test set")
        if all(origins):
            check_apart(*origins)
    return sources


def _origin(location: Any) -> dict[str, Any]:
    return origin_of(location) if location and isinstance(location, str) else {}


def make_job(
    pipeline: Pipeline,
    folder: Path,
    sources: dict[str, Source],
    runner: Runner,
    *,
    sketch: bool = False,
) -> Job:
    """Scans the labels, but no x. A `sketch`, for planning, takes long float labels on trust."""
    data, schema = pipeline.data, sources["train"].schema
    stored_rows = {role: source.rows + source.dropped for role, source in sources.items()}
    notes = tuple(f"{role}: {note}" for role, source in sources.items() for note in source.notes)
    generated, y = isinstance(data.train, Recipe), sources["train"].fields["y"]
    amounts = y.dtype.kind == "f" and not sources["train"].whole_labels
    scan = not (sketch and amounts and stored_rows["train"] > _LONGEST_SKETCH_SCAN)
    if scan:
        sources = {r: clean_labels(s, runner, drop=data.drops_rows) for r, s in sources.items()}
    labels = Labels(y.shape, data.train.classes if generated else ())
    declared = generated and data.task in ("auto", labels.task) and not data.positive
    doubts = row_numbers(schema)
    if scan and not declared:
        task = schema.task if data.task == "auto" and not data.positive else data.task
        labels = read_labels(sources["train"], task, data.positive, runner)
        doubts += _amounts_as_classes(labels) if task == "auto" and not data.positive else []
    if scan and "test" in sources and not (generated and data.test is None):
        check_test_labels(sources["test"], labels, runner)
    notes += tuple(lookalikes(labels.classes, "The label"))
    if not sketch and "test" in sources and _same_rows(sources["train"], sources["test"]):
        doubts.append(
            "The test rows are the training rows, so the test scores are too good. Give other "
            "rows as data.test, or use data.test_fraction."
        )
    if data.test_fraction:
        seed, strata = pipeline.stream_seed("rows", "test fraction"), labels.classes * data.stratify
        parts = split_rows(sources["train"], data.test_fraction, seed, strata, runner)
        sources, schema = {**parts}, training_schema(schema, parts["train"])
        held = sources["test"].rows
        stored_rows = {"train": stored_rows["train"] - held, "test": held}
        if labels.classes and not data.stratify:
            doubts += held_out_whole(labels.classes, parts["train"], runner)
    job = Job(pipeline, folder, sources, stored_rows, labels, schema=schema, notes=notes)
    return replace(job, doubts=tuple(doubts)).with_settings(pipeline)


def _amounts_as_classes(labels: Labels) -> list[str]:
    values, count = labels.classes, len(labels.classes)
    if not may_be_amounts(values):
        return []
    return [
        f"The labels are whole numbers from {values[0]} to {values[-1]}, and were taken as {count} "
        'classes. Set data.task to "regression" if they are amounts, or to "classification".'
    ]


def _same_rows(train: Source, test: Source) -> bool:
    in_one_place = train.locations() and train.locations() == test.locations()
    return bool(in_one_place) and train.only("x").fingerprint() == test.only("x").fingerprint()
