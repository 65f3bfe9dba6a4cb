import numpy as np
import pytest
import twin
from samples import fit, quadratic_rows

from lofistream import InputError

pytestmark = pytest.mark.usefixtures("device")

X, Y = quadratic_rows(1200)
SIDE = (np.median(Y) < Y).astype(int)
THIRD = np.digitize(X[:, 0], [-0.5, 0.5])
NAMES = np.array(["cat", "ship", "truck"])[THIRD]


@pytest.mark.parametrize("values", [(0, 1), (-1.0, 1.0), (False, True), ("no", "yes"), (3, 7)])
def test_two_classes_however_named_give_one_model_and_their_own_values(values, tmp_path):
    y = np.array(values)[SIDE]
    model = fit(tmp_path, (X, y), (X[:300], y[:300]))
    predicted = model.predict(X[:300])
    assert model.result["task"] == "classification"
    assert {type(value) for value in predicted.tolist()} == {type(values[0])}
    assert model.result["test"]["error"] == np.mean(predicted != y[:300]) < 0.15
    w = 2.0 * SIDE - 1
    expected = twin.filter_basis((X - X.mean(0)) / X.std(0), w - w.mean(), 2)[0]
    np.testing.assert_allclose(model.layers[0].eigenvalues, expected)


def test_positive_classes_stand_against_the_rest(tmp_path):
    model = fit(tmp_path, (X, NAMES), (X, NAMES), data={"positive": ["ship", "truck"]})
    predicted = model.predict(X)
    assert predicted.dtype == bool
    assert model.result["test"]["error"] == np.mean(predicted != (NAMES != "cat")) < 0.05


def test_a_positive_class_of_two_keeps_both_names(tmp_path):
    y = np.array(["a", "b"])[SIDE]
    assert np.mean(fit(tmp_path, (X, y), data={"positive": "a"}).predict(X) == y) > 0.85


def test_a_readout_fits_many_classes_and_many_columns(tmp_path):
    model = fit(tmp_path / "classes", (X, NAMES), (X, NAMES), layers=[{"width": 60}])
    z = model.transform(X)
    expected = np.unique(NAMES)[twin.ridge(z, np.eye(3)[THIRD])[0](z).argmax(1)]
    assert model.predict(X).tolist() == expected.tolist()
    assert model.result["test"]["error"] == np.mean(expected != NAMES)
    both = np.column_stack([Y, X[:, 3]])
    model = fit(tmp_path / "columns", (X, both), layers=[{"width": 60}])
    np.testing.assert_allclose(model.predict(X), twin.ridge(z, both)[0](z), atol=1e-7)


def test_the_task_can_be_overridden_and_is_recorded(tmp_path):
    settings = fit(tmp_path, (X, THIRD), data={"task": "regression"}).result["settings"]
    assert (settings["data"]["task"], settings["layers"][0]["weights"]) == ("regression", "tanh")


def test_many_distinct_integers_are_a_regression(tmp_path):
    assert fit(tmp_path, (X, (Y * 1e6).astype(int))).result["task"] == "regression"


@pytest.mark.parametrize(
    ("y", "test_y", "data", "message"),
    [
        (np.full(1200, 2.5), None, {}, "constant: every training row has 2.5"),
        (np.arange(1200) == 0, None, {"rows": 3}, "constant: every training row has False"),
        (NAMES, None, {"positive": ["Truk"]}, "Did you mean 'truck'"),
        (NAMES, None, {"positive": ["cat", "ship", "truck"]}, "every class"),
        (NAMES, None, {"task": "regression"}, "labels are text"),
        (NAMES, np.char.upper(NAMES), {"positive": ["cat"]}, "lacks: 'CAT'.*Did you mean 'cat'"),
        (Y, NAMES, {}, "not of the training labels' kind"),
        (Y, None, {"task": "classification"}, "more than 1,000"),
        (Y, None, {"rows": 1201}, "there are 1,200 training rows"),
    ],
)
def test_unusable_labels_are_refused_before_anything_is_written(y, test_y, data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(tmp_path, (X, y), None if test_y is None else (X, test_y), data=data)
    assert not (tmp_path / "out").exists()


def test_a_subset_of_sorted_rows_holds_both_classes(tmp_path):
    order = np.argsort(SIDE)
    result = fit(tmp_path, (X[order], SIDE[order]), (X, SIDE), data={"rows": 400}).result
    assert result["train"]["rows"] == 400
    assert result["test"]["error"] < 0.2


@pytest.mark.usefixtures("_many_lanes")
def test_dropping_bad_rows_is_opt_in_counted_and_equal_to_clean_data(tmp_path):
    x, y = X.copy(), Y.copy()
    x[[5, 900], 3], y[[0, 900]] = np.nan, np.inf
    with pytest.raises(InputError, match=r"train\.zarr/y, row (0|900)"):
        fit(tmp_path, (x, y))
    dropped = fit(tmp_path, (x, y), (x, y), data={"bad_rows": "drop"})
    assert dropped.result["dropped_rows"] == {"train": 3, "test": 3}
    clean = [np.delete(a, [0, 5, 900], axis=0) for a in (x, y)]
    np.testing.assert_allclose(
        dropped.predict(X), fit(tmp_path / "clean", clean).predict(X), atol=1e-8
    )
