"""A pipeline's settings."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, StrictBool, StrictInt, model_validator

from lofistream.data.generators.base import Recipe
from lofistream.data.generators.recipes import recipe_type
from lofistream.data.reading import Files, Reading
from lofistream.lofi.correction.settings import CorrectionSettings
from lofistream.lofi.readouts.method import GRID
from lofistream.lofi.settings import LayerSettings, ReadoutSettings, SolverSettings
from lofistream.lofi.tensor_cores import Precision
from lofistream.multiindex.kinds import estimator_settings
from lofistream.naming import split_seed
from lofistream.settings import Count, Natural, Settings, as_input_error

MOST_LAYERS = 100


def _location(value: Any) -> str | Recipe | Files:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Recipe | Files):
        return value
    if isinstance(value, dict):
        return (Files if "source" in value else recipe_type(value)).model_validate(value)
    if isinstance(value, tuple) or hasattr(value, "sizes") or hasattr(value, "shape"):
        raise ValueError(
            "a pipeline reads files, so that it can resume. Write these rows first, with "
            'lofistream.ingest((x, y), "train.zarr"), or fit them with lofistream.LoFiClassifier.'
        )
    raise ValueError(f"needs a path, a recipe file or a recipe table, not {value!r}.")


Location = Annotated[Any, PlainValidator(_location)]


class DataSettings(Reading):
    train: Location
    """The training rows: a store, your own file or folder, or a recipe, as a file or an inline
    table. A path starts from the pipeline file's folder, and may be a URL."""
    test: Location | None = None
    """The rows to score on, given in the same way. By default, a recipe's own test part."""
    test_rows: Count | None = None
    """For a generator: score on this many fresh rows of the same teacher."""
    rows: Count | None = None
    """Train on a uniform random subset of this size. The subsets of one seed are nested."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of `train` to score on. It is drawn before `rows` are chosen."""
    stratify: bool = True
    """Hold out that share of each class, and leave every class a training row."""
    positive: list[StrictBool | StrictInt | float | str] = Field(default=[])
    """Set these classes against all the others, as a problem of two classes."""
    standardize: bool | None = None
    """Give each entry of x's last axis (a column, or a colour channel) mean 0 and variance 1. By
    default it is done, except to generated rows."""
    flip: bool = False
    """Also train on each image's mirror image."""
    bad_rows: Literal["error", "drop"] = "error"
    """`"drop"` leaves out rows with NaN or infinity and counts them, which takes one more pass. At
    most 1,000,000 can be dropped for each array."""

    @model_validator(mode="before")
    @classmethod
    def _single_positive(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("positive"), str | int | float):
            return {**values, "positive": [values["positive"]]}
        return values

    @model_validator(mode="after")
    def _one_test_set(self) -> Self:
        if self.test_fraction and self.test:
            raise ValueError("give test or test_fraction, not both (--set data.test= unsets one).")
        if self.test_fraction and isinstance(self.train, Recipe):
            raise ValueError("a generator makes fresh rows: give test_rows, not test_fraction.")
        return self

    @property
    def drops_rows(self) -> bool:
        return self.bad_rows == "drop" or self.files(self.train).missing == "drop"

    def files(self, location: Any) -> Files:
        """How to read `train` or `test`: this table's options come before a recipe's own."""
        own = self.model_dump(include=set(Reading.model_fields), exclude_defaults=True)
        files = location if isinstance(location, Files) else Files(source=str(location))
        files = files.model_copy(update=own)
        dropping = self.bad_rows == "drop" and files.missing == "error"
        return files.model_copy(update={"missing": "drop"}) if dropping else files


class Seeds(Settings):
    teacher: Natural | None = None
    """Of a generator's hidden directions."""
    rows: Natural | None = None
    """Of a generator's rows, and of every subset of rows that is drawn or held out."""
    lift: Natural | None = None
    """Of the random lifts."""
    solver: Natural | None = None
    """Of the solvers' start vectors, and of null labels."""


