"""Higher-order decay, and the information exponent."""

import itertools
import math

import numpy as np
import pytest
from diagnosed import fitted
from samples import fit, quadratic_rows
from scipy.special import eval_hermitenorm

from lofistream import InputError, LofiWarning, diagnostics
from lofistream.arrays.tile import Tile
from lofistream.features.hermite_products import HermiteProducts
from lofistream.naming import split_seed


def hermite(degree, t):
    return eval_hermitenorm(degree, t) / math.sqrt(math.factorial(degree))


def plain_decay(z, labels, name, draws, degree):
    """The mean of ρ² less its floor, from a QR factorisation of each feature's powers."""
    rng = np.random.default_rng(split_seed(0, "ridges", name))
    left, sizes, _ = np.linalg.svd(labels - labels.mean(axis=0), full_matrices=False)
    white, excess = left[:, sizes > 1e-9], []
    for t in (z @ rng.standard_normal((z.shape[1], draws), np.float32)).T:
        q = np.linalg.qr(np.vander(t - t.mean(), degree + 1, increasing=True))[0][:, 1:]
        excess.append(((white.T @ q) ** 2 - white.T**2 @ q**2).sum(axis=0))
    return np.mean(excess, axis=0)


def test_decay_on_the_gaussian_oracle():
    x = np.random.default_rng(0).standard_normal((12_000, 10), np.float32)
    y = sum(hermite(k, x[:, 0]) for k in (1, 2, 3))
    found = diagnostics.decay(fitted(x[:99], y[:99], {"rank": 1}), (x, y), draws=200)
    found = found.sel(representation="input")
    assert (abs(found["mean"][:3] - [0.0333, 0.0083, 0.0030]) < 3 * found.error[:3]).all()
    assert found.resolved.values.tolist() == [True, True, True, False]
    # The median of w₁² on the sphere in 10 dimensions is 0.052.
    assert found["median"][0] == pytest.approx(0.052 / 3, rel=0.3)


@pytest.mark.parametrize("kind", ["dense", "classes of maps"])
def test_decay_agrees_with_its_twin(kind, device):
    x, y = quadratic_rows(300, 12)
    labels, layer = y[:, None], {"rank": 2, "width": 9}
    if kind != "dense":
        x, y, layer = x.reshape(-1, 3, 2, 2), np.digitize(y, [0, 1]), layer | {"lift": "conv"}
        labels = np.eye(3)[y]
    model = fitted(x, y, layer)
    found = diagnostics.decay(model, (x, y), draws=5, degree=5)["mean"]
    output = model.transform(x).reshape(300, -1, 9).mean(axis=1)
    for name, z in {"input": x.reshape(300, -1), "layer 0": output}.items():
        expected = plain_decay(z, labels, name, 5, 5)
        np.testing.assert_allclose(found.sel(representation=name), expected, atol=1e-8)


def test_a_feature_of_two_values_has_no_higher_degrees():
    x = np.tile([[0.0], [1.0]], (50, 1))
    y = x[:, 0] + np.random.default_rng(0).standard_normal(100) / 9
    found = diagnostics.decay(fitted(x, y, {"rank": 0}), (x, y), draws=2)
    assert (found["mean"][:, 0] > 0.9).all()
    assert not found["mean"][:, 1:].any()


@pytest.mark.parametrize("degree", [1, 4, 5])
def test_hermite_products_are_every_product_once(degree):
    x = np.random.default_rng(0).standard_normal((2, 3))
    powers = [p for p in itertools.product(range(degree + 1), repeat=3) if sum(p) == degree]
    expected = [np.prod([hermite(*pair) for pair in zip(p, x.T, strict=True)], 0) for p in powers]
    found = HermiteProducts(degree)(Tile(0, {"x": x}))["x"].T
    np.testing.assert_allclose(sorted(found.tolist()), sorted(np.array(expected).tolist()))


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_the_exponent_of_a_product_is_its_degree_in_any_coordinates(degree, device):
    rng = np.random.default_rng(degree)
    h = rng.uniform(-1, 1, (4000, 4))
    y = np.sign(h[:, :degree].prod(axis=1))
    found = diagnostics.information_exponent((h @ rng.standard_normal((4, 4)) + 3, y))
    assert found.exponent == degree
    assert found.strength[-1] == pytest.approx(0.75**degree, rel=0.1)  # (E|h|)² is ¾ of Var h


def test_a_label_whose_variance_depends_on_h_is_not_called_too_often():
    """A permutation test would often call degree 2 here."""
    rng, values = np.random.default_rng(0), []
    for seed in range(20):
        h = rng.standard_normal((500, 3))
        y = h[:, 0] ** 2 * rng.standard_normal(500)
        found = diagnostics.information_exponent((h, y), degree=2, level=0.001, seed=seed)
        values += found.p_value.values.tolist()
    assert np.mean(np.array(values) < 0.05) <= 0.1
    assert 0.35 < np.mean(values) < 0.65


def test_a_layer_is_tested_only_on_rows_that_it_has_not_seen(tmp_path):
    x = np.random.default_rng(0).standard_normal((2000, 8))
    y = np.sign(x[:, 0] * x[:, 1])
    train, test = (x[:1000], y[:1000]), (x[1000:], y[1000:])
    model = fit(tmp_path, train, test, layers=[{"rank": 2}], readout={"kind": "none"})
    assert diagnostics.information_exponent(tmp_path / "out").exponent == 2
    assert diagnostics.information_exponent(tmp_path / "test.zarr").exponent == 2
    with pytest.raises(InputError, match="was fitted on"):
        diagnostics.information_exponent(model, train)
    linear = fitted(*train, {"rank": 0})
    assert diagnostics.information_exponent(linear, test).rows == 1000
    with pytest.raises(InputError, match="was fitted on"):
        diagnostics.information_exponent(linear, train)


def test_noise_that_a_layer_has_fitted_is_not_resolved():
    x = np.random.default_rng(0).standard_normal((400, 41))
    rows = x[:, 1:], np.sign(x[:, 0])
    found = diagnostics.decay(fitted(*rows, {"rank": 1}), rows, draws=8)
    assert found["mean"][1, 1] > 5 * found.floor[1, 1]
    assert found.training_rows
    assert not found.resolved[1].any()


def test_sizes_beyond_the_test_are_named():
    x = np.random.default_rng(0).standard_normal((200, 121))
    with pytest.raises(InputError, match="limit is 100"):
        diagnostics.information_exponent((x[:, 1:], x[:, 0]))
    with pytest.warns(LofiWarning, match="degree 3 has too many"):
        assert diagnostics.information_exponent((x[:, 1:21], x[:, 0])).exponent is None
