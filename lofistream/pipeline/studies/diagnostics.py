"""The public diagnostics. docs/methods/diagnostics.md has their methods and their limits.

`model` is a fitted model or estimator, or a run's folder. `data` is a store or a file, an xarray
Dataset, or a pair (x, y); a folder needs none, and then gives the run's own rows. Further keywords
are `seed`, `allow_code`, and those of `Execution` (`client=`, `cluster=`, `memory=`).
"""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import xarray
from pydantic import Field

from lofistream.data.labels import Encoded
from lofistream.data.places import reaching_stores
from lofistream.data.writing import output_path
from lofistream.diagnostics.emerging.prediction import MOST_DIRECTIONS, predict_emergence
from lofistream.diagnostics.emerging.refits import measure_emergence
from lofistream.diagnostics.exponent import find_exponent, layer_exponent
from lofistream.diagnostics.findings import Findings
from lofistream.diagnostics.higher_degrees import MOST_DEGREE, measure_decay
from lofistream.diagnostics.spectra import layer_spectrum
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.errors import InputError, LofiWarning
from lofistream.features.affine import Cast, working_dtype
from lofistream.lofi.labelling import read_labels
from lofistream.lofi.models.model import Model
from lofistream.pipeline.folders.folder import is_run_folder
from lofistream.pipeline.studies.opened import opened, parse_options
from lofistream.settings import Count, Settings

Several = Annotated[Count, Field(ge=2)]


class _Asked(Settings):
    """The ranges of the calls' own keywords. Defaults are in their signatures."""

    layer: int | None = None
    rows: Several | None = None
    method: Literal["auto", "exact", "quadrature"] = "auto"
    steps: Annotated[Several, Field(le=1024)] = 2
    probes: Annotated[Count, Field(le=256)] = 1
    directions: Annotated[Count, Field(le=MOST_DIRECTIONS)] = 1
    draws: Annotated[Several, Field(le=4096)] = 2
    sizes: Annotated[list[Several], Field(min_length=1)] | None = None
    earlier: Literal["fixed", "refit"] = "fixed"
    degree: Annotated[Count, Field(le=8)] = 1
    level: float = Field(0.05, ge=0.001, le=0.5)


def _checked(caller: str, **given: Any) -> dict[str, Any]:
    return _Asked.parse(given, caller).model_dump(include=set(given))


def spectrum(
    model: Any,
    data: Any = None,
    *,
    layer: int | None = None,
    rows: int | None = None,
    method: str = "auto",
    steps: int = 64,
    probes: int = 8,
    **options: Any,
) -> xarray.Dataset:
    """All eigenvalues of a layer's operator, as eigenvalue[node] and count[node]; see `histogram`.

    layer: counted from 0; by default the first that has a filter.
    rows: use a random subset. Subsets of one `seed` are nested.
    method: "exact", or "quadrature" with `steps` products of `probes` random vectors.
    """
    asked = _checked("spectrum", layer=layer, rows=rows, method=method, steps=steps, probes=probes)
    return _examined(layer_spectrum, model, data, options, asked).dataset()


def emergence(
    model: Any,
    data: Any = None,
    *,
    layer: int | None = None,
    directions: int = 6,
    draws: int = 128,
    **options: Any,
) -> xarray.Dataset:
    """How many rows each of a layer's leading `directions` needs, predicted without a refit.

    predicted_rows is where its overlap[direction, n] reaches ½, from `draws` draws of the noise.
    published_rows is the paper's estimate, from the effective_dimension.
    """
    asked = _checked("emergence", layer=layer, directions=directions, draws=draws)
    return _examined(predict_emergence, model, data, options, asked).dataset()


def measured_emergence(
    model: Any,
    data: Any = None,
    *,
    layer: int | None = None,
    directions: int = 6,
    sizes: Iterable[int] | None = None,
    draws: int = 10,
    earlier: str = "fixed",
    **options: Any,
) -> xarray.Dataset:
    """Overlap and held-out feature correlation with the fit on all rows, from refits on subsets.

    sizes, draws: of the subsets; by default powers of two, until all directions have emerged.
    earlier: whether the filters before this layer's stay "fixed", or are "refit" too.
    """
    sizes = list(sizes) if isinstance(sizes, Iterable) else sizes
    given = {"directions": directions, "sizes": sizes, "draws": draws, "earlier": earlier}
    asked = _checked("measured_emergence", layer=layer, **given)
    return _examined(measure_emergence, model, data, options, asked).dataset()


def decay(
    model: Any,
    data: Any = None,
    *,
    rows: int | None = None,
    degree: int = 4,
    draws: int = 256,
    **options: Any,
) -> xarray.Dataset:
    """The squared correlation of the label with random ridge polynomials of each degree, less its
    floor, for the input and each layer's output. A folder gives its test rows, if it has any."""
    asked = _checked("decay", rows=rows, degree=degree, draws=draws)
    if asked["degree"] > MOST_DEGREE:
        raise InputError(f"decay: degree is {degree}; the limit is {MOST_DEGREE}. Lower it.")
    return _examined(measure_decay, model, data, options, asked, "test").dataset()


def information_exponent(
    representation: Any,
    data: Any = None,
    *,
    layer: int = -1,
    stage: str = "filtered",
    degree: int = 4,
    level: float = 0.05,
    **options: Any,
) -> xarray.Dataset:
    """The lowest q up to `degree` at which E[y H_q(h)] clears its noise: the attribute `exponent`.

    `representation` is data whose x is h. Or it is a model, and h is that `stage` of its `layer`
    on `data`, which must be rows that it was not fitted on; a folder gives its test rows.
    `level` bounds the chance of an answer that is too low.
    """
    asked = _checked("information_exponent", layer=layer, degree=degree, level=level)
    if not _is_model(representation):
        if data is not None:
            raise InputError("Give a representation and its labels together, as a pair (h, y).")
        return _concluded(_exponent_of_data(representation, options, asked), asked)
    asked["stage"] = stage
    return _concluded(
        _examined(layer_exponent, representation, data, options, asked, "test"), asked
    )


def _examined(
    find: Callable[..., Findings],
    model: Any,
    data: Any,
    options: dict[str, Any],
    asked: dict[str, Any],
    own: Literal["train", "test"] = "train",
) -> Findings:
    with opened(model, data, options) as given:
        subject = given.subject(own)
        if (rows := asked.get("rows") or 0) > (total := subject.source.rows):
            raise InputError(f"rows is {rows:,}, but there are only {total:,}. Lower it.")
        return given.examine(find, subject, **asked)


@reaching_stores()
def _exponent_of_data(data: Any, options: dict[str, Any], asked: dict[str, Any]) -> Findings:
    (common, execution), source = parse_options(options), open_data(data)
    with execution.runner(source.device) as runner:
        labels = read_labels(source, "auto", (), runner)
        cast = Cast(working_dtype(source.fields["x"].dtype).name)
        features = Features(Encoded(source, labels), (cast,))
        return find_exponent(features, labels, runner, asked["degree"], asked["level"], common.seed)


def _concluded(found: Findings, asked: dict[str, Any]) -> xarray.Dataset:
    if not found.attrs["exponent"] and (tested := len(found["degree"])) < asked["degree"]:
        text = (
            f"No degree up to {tested} clears its noise, and degree {tested + 1} has too many "
            "products to test. Give a narrower representation, or more rows."
        )
        warnings.warn(text, LofiWarning, stacklevel=3)
    return found.dataset()


@reaching_stores()
def _is_model(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return is_run_folder(output_path(os.fspath(given)))
    return isinstance(getattr(given, "model_", given), Model)
