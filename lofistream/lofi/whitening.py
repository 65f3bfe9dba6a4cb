"""Standardising the input, and whitening filtered features."""

import math
from typing import Any

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.passes import Statistic
from lofistream.features.affine import Project, Standardize
from lofistream.features.base import FeatureMap
from lofistream.sums.spread import Columns, Covariance, Scatter, Spread


def standardizer(columns: Columns, shape: tuple[int, ...], precision: str) -> Standardize:
    """One mean and deviation for each entry of the last axis: a column, or a colour channel."""
    means, variances = (
        a.reshape(-1, shape[-1] if shape else 1) for a in (columns.mean, columns.variance)
    )
    steps = means - means[0]
    mean, variance = means[0] + steps.mean(axis=0), variances.mean(axis=0) + steps.var(axis=0)
    return Standardize(
        np.tile(mean, len(means)), np.tile(_inverse_root(variance), len(means)), precision
    )


def whitening_statistic(mode: str) -> Statistic[Any]:
    return Covariance(("x",), "float64") if mode == "full" else Spread()


def fit_whitening(
    mode: str, summary: Columns | Scatter, dtype: np.dtype
) -> tuple[tuple[FeatureMap, ...], float]:
    """The maps of `mode`, and c = √Ê‖g‖² of what comes out of them."""
    mean, zeros = summary.mean, np.zeros_like(summary.mean)
    # A variance is only known down to the rounding of the features themselves.
    resolution = (8 * np.finfo(dtype).eps) ** 2
    if isinstance(summary, Scatter):
        values, vectors = np.linalg.eigh(summary.matrix / summary.rows)
        floor = max(resolution * (values[-1] + mean @ mean), 1e-14 * values[-1])
        kept = vectors[:, values > floor]
        root = (kept / np.sqrt(values[values > floor])) @ kept.T
        maps = (Standardize(mean, zeros + 1, dtype.name), Project(root.astype(dtype)))
        return maps, math.sqrt(kept.shape[1]) or 1.0
    variance = summary.variance
    if mode == "none":
        return (), math.sqrt((variance + mean**2).sum()) or 1.0
    square = variance + mean**2 if mode == "rms" else variance
    gain = _inverse_root(np.where(square > resolution * mean**2, square, 0))
    shift = mean if mode == "centred" else zeros
    scale = math.sqrt((gain**2 * (variance + (mean - shift) ** 2)).sum())
    return (Standardize(shift, gain, dtype.name),), scale or 1.0


def planned_whitening(mode: str, x: Field) -> tuple[FeatureMap, ...]:
    """Maps with the costs of `mode`, and no parameters."""
    shift = Standardize(placeholder(x.width), placeholder(x.width), x.dtype.name)
    rotation = Project(placeholder(x.width, x.width, dtype=x.dtype))
    return {"none": (), "full": (shift, rotation)}.get(mode, (shift,))


def _inverse_root(variance: np.ndarray) -> np.ndarray:
    """A constant feature keeps its scale."""
    return 1 / np.sqrt(np.where(variance > 0, variance, 1))
