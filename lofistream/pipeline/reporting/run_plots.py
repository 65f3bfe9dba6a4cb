"""Each plot of a run. One that does not apply, or whose rows are gone, raises an InputError."""

from contextlib import suppress

import numpy as np

from lofistream.diagnostics.emerging.prediction import MOST_CONTRASTS
from lofistream.diagnostics.findings import Findings
from lofistream.diagnostics.pictures import is_image
from lofistream.errors import InputError, some_of
from lofistream.lofi.layers.significance import Significance
from lofistream.multiindex.model import RecoveredModel
from lofistream.pipeline.figures import emergence, images, spectra, training
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.reporting.run import ReportedRun
from lofistream.pipeline.reporting.settings import ReportSettings

_SHOWN_DIRECTIONS, _SHOWN_LINEAR = 6, 2
_ESTIMATED = "The bulk is estimated by Lanczos quadrature, which blurs a narrow peak at zero."


def filter_layers(run: ReportedRun) -> list[int]:
    return [index for index, facts in enumerate(run.layers) if facts.get("eigenvalues")]


def spectrum(run: ReportedRun, layer: int | None, rows: int | None = None) -> Plot:
    """Of a subset of `rows`; or else the fit's own eigenvalues, before those of the survey."""
    index, kept, tested = _chosen(run, layer), None, None
    if rows is None:
        found, tested = run.survey().spectra[index], significance(run, index)
        kept = np.array(run.layers[index]["eigenvalues"])
    else:
        found = run.spectrum(index, ReportSettings.parse({"spectra": [rows]}, "rows").spectra[0])
    plot = spectra.spectrum_plot(found, kept, tested, two_sided=_by_size(run, index))
    notes = [_ESTIMATED] * (found.attrs["method"] != "exact")
    if rows is None and found.attrs["rows"] < (whole := run.result.get("train", {}).get("rows", 0)):
        notes.append(f"A subset's bulk is wider than that of all {whole:,} rows: see --all-rows.")
    return plot.noting(*notes)


def significance(run: ReportedRun, index: int) -> Significance | None:
    with suppress(InputError):
        return run.significance()[index]
    return None


def eigenvalues(run: ReportedRun, layer: int | None) -> Plot:
    if layer is None and (facts := run.result.get("estimator", {})).get("eigenvalues"):
        return spectra.eigenvalue_plot(facts, "Estimator", None, by_size=facts["kind"] == "phd")
    index = _chosen(run, layer)
    return spectra.eigenvalue_plot(
        run.layers[index], f"Layer {index}", significance(run, index), by_size=_by_size(run, index)
    )


def rank_choice(run: ReportedRun, layer: int | None) -> Plot:
    if "rank_losses" not in (facts := run.layers[index := _chosen(run, layer)]):
        raise InputError(f'Layer {index} did not choose its rank. Fit it with rank = "auto".')
    return spectra.rank_plot(facts, f"Layer {index}")


def needed_rows(run: ReportedRun, layer: int | None) -> Plot:
    index, measured = _chosen(run, layer), None
    if run.settings.emergence:
        with suppress(InputError):  # the plot of overlaps says why
            measured = run.refits(index)
    return emergence.emergence_plot(_predicted(run, index), measured)


def overlap(run: ReportedRun, layer: int | None) -> Plot:
    measured = run.refits(index := _chosen(run, layer))
    plot = emergence.overlap_plot(_predicted(run, index), measured)
    return plot.noting(f"Means of {measured.attrs['draws']} subsets, with their standard errors.")


def decay(run: ReportedRun) -> Plot:
    found = run.survey().decay
    rows, draws = found.attrs["rows"], found.attrs["draws"]
    return emergence.decay_plot(found).noting(
        f"From {draws:,} random directions and {rows:,} rows."
    )


def filters(run: ReportedRun) -> Plot:
    found = run.filters()
    return images.filters_plot(found).noting(
        f"Eigenvectors of C over {found.patches:,} patches of the images themselves, one colour at "
        "a time. Red is positive."
    )


def activation_maps(run: ReportedRun) -> Plot:
    plot = images.activation_plot(run.activations())
    return plot.noting("One filtered channel, before pooling. Each row has one scale, about 0.")


def importance(run: ReportedRun) -> Plot:
    found, intake = run.importance(), run.model.intake
    if is_image(intake.shape):
        plot = images.pixel_plot(found)
    else:
        plot = images.importance_plot(found, feature_names(run))
    return plot.noting(f"The mean of |∂g/∂x| on {found.rows:,} rows, weighted by |λ|.")


def directions(run: ReportedRun) -> Plot:
    """Those of the first filter: as images, or by the names of their largest entries."""
    (vectors, titles), shape = input_directions(run), run.model.intake.shape
    if is_image(shape):
        return images.directions_plot(vectors.T.reshape(-1, *shape), titles)
    return images.top_features_plot(vectors, titles, feature_names(run))


def input_directions(run: ReportedRun) -> tuple[np.ndarray, list[str]]:
    """[feature, direction] among the standardised columns of x, and a title for each."""
    model = run.model
    linear = vectors = None
    if isinstance(model, RecoveredModel):
        vectors = model.recovery.basis
    elif model.layers and model.layers[0].after_filter is None:
        linear, vectors = model.layers[0].linear, model.layers[0].vectors
    if vectors is None:
        raise InputError("This model does not begin with a filter of whole rows.")
    linear = vectors[:, :0] if linear is None else linear[:, :_SHOWN_LINEAR]
    vectors = vectors[:, : _SHOWN_DIRECTIONS - linear.shape[1]]
    if not linear.size + vectors.size:
        raise InputError("The first filter kept no direction.")
    titles = (
        ["linear"] if linear.shape[1] == 1 else [f"lin. {i + 1}" for i in range(linear.shape[1])]
    )
    return np.hstack([linear, vectors]), titles + [f"v{i + 1}" for i in range(vectors.shape[1])]


def feature_names(run: ReportedRun) -> list[str]:
    intake = run.model.intake
    return intake.schema.features or [f"x[{i}]" for i in range(int(np.prod(intake.shape)))]


def trajectory(run: ReportedRun) -> Plot:
    if not has_trajectory(run):
        raise InputError("This run has no estimator that records its overlap as it goes.")
    theory = run.result.get("theory", {}).get("estimator", {})
    return training.trajectory_plot(run.result["estimator"], theory)


def has_trajectory(run: ReportedRun) -> bool:
    history = run.result.get("estimator", {}).get("history", {})
    return any(history.get(key) for key in ("overlap", "estimated_overlap"))


def correction(run: ReportedRun) -> Plot:
    if not run.result.get("correction", {}).get("held_rows"):
        raise InputError("This run has no backward correction with held-out rows.")
    return training.correction_plot(run.result["correction"])


def _by_size(run: ReportedRun, index: int) -> bool:
    return (run.result or run.run)["settings"]["layers"][index]["order"] == "magnitude"


def _chosen(run: ReportedRun, layer: int | None) -> int:
    """By default, the first filter."""
    if not (known := filter_layers(run)):
        raise InputError("No finished layer of this run has eigenvectors.")
    if layer is not None and layer not in known:
        raise InputError(
            f"Layer {layer} has no eigenvectors. Choose from {some_of(map(str, known))}."
        )
    return known[0] if layer is None else layer


def _predicted(run: ReportedRun, index: int) -> Findings:
    if index not in (found := run.survey().emergence):
        raise InputError(
            f"Emergence is predicted for labels of at most {MOST_CONTRASTS} classes or columns."
        )
    return found[index]
