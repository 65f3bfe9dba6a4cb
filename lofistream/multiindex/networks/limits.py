"""The theory that applies to a network's settings, by the keys of the numbers that it predicts."""

from contextlib import suppress
from functools import partial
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
    from lofistream.lofi.readouts.method import GRID
    from lofistream.multiindex.theory.random_features import random_features_error

    if not (setup.link and setup.readout and _predicts_ridge(settings, setup)):
        return {}
    asked = setup.readout.settings.penalty
    errors = partial(
        random_features_error, setup.link, rows=rows, width=settings.width, dimension=dimension
    )
    try:
        choices = [
            errors(activation=activation, penalty=float(each))
            for each in (GRID if asked == "gcv" else np.atleast_1d(asked))
        ]
    except InputError as error:
        return {"refused": str(error)}
    best = min(choices, key=lambda choice: choice.test)
    relative = {"test.mse": best.test / best.variance, "train.mse": best.train / best.variance}
    return relative | {"test.mse_raw": best.test}


def training_limits(
    settings: SgdSettings, setup: Setup, activation: str | UserFunction, dimension: int
) -> dict[str, Any]:
    """Nothing where no theory is known, as for many steps off the sphere."""
    steps = settings.step_count
    if not (setup.link and (settings.loss == "correlation" or steps == 1)):
        return {}
    one_sweep = steps <= settings.batches * settings.repeats
    fresh = one_sweep and settings.repeats == 1
    model = {
        "link": setup.link,
        "rate": settings.rate,
        "activation": activation,
        "second_layer": settings.second_values,
    }
    try:
        if settings.sphere and (fresh or (one_sweep and settings.batch == 1)):
            return _on_sphere(settings, dimension, model)
        if not settings.sphere and settings.center and steps <= 2:
            return _first_steps(settings, setup, dimension, model, reuse=not fresh)
    except InputError as error:
        return {"refused": str(error)}
    return {}


def coordinates(values: np.ndarray) -> dict[str, float]:
    """As numbers with names, which a sweep can plot with their signs."""
    return {f"z{index}": float(value) for index, value in enumerate(values, 1)}


def _on_sphere(settings: SgdSettings, dimension: int, model: dict[str, Any]) -> dict[str, Any]:
    from lofistream.multiindex.theory.descent import sgd_path

    how = settings.model_dump(include={"batch", "repeats", "center"})
    path = sgd_path(steps=settings.recorded_steps, dimension=dimension, **how, **model)
    return {
        "estimator.alignment": path.alignment[-1],
        "estimator.history.alignment": path.alignment,
    }


def _first_steps(
    settings: SgdSettings, setup: Setup, dimension: int, model: dict[str, Any], *, reuse: bool
) -> dict[str, Any]:
    from lofistream.multiindex.theory import giant_step
    from lofistream.multiindex.theory.descent import step_alignment

    alpha = settings.batch / dimension
    moves = giant_step.two_steps(alpha=alpha, reuse=reuse, **model)[settings.step_count - 1]
    limits: dict[str, Any] = {f"estimator.move.{k}": v for k, v in coordinates(moves).items()}
    if settings.step_count == 2:
        return limits
    with suppress(InputError):  # its limit on the rank is lower than the others'
        limits["estimator.alignment"] = step_alignment(
            dimension=dimension, rows=settings.batch, **model
        )
    # Without a spike, what the step finds is of a higher degree, and of a smaller order in d.
    if not (spike := giant_step.giant_step_spike(alpha=alpha, **model)).strength:
        return {key: value for key, value in limits.items() if ".move." not in key}
    limits["estimator.spike"] = spike.overlap
    if len(moves) == (settings.rank or 1) == 1:
        limits["estimator.overlap"] = spike.overlap
    if _predicts_ridge(settings, setup):
        bounds = giant_step.giant_step_bounds(alpha=alpha, **model)
        limits["test.mse_lower"] = bounds.lower / bounds.variance
        limits["test.mse_upper"] = bounds.upper / bounds.variance
    return limits


def _predicts_ridge(settings: NetworkSettings, setup: Setup) -> bool:
    ridge = setup.readout and setup.readout.settings.kind == "ridge"
    return bool(ridge and not settings.bias and setup.labels.outputs == 1)
