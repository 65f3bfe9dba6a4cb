"""A job: a pipeline joined to its data, and checked as far as the labels allow."""

from dataclasses import dataclass
from pathlib import Path

from lofistream.data.labels import Encoded, Labels
from lofistream.data.planted import TEST_START, Planted, PlantedRecipe
from lofistream.data.selection import Subset, Without
from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.features.affine import working_dtype
from lofistream.features.user_code import named_function
from lofistream.lofi.labelling import check_test_labels, read_labels
from lofistream.lofi.layer import LayerTask
from lofistream.lofi.model import check_row_shape
from lofistream.lofi.readout import ReadoutTask
from lofistream.pipeline.settings import Pipeline
from lofistream.sums.rows import BadRows

_LONGEST_SKETCH_SCAN = 10**7


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline  # resolved
    folder: Path  # where the user's own code is looked for
    sources: dict[str, Source]  # "train" and perhaps "test", with their labels as stored
    stored_rows: dict[str, int]  # before any were dropped
    labels: Labels
    layers: tuple[LayerTask, ...]
    readout: ReadoutTask | None

    def train(self) -> Source:
        """The training rows, with encoded labels."""
        source, wanted = self.sources["train"], self.pipeline.data.rows
        if wanted and wanted > source.rows:
            raise InputError(
                f"data.rows is {wanted:,}, but there are {source.rows:,} training rows. Lower it."
            )
        if wanted and wanted < source.rows:
            source = Subset(source, wanted, self.pipeline.stream_seed("rows", "subset"))
        return Encoded(source, self.labels)

    def test(self) -> Source | None:
        scored = "test" in self.sources and self.readout
        return Encoded(self.sources["test"], self.labels) if scored else None


def open_sources(pipeline: Pipeline) -> dict[str, Source]:
    """Reads metadata only."""
    data = pipeline.data
    if data.test_rows and (data.test or not isinstance(data.train, PlantedRecipe)):
        raise InputError(
            "data.test_rows asks a generator for fresh rows, so it needs a recipe as data.train "
            "and no data.test. Remove it (--set data.test_rows=)."
        )
    sources: dict[str, Source] = {}
    for role, location in (
        ("train", data.train),
        ("test", data.train if data.test_rows else data.test),
    ):
        if isinstance(location, PlantedRecipe):
            seeds = pipeline.stream_seed("teacher"), pipeline.stream_seed("rows")
            rows = data.test_rows or location.rows, TEST_START
            sources[role] = Planted(
                location, *seeds, *(rows if role == "test" else (location.rows,))
            )
        elif location is not None:
            sources[role] = open_data(location, data.x, data.y, absent=data.absent)
    if "test" in sources:
        shapes = (sources[role].fields["x"].shape for role in ("test", "train"))
        check_row_shape(next(shapes), next(shapes), "The test set")
    return sources


def drop_bad_rows(source: Source, name: str, runner: Runner) -> Source:
    """`source` without the rows that hold NaN or infinity in one array."""
    if source.fields[name].dtype.kind != "f":
        return source
    work = Pass((BadRows(name),), check_values=False)
    (bad,) = run_once(
        Features(source.only(name)), work, runner, step=f"scanning {name} for bad rows"
    )
    if len(bad) == source.rows:
        raise InputError(
            f"Every row of {name} holds NaN or infinity, so none is left. Clean the data."
        )
    return Without(source, bad) if len(bad) else source


def make_job(
    pipeline: Pipeline,
    folder: Path,
    sources: dict[str, Source],
    runner: Runner,
    *,
    sketch: bool = False,
) -> Job:
    """Scans the labels, but no x. A `sketch`, for planning, takes long float labels on trust."""
    data, stored_rows = pipeline.data, {role: source.rows for role, source in sources.items()}
    generated, y = isinstance(data.train, PlantedRecipe), sources["train"].fields["y"]
    scan = not (sketch and y.dtype.kind == "f" and stored_rows["train"] > _LONGEST_SKETCH_SCAN)
    if scan and data.bad_rows == "drop":
        sources = {role: drop_bad_rows(source, "y", runner) for role, source in sources.items()}
    if generated and data.task in ("auto", data.train.task) and not data.positive:
        labels = Labels((), (-1.0, 1.0) if data.train.task == "classification" else ())
    elif scan:
        labels = read_labels(sources["train"], data.task, data.positive, runner)
    else:
        labels = Labels(y.shape)
    if scan and data.test is not None:
        check_test_labels(sources["test"], labels, runner)
    if labels.outputs > 1 and any(layer.rank is not None for layer in pipeline.layers):
        raise InputError(
            f"A filter needs two classes or one numeric label, but y has {labels.outputs:,} "
            + (
                "classes. List some in data.positive, against the rest."
                if labels.classes
                else "columns."
            )
            + ("" if labels.classes else " Fit one at a time.")
        )

    precision = working_dtype(sources["train"].fields["x"].dtype, pipeline.precision).name
    pipeline = pipeline.resolved(labels.task, precision, generated=generated)

    layers = tuple(
        LayerTask(
            index,
            settings,
            pipeline.solver,
            named_function(settings.weights, folder),
            named_function(settings.activation, folder),
            pipeline.stream_seed("lift", index),
            pipeline.stream_seed("solver", index),
        )
        for index, settings in enumerate(pipeline.layers)
    )
    readout = ReadoutTask(pipeline.readout, labels, pipeline.stream_seed("solver", "readout"))
    return Job(
        pipeline,
        folder,
        sources,
        stored_rows,
        labels,
        layers,
        readout if pipeline.readout.kind != "none" else None,
    )