class Pipeline(Settings):
    """What to fit, as in a pipeline file. Relative paths start from the current folder."""

    seed: Natural = 0
    """The seed of everything random. It splits into the four streams of `[seeds]`."""
    seeds: Seeds = Seeds()
    """A table of seeds for single streams."""
    precision: Precision = "auto"
    """Of the products. Auto is float32, unless x is float64 or holds integers of 32 bits or more.
    On a GPU it may use tensor cores; `"tf32"` does wherever that is allowed."""
    preset: Literal["default", "paper"] = "default"
    """`"paper"` changes our defaults to those of the published runs: raw, uncentred weights, a
    penalty grid that is not scaled by the data, and backward correction from the label with no
    guard."""
    keep_features: bool = False
    """Keep each layer's features, as a store in the run folder."""
    data: DataSettings
    """The table that names the rows."""
    estimator: Annotated[Any, PlainValidator(estimator_settings)] | None = None
    """A table that puts a multi-index estimator before the layers."""
    layers: list[LayerSettings] = Field([], max_length=MOST_LAYERS)
    """A table for each layer, in order."""
    solver: SolverSettings = SolverSettings()
    """The table on how eigenvectors are found."""
    correction: CorrectionSettings = CorrectionSettings()
    """The table that turns on backward correction."""
    readout: ReadoutSettings = ReadoutSettings()
    """The table on the final, linear fit."""

    def __init__(self, **settings: Any) -> None:
        with as_input_error(""):
            super().__init__(**settings)

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        names = [layer.name for layer in self.layers if layer.name]
        if len(names) > len(set(names)):
            raise ValueError("two layers have the same name. Rename one.")
        if not (self.layers or self.estimator) and self.readout.kind == "none":
            raise ValueError("there is nothing to fit. Add [[layers]], or a readout.")
        if self.correction.rounds:
            self.correction.check(self.layers, self.readout)
            if self.keep_features:
                raise ValueError(
                    "keep_features would keep the features from before the correction. Remove it, "
                    "and write them with the fitted model's write_features."
                )
        return self

    @property
    def estimator_reads_out(self) -> bool:
        """Whether the estimator fits the readout, which then is no stage of its own."""
        return bool(self.estimator and self.estimator.own_readout and not self.layers)

    def stream_seed(self, stream: str, *index: str | int) -> int:
        own = getattr(self.seeds, stream)
        return split_seed(self.seed if own is None else own, stream, *index)

    def resolved(self, task: str, precision: str, *, generated: bool) -> Self:
        """With every default that depends on the data, or on the preset, filled in."""
        paper = self.preset == "paper"
        layers = []
        for layer in self.layers:
            changes: dict[str, Any] = {}
            if layer.weights == "auto":
                changes["weights"] = "raw" if paper or task == "classification" else "tanh"
            if paper and "center" not in layer.model_fields_set:
                changes["center"] = False
            layers.append(layer.model_copy(update=changes))
        readout = self.readout
        if self.estimator and not layers and "kind" not in readout.model_fields_set:
            readout = readout.model_copy(update={"kind": self.estimator.default_readout})
        if paper and readout.penalty == "gcv":
            readout = readout.model_copy(update={"penalty": GRID.tolist()})
        correction = self.correction
        if paper:
            asked = correction.model_dump(exclude_unset=True)
            correction = correction.model_copy(update={"signal": "label", "guard": False} | asked)
        standardize = not generated if self.data.standardize is None else self.data.standardize
        seeds = {name: self.seed if own is None else own for name, own in self.seeds}
        return self.model_copy(
            update={
                "seeds": Seeds(**seeds),
                "precision": precision,
                "data": self.data.model_copy(update={"task": task, "standardize": standardize}),
                "layers": layers,
                "correction": correction,
                "readout": readout,
            }
        )
