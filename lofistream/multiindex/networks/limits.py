"""The theory that applies to a network's settings, by the keys of the numbers that it predicts."""

from contextlib import suppress
from typing import Any

import numpy as np

from lofistream.errors import InputError
from lofistream.multiindex.estimator import Setup
from lofistream.multiindex.networks.settings import NetworkSettings, SgdSettings
from lofistream.user_code import UserFunction


def ridge_limits(
    settings: NetworkSettings,
    setup: Setup,
    activation: str | UserFunction,
    dimension: int,
    rows: int,
) -> dict[str, Any]:
    """Where the penalty is chosen from several, the errors at the best of them."""
    from lofistream.lofi.readout import GRID
    from lofistream.multiindex.theory.random_features import random_features_error

    if not _predicts_ridge(settings, setup):
        return {}
    assert setup.readout
    asked, sizes = setup.readout.settings.penalty, (rows, settings.width, dimension)
    model: dict[str, Any] = dict(zip(("rows", "width", "dimension"), sizes, strict=True))
    with suppress(InputError):  # a rank too high for quadrature
        choices = [
            random_features_error(setup.link, activation=activation, penalty=float(each), **model)
            for each in (GRID if asked == "gcv" else np.atleast_1d(asked))
        ]
        best = min(choices, key=lambda errors: errors.test)
        return {"test.mse": best.test / best.variance, "train.mse": best.train / best.variance}
    return {}


def training_limits(
    settings: SgdSettings, setup: Setup, activation: str | UserFunction, dimension: int
) -> dict[str, Any]:
    """Nothing where no theory is known, as for many steps off the sphere."""
    steps, limits = settings.step_count, {}
    correlates = settings.loss == "correlation" or steps == 1
    one_sweep = steps <= settings.batches * settings.repeats
    fresh = one_sweep and settings.repeats == 1
    model = {
        "rate": settings.rate,
        "activation": activation,
        "second_layer": settings.second_values,
    }
    with suppress(InputError):  # a rank too high for quadrature, or too long a run to follow
        if not (setup.link and correlates):
            return {}
        if settings.sphere and (fresh or (one_sweep and settings.batch == 1)):
            limits |= _on_sphere(settings, setup, dimension, model)
        elif not settings.sphere and settings.center and steps <= 2:
            limits |= _first_steps(settings, setup, dimension, model, reuse=not fresh)
    return limits


def coordinates(values: np.ndarray) -> dict[str, float]:
    """As numbers with names, which a sweep can plot with their signs."""
    return {f"z{index}": float(value) for index, value in enumerate(values, 1)}


def _on_sphere(
    settings: SgdSettings, setup: Setup, dimension: int, model: dict[str, Any]
) -> dict[str, Any]:
    from lofistream.multiindex.theory.descent import sgd_path

    how = settings.model_dump(include={"batch", "repeats", "center"})
    path = sgd_path(setup.link, settings.recorded_steps, dimension=dimension, **how, **model)
    return {
        "estimator.alignment": path.alignment[-1],
        "estimator.history.alignment": path.alignment,
    }


def _first_steps(
    settings: SgdSettings, setup: Setup, dimension: int, model: dict[str, Any], *, reuse: bool
) -> dict[str, Any]:
    from lofistream.multiindex.theory import giant_step
    from lofistream.multiindex.theory.descent import step_alignment

    link, alpha = setup.link, settings.batch / dimension
    moves = giant_step.two_steps(link, alpha=alpha, reuse=reuse, **model)[settings.step_count - 1]
    limits: dict[str, Any] = {f"estimator.move.{k}": v for k, v in coordinates(moves).items()}
    if settings.step_count == 2:
        return limits
    with suppress(InputError):
        limits["estimator.alignment"] = step_alignment(
            link, dimension=dimension, rows=settings.batch, **model
        )
    # Without a spike, what the step finds is of a higher degree, and of a smaller order in d.
    if not (spike := giant_step.giant_step_spike(link, alpha=alpha, **model)).strength:
        return {key: value for key, value in limits.items() if ".move." not in key}
    limits["estimator.spike"] = spike.overlap
    if link.rank == (settings.rank or link.rank) == 1:
        limits["estimator.overlap"] = spike.overlap
    if _predicts_ridge(settings, setup):
        bounds = giant_step.giant_step_bounds(link, alpha=alpha, **model)
        limits["test.mse_lower"] = bounds.lower / bounds.variance
        limits["test.mse_upper"] = bounds.upper / bounds.variance
    return limits


def _predicts_ridge(settings: NetworkSettings, setup: Setup) -> bool:
    ridge = setup.readout and setup.readout.settings.kind == "ridge"
    return bool(setup.link and ridge and not settings.bias and setup.labels.outputs == 1)
