"""The numbers of a sweep that are worth showing, and their names in plots."""

import xarray

from lofistream.errors import InputError, suggest

LEADING = 3
_TITLES = {
    "test.mse": "test MSE / Var y",
    "test.mse_raw": "test MSE",
    "test.error": "test error",
    "train.mse": "training MSE / Var y",
    "overlap.canonical": "overlap (canonical)",
    "overlap.pearson": "overlap (Pearson)",
    "estimator.overlap": "overlap",
    "estimator.overlaps": "overlap of each direction",
    "history.overlap": "overlap so far",
    "estimator.alignment": "neurons' squared cosine with U",
    "estimator.spike": "the spike's squared cosine with U",
    "eigenvalues": f"leading {LEADING} |eigenvalues|",
}
SCORES = ("test.error", "test.mse", "train.mse")


def default_quantities(results: xarray.Dataset) -> list[str]:
    """The first overlap, the best measure of error, and the first eigenvalues."""
    choices = (
        ("estimator.overlap", ".overlap.canonical", ".overlap.subspace"),
        SCORES,
        (".eigenvalues",),
    )
    measured = [str(name) for name in results if not str(name).startswith("theory.")]
    found = ([name for end in ends for name in measured if name.endswith(end)] for ends in choices)
    return [names[0] for names in found if names] or ["seconds"]


def check_quantity(results: xarray.Dataset, name: str, setting: str, fix: str = "") -> None:
    if name not in results.data_vars or results[name].dtype == object:
        raise InputError(
            f"{setting}: no point has a number {name!r}. {suggest(name, results.data_vars)}{fix}"
        )


def quantity_title(name: str) -> str:
    title = next((text for end, text in _TITLES.items() if name.endswith(end)), name)
    if title == name:
        return name.replace("estimator.move.", "mean move along ")
    layer = f"layer {name.split('.')[1]}: " if name.startswith("layers.") else ""
    kind = "spectral " * ("spectral_" in name) + "theory's " * name.startswith("theory.")
    return layer + kind + title


def best_of(means: xarray.DataArray) -> xarray.DataArray:
    """The lowest of an error or a time, and the highest of anything else, with its coordinates."""
    if not means.ndim:
        return means
    return means.isel(means.argmin(...) if is_cost(str(means.name)) else means.argmax(...))


def is_cost(name: str) -> bool:
    return name.endswith(("error", "mse", "mse_raw", "loss", "seconds"))


def extremes_text(means: xarray.DataArray, where: str) -> str:
    name, best = str(means.name), float(best_of(means))
    ends = (
        ("Lowest", "highest", means.max()) if is_cost(name) else ("Highest", "lowest", means.min())
    )
    other = quantity_text(name, float(ends[2]))
    return f"{ends[0]}, {quantity_text(name, best)}, at {where}; the {ends[1]} is {other}."


def quantity_text(name: str, value: float) -> str:
    return f"{value:.2%}" if name == "test.error" else f"{value:.3g}"
