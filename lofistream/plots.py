"""The report's plots, one at a time. docs/report.md lists them.

Each takes the folder of a run or a sweep, and the keywords of `report`. It returns a matplotlib
figure that pyplot does not know of, whose `title` and `reading` are those on the page. What it
computes is kept in the folder, as for a report. On a sweep, a run's plots are of its best point.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lofistream.errors import InputError
from lofistream.pipeline.figures import usage
from lofistream.pipeline.figures.canvas import Plot
from lofistream.pipeline.reporting import comparing, run_plots
from lofistream.pipeline.reporting.run import ReportedRun
from lofistream.pipeline.reporting.writing import for_report

__all__ = [
    "activation_maps",
    "alignment",
    "baselines",
    "correction",
    "curves",
    "decay",
    "directions",
    "eigenvalues",
    "emergence",
    "filters",
    "heat_map",
    "importance",
    "memory",
    "overlap",
    "race",
    "rank_choice",
    "spectrum",
    "time",
    "trajectory",
]

Folder = str | Path


def spectrum(
    folder: Folder, layer: int | None = None, rows: int | None = None, **options: Any
) -> Plot:
    """Every eigenvalue of a layer's operator, with the noise edge; or those on some `rows`."""
    return _of_run(folder, options, run_plots.spectrum, layer, rows)


def eigenvalues(folder: Folder, layer: int | None = None, **options: Any) -> Plot:
    """The eigenvalues that a layer or an estimator kept, with the noise edge that each faces."""
    return _of_run(folder, options, run_plots.eigenvalues, layer)


def rank_choice(folder: Folder, layer: int | None = None, **options: Any) -> Plot:
    """The loss at each rank that rank = "auto" tried."""
    return _of_run(folder, options, run_plots.rank_choice, layer)


def emergence(folder: Folder, layer: int | None = None, **options: Any) -> Plot:
    """The rows that each direction needs; with emergence=True, also as measured."""
    return _of_run(folder, options, run_plots.needed_rows, layer)


def overlap(folder: Folder, layer: int | None = None, **options: Any) -> Plot:
    """Overlap against n, from refits on subsets, beside the prediction."""
    return _of_run(folder, options, run_plots.overlap, layer)


def decay(folder: Folder, **options: Any) -> Plot:
    """The label's squared correlation with random polynomials, by degree, at each depth."""
    return _of_run(folder, options, run_plots.decay)


def filters(folder: Folder, **options: Any) -> Plot:
    """The leading eigenvectors of the images' patches, a row for each colour."""
    return _of_run(folder, options, run_plots.filters)


def activation_maps(folder: Folder, **options: Any) -> Plot:
    """One filtered channel at each depth, for a few images. `feature=` says which."""
    return _of_run(folder, options, run_plots.activation_maps)


def directions(folder: Folder, **options: Any) -> Plot:
    """The first filter's directions: as images, or as the top features by name."""
    return _of_run(folder, options, run_plots.directions)


def importance(folder: Folder, **options: Any) -> Plot:
    """How much each pixel or column moves the features of the dense filters."""
    return _of_run(folder, options, run_plots.importance)


def trajectory(folder: Folder, **options: Any) -> Plot:
    """A multi-index estimator's overlap at each iteration, beside its theory."""
    return _of_run(folder, options, run_plots.trajectory)


def correction(folder: Folder, **options: Any) -> Plot:
    """The held-out loss after each round of backward correction."""
    return _of_run(folder, options, run_plots.correction)


def baselines(folder: Folder, **options: Any) -> Plot:
    """The test score beside those of the baselines; for a sweep over n, against n."""
    with for_report(folder, **options) as found:
        return comparing.baselines(found) if isinstance(found, ReportedRun) else found.baselines()


def race(folder: Folder, **options: Any) -> Plot:
    """SGD's test score against its training time, beside the fit's."""
    return _of_run(folder, options, comparing.race)


def alignment(
    folder: Folder, method: str = "layer-wise GD", measure: str | None = None, **options: Any
) -> Plot:
    """How the features of a twin trained by "layer-wise GD" or "SGD" come to follow LoFi's."""
    return _of_run(folder, options, comparing.alignment, method, measure)


def time(folder: Folder, **options: Any) -> Plot:
    """Each step's time beside its plan; for a sweep, summed over the points."""
    with for_report(folder, **options) as found:
        return usage.time_plot(found.steps)


def memory(folder: Folder, **options: Any) -> Plot:
    """Each step's peak memory beside its plan."""
    return _of_run(folder, options, lambda run: usage.memory_plot(run.steps))


def heat_map(
    folder: Folder,
    quantity: str | None = None,
    x: str | None = None,
    y: str | None = None,
    **options: Any,
) -> Plot:
    """A sweep's score, or another `quantity`, over two axes: its first two ranks unless named."""
    return _of_sweep(folder, options, lambda sweep: sweep.heat_map(quantity, x, y))


def curves(folder: Folder, quantity: str | None = None, panel: Any = None, **options: Any) -> Plot:
    """One `quantity` of a sweep, beside any theory. `panel` is a label of its axis of columns."""
    return _of_sweep(folder, options, lambda sweep: sweep.curve(quantity, panel))


def _of_run(
    folder: Folder, options: dict[str, Any], plot: Callable[..., Plot], *asked: Any
) -> Plot:
    with for_report(folder, **options) as found:
        return plot(found if isinstance(found, ReportedRun) else found.point(found.best), *asked)


def _of_sweep(folder: Folder, options: dict[str, Any], plot: Callable[[Any], Plot]) -> Plot:
    with for_report(folder, **options) as found:
        if isinstance(found, ReportedRun):
            raise InputError(
                f"{found.folder.path} is a single run. This plot needs a sweep's folder."
            )
        return plot(found)


def __dir__() -> list[str]:
    return __all__
