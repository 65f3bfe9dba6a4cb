"""Small fitted models for the diagnostics, and plain versions of their operators."""

import numpy as np
import twin

import lofistream


def fitted(x, y, *layers, **more):
    estimator = lofistream.LoFiTransformer(layers=list(layers), standardize=False, **more)
    return estimator.fit(x, y).model_


def uneven_rows(rows, width, seed=0):
    """Falling variances, a common offset, and two quadratic directions of opposite sign."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width))
    y = np.sign(0.8 * x[:, 1] ** 2 - x[:, 3] ** 2 + 2 * rng.standard_normal(rows))
    return x / np.sqrt(1 + np.arange(width)) + 0.1, y


def plain_spectrum(z, y, deflate=False):
    """Ascending, for z [row, *position, feature] and labels [row] or [row, label]."""
    rows = z.reshape(-1, z.shape[-1])
    y = np.repeat(y, len(rows) // len(y), axis=0)
    if y.ndim > 1:
        with np.errstate(invalid="ignore"):
            return np.sort(
                np.nan_to_num(twin.vector_filter(rows, y, z.shape[-1], True, deflate)[1])
            )
    return np.sort(twin.filter_basis(rows, y - y.mean(), z.shape[-1], False, deflate)[0])
