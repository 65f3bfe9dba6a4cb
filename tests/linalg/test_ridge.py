import numpy as np
import pytest
import twin
from sklearn.linear_model import Ridge as SklearnRidge

from lofistream.arrays.device import to_device, to_host
from lofistream.linalg.operator import BelowRounding
from lofistream.linalg.ridge import Ridge


@pytest.fixture(autouse=True)
def _quadrature_sooner(monkeypatch):
    monkeypatch.setattr("lofistream.linalg.ridge._EXACT_WIDTH", 400)


def problem(rows, width, noise, dtype=np.float64, outputs=1, decay=0.7):
    rng = np.random.default_rng(rows)
    z = rng.standard_normal((rows, width)) / np.arange(1, width + 1) ** decay
    y = z @ rng.standard_normal((width, outputs)) + noise * rng.standard_normal((rows, outputs))
    z, y = z - z.mean(0), y - y.mean(0)
    gram = z.T @ z
    rounding = 4 * np.finfo(dtype).eps * np.linalg.norm(gram)
    ridge = Ridge(gram, z.T @ y, (y**2).sum(), rows, np.dtype(dtype), rounding)
    return z, y, ridge, np.logspace(-6, 6, 50) * gram.trace() / rows


@pytest.mark.parametrize(("rows", "width"), [(200, 30), (20, 30), (650, 420)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fixed_penalty_matches_scikit_learn(rows, width, dtype, device):
    z, y, ridge, _ = problem(rows, width, 0.5, dtype)
    fit = to_host(to_device(ridge, device).fit(np.array([0.3]), 0))
    reference = SklearnRidge(0.3).fit(z, y[:, 0])
    np.testing.assert_allclose(fit.coefficients[:, 0], reference.coef_, atol=1e-6)
    np.testing.assert_allclose(
        fit.residual, ((reference.predict(z) - y[:, 0]) ** 2).sum(), rtol=1e-7
    )


@pytest.mark.parametrize(
    ("rows", "width", "noise", "outputs"),
    [
        (300, 40, 0.5, 1),
        (300, 40, 0.5, 3),
        (30, 40, 0.5, 1),  # without the limit on df, GCV would interpolate
        (460, 420, 0.5, 1),  # a whole eigendecomposition
        (650, 420, 0.1, 1),  # quadrature, from here on
        (950, 420, 1.0, 2),
        (950, 420, 30.0, 1),  # far above the first guess
    ],
)
def test_the_chosen_penalty_has_the_least_gcv(rows, width, noise, outputs, device):
    z, y, ridge, grid = problem(rows, width, noise, np.float32, outputs)
    curve = twin.gcv_curve(z, y, grid)
    chosen = list(grid).index(to_device(ridge, device).fit(grid, 0).penalty)
    assert curve[chosen] <= curve.min() * (1 + (2e-3 if width > 400 else 1e-12))
    assert abs(chosen - curve.argmin()) <= 1


def test_the_search_walks_far_below_its_first_guess():
    z, y, ridge, grid = problem(950, 420, 1e-3, decay=1.6)
    chosen = list(grid).index(ridge.fit(grid, 0).penalty)
    assert abs(chosen - twin.gcv_curve(z, y, grid).argmin()) <= 1


def test_float32_sums_refuse_a_penalty_inside_their_rounding():
    *_, ridge, grid = problem(2000, 40, 1e-5, np.float32)
    for penalties in (grid, np.array([1e-9])):
        with pytest.raises(BelowRounding):
            ridge.fit(penalties, 0)


def test_a_matrix_that_rounding_left_indefinite_is_noticed(device):
    *_, ridge, _ = problem(200, 30, 0.5, np.float32)
    ridge.gram[7, 7] *= -1
    with pytest.raises(BelowRounding):
        to_device(ridge, device).fit(np.array([0.3]), 0)


def test_no_penalty_gives_the_least_norm_solution(device):
    z, y, ridge, _ = problem(20, 30, 0.5)
    np.testing.assert_allclose(
        to_host(to_device(ridge, device).fit(np.zeros(1), 0).coefficients),
        np.linalg.pinv(z, 1e-9) @ y,
        atol=1e-8,
    )
