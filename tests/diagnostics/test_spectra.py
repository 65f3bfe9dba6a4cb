import numpy as np
import pytest
from diagnosed import fitted, plain_spectrum, uneven_rows
from hypothesis import given
from hypothesis import strategies as st
from samples import fit, quadratic_rows

from lofistream import InputError, diagnostics

X, Y = quadratic_rows(120, 8)
CLASSES = np.digitize(Y, [-0.5, 1])
IMAGES = np.random.default_rng(1).standard_normal((120, 3, 2, 2))
FILTER = {"rank": 2, "weights": "raw"}
# The rows, their labels, and two layers.
NETWORKS = {
    "dense": (X, Y, {"width": 30}, FILTER),
    "deflated": (X, Y, {"width": 30}, FILTER | {"deflate": True}),
    "hermite": (X, Y, {"lift": "hermite"}, FILTER),
    "kernel": (X, Y, {"lift": "kernel", "width": 30}, FILTER),
    "convolution": (IMAGES, Y, {"lift": "conv", "width": 30}, FILTER),
    "classes": (X, CLASSES, {"width": 30}, FILTER | {"deflate": True}),
    "classes of maps": (IMAGES, CLASSES, {"lift": "conv", "width": 30}, FILTER),
}


def twin_of(model, x, y, deflate):
    labels = np.eye(3)[y] if y.dtype.kind == "i" else y
    return plain_spectrum(model.transform(x, layer=0), labels, deflate)


def power_sums(found, powers):
    return (found["count"].values * found.eigenvalue.values ** np.array(powers)[:, None]).sum(1)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_kind_of_layer_has_its_twins_spectrum(name):
    x, y, *layers = NETWORKS[name]
    model, deflate = fitted(x, y, *layers), "deflate" in layers[1]
    for rows in (slice(None), slice(20 if x is X else 4)):  # then fewer terms than features
        expected = twin_of(model, x[rows], y[rows], deflate)
        found = diagnostics.spectrum(model, (x[rows], y[rows]))
        assert found.method == "exact"
        np.testing.assert_allclose(np.sort(found.eigenvalue), expected, atol=1e-6 * expected[-1])

    found = diagnostics.spectrum(model, (x, y), method="quadrature", probes=64, steps=6)
    expected = twin_of(model, x, y, deflate)
    np.testing.assert_allclose(found.leading[:2], model.layers[1].eigenvalues)
    np.testing.assert_allclose(power_sums(found, [0, 2]), [len(expected), sum(expected**2)], 0.05)


def test_quadrature_finds_the_bulk_and_counts_each_outlier_once(device):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1500, 200))
    y = np.tanh(x[:, 0] ** 2 - x[:, 1] ** 2)
    model, expected = fitted(x[:500], y[:500], FILTER), plain_spectrum(x, y)
    found = diagnostics.spectrum(model, (x, y), method="quadrature", steps=20)
    np.testing.assert_allclose(np.sort(found.leading[:2]), expected[[0, -1]], rtol=1e-3)
    edges = [-9, expected[0] + 1e-2, *np.linspace(-0.4, 0.4, 5), expected[-1] - 1e-2, 9]
    counts = diagnostics.histogram(found, edges)
    assert counts[0] == counts[-1] == 1
    np.testing.assert_allclose(counts, np.histogram(expected, edges)[0], atol=5)


def test_a_run_folder_gives_its_own_rows_and_subsets_of_them(tmp_path):
    x, y = uneven_rows(2000, 20)
    fit(tmp_path, (x, y), layers=[{"rank": 2}], data={"standardize": False, "rows": 1600})
    whole, part = (diagnostics.spectrum(tmp_path / "out", rows=n) for n in (None, 100))
    assert (whole.rows, part.rows) == (1600, 100)
    assert 2 < np.median(abs(part.eigenvalue)) / np.median(abs(whole.eigenvalue)) < 6
    stored = diagnostics.spectrum(tmp_path / "out", tmp_path / "train.zarr")
    np.testing.assert_allclose(np.sort(stored.eigenvalue), plain_spectrum(x, y), atol=1e-12)


@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(0, 9)), min_size=1, max_size=9))
def test_spreading_a_rule_keeps_its_weight_within_the_known_bounds(rule):
    nodes, weights = np.array(sorted(rule)).T
    edges = np.linspace(-1.1, 1.1, 12)
    below = np.cumsum(
        diagnostics.histogram(
            {"eigenvalue": nodes, "count": weights, "probe": 0 * nodes.astype(int)}, edges
        )
    )
    assert below[-1] == pytest.approx(weights.sum())
    exact = [weights[nodes <= edge].sum() for edge in edges[1:]]
    np.testing.assert_allclose(below, exact, atol=weights.max() / 2 + 1e-9)


def test_bad_requests_name_their_fix():
    model = fitted(X, Y, {"width": 5}, FILTER)
    for keys, message in [
        ({"layer": 0}, "no filter. Choose from 1"),
        ({"layer": 2}, "no layer 2"),
        ({"rows": 121}, "only 120"),
        ({"method": "exakt"}, "Did you mean 'exact'"),
        ({"memry": "1GB"}, "Did you mean 'memory'"),
    ]:
        with pytest.raises(InputError, match=message):
            diagnostics.spectrum(model, (X, Y), **keys)
    with pytest.raises(InputError, match="labelled rows"):
        diagnostics.spectrum(model)
    with pytest.raises(InputError, match="7 features a row"):
        diagnostics.spectrum(model, (X[:, 1:], Y))


def test_a_chosen_rank_and_learned_weights_are_those_of_the_fit():
    x, y = quadratic_rows(1000, 8)
    for layer in ({"rank": "auto"}, {"rank": 1, "weights": "learned"}):
        model = fitted(x, y, layer)
        leading = diagnostics.spectrum(model, (x, y)).leading[0]
        assert leading == pytest.approx(model.layers[0].eigenvalues[0], rel=1e-4)


def test_a_label_transform_is_imported_only_if_allowed():
    model = fitted(X, Y, {"rank": 2, "weights": "numpy:sin"})
    with pytest.raises(InputError, match="allow_code"):
        diagnostics.spectrum(model, (X, Y))
    found = diagnostics.spectrum(model, (X, Y), allow_code=True)
    np.testing.assert_allclose(np.sort(found.eigenvalue), plain_spectrum(X, np.sin(Y)), atol=1e-12)
