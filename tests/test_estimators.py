import pickle
import tempfile

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow
import pytest
import xarray
from samples import fit, quadratic_rows, write_store
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from lofistream import InputError, LoFiClassifier, LoFiRegressor, LoFiTransformer

X, Y = quadratic_rows(700, 12)
NAMES = np.array(["low", "middle", "high"])[np.digitize(Y, [-0.2, 1])]
FRESH_X, FRESH_Y = quadratic_rows(1000, 12, seed=1)


@pytest.mark.filterwarnings("ignore::UserWarning")  # many of the checks fit noise
@pytest.mark.parametrize("kind", [LoFiClassifier, LoFiRegressor, LoFiTransformer])
def test_scikit_learns_own_checks_pass_with_default_arguments(kind):
    assert len(estimator_checks.check_estimator(kind())) > 40
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind())
    if kind is LoFiTransformer:
        estimator_checks.check_set_output_transform_pandas(kind.__name__, kind())
        estimator_checks.check_transformer_get_feature_names_out(kind.__name__, kind())


def test_an_estimator_is_the_pipeline_of_its_layers(tmp_path):
    estimator = LoFiClassifier(random_state=3).fit(X, NAMES)
    model = fit(
        tmp_path, (X, NAMES), layers=estimator.layers_, seed=3, readout={"kind": "logistic"}
    )
    np.testing.assert_allclose(estimator.predict_proba(X), model.predict_proba(X), atol=1e-6)
    assert estimator.classes_.tolist() == model.classes.tolist() == ["high", "low", "middle"]


def test_the_automatic_rank_follows_the_data():
    few = LoFiRegressor().fit(X, Y)
    assert few.layers_[0]["rank"] in (2, 4)
    assert few.score(FRESH_X, FRESH_Y) > 0.8
    assert "rank" not in LoFiRegressor().fit(X, (X**2).sum(1)).layers_[0]
    noise = np.random.default_rng(0).standard_normal(700)
    assert LoFiRegressor().fit(X, X.sum(1) + noise).layers_ == []
    assert LoFiClassifier().fit(X, X.sum(1) + noise > 2).layers_ == []


def test_the_choice_on_few_wide_rows_is_that_on_their_own_coordinates():
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((1500, 12)))[0]
    wide = LoFiRegressor(standardize=False).fit(X[:300] @ axes.T, Y[:300])
    assert wide.layers_[0]["rank"] in (2, 4)
    assert wide.score(FRESH_X @ axes.T, FRESH_Y) > 0.6


def test_images_with_their_channels_first_are_refused():
    with pytest.raises(InputError, match=r"channels first.*transpose"):
        LoFiRegressor(layers=[{"lift": "conv", "width": 4}]).fit(np.ones((9, 3, 16, 16)), Y[:9])


@pytest.mark.filterwarnings("ignore::lofistream.errors.LofiWarning")
def test_a_class_of_one_row_does_not_stop_the_choice():
    y = np.arange(80) == 7
    assert LoFiClassifier().fit(X[:80], y).classes_.tolist() == [False, True]


def test_they_work_in_a_pipeline_and_a_grid_search():
    steps = make_pipeline(LoFiTransformer(width=60), LinearRegression())
    search = GridSearchCV(steps, {"lofitransformer__rank": np.array([0, 2])}, cv=2).fit(X, Y)
    assert search.best_params_ == {"lofitransformer__rank": 2}
    search = GridSearchCV(LoFiRegressor(2, 60), {"penalty": np.array([1e-2, 1e4])}, cv=2).fit(X, Y)
    assert search.best_estimator_.model_.readout.penalty == 1e-2


def test_a_transformer_without_a_lift_reduces_the_dimension():
    reduced = LoFiTransformer(width=None).fit(X, Y)
    assert reduced.transform(X).shape[1] == len(reduced.get_feature_names_out()) in (3, 5)
    assert (reduced.model_.layers[0].basis[:3] ** 2).sum() > 2.5


FORMS = {
    "pandas": lambda x, y, _: (pd.DataFrame(x).add_prefix("c"), pd.Series(y, dtype="category")),
    "xarray": lambda x, y, _: (
        xarray.DataArray(x.T, dims=("feature", "sample")),
        xarray.DataArray(y, dims="sample"),
    ),
    "a store's text": lambda x, y, _: (x, y.astype(np.dtypes.StringDType())),
    "dask": lambda x, y, _: (da.from_array(x, (130, 5)), da.from_array(y, 300)),
    "chunked xarray": lambda x, y, _: (xarray.DataArray(x).chunk(200), list(y)),
    "Dataset": lambda x, y, _: (xarray.Dataset({"x": (("i", "j"), x), "y": ("i", y)}), None),
    "store": lambda x, y, path: (write_store(path / "rows.zarr", x, y), None),
}


@pytest.fixture(scope="module")
def expected():
    return LoFiClassifier(width=40, readout="ridge").fit(X, NAMES).decision_function(X)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_same_model(form, expected, tmp_path):
    x, y = FORMS[form](X, NAMES, tmp_path)
    estimator = LoFiClassifier(width=40, readout="ridge").fit(x, y)
    np.testing.assert_allclose(estimator.decision_function(x), expected, atol=1e-8)
    assert estimator.n_features_in_ == 12
    assert estimator.score(x, NAMES.astype(np.dtypes.StringDType())) > 0.7
    assert not hasattr(estimator, "predict_proba")


def test_a_frames_text_columns_are_encoded_and_matched_by_name():
    frame = pd.DataFrame({"a": X[:, 1], "kind": pd.Categorical(NAMES), "b": NAMES[::-1]})
    numbers, linear = pd.get_dummies(frame, dtype=float), LoFiRegressor(None, None, penalty=1.0)
    fitted = pickle.loads(pickle.dumps(clone(linear).fit(frame, Y)))
    assert fitted.feature_names_in_.tolist() == ["a", "kind", "b"]
    np.testing.assert_allclose(
        fitted.predict(frame[["b", "a", "kind"]]),
        linear.fit(numbers, Y).predict(numbers),
        atol=1e-5,
    )
    with pytest.raises(InputError, match="'b': the training data has no 'new'"):
        fitted.predict(frame.assign(b="new"))


def test_the_columns_of_a_dask_dataframe_are_compared_by_name():
    frames = pytest.importorskip("dask.dataframe", exc_type=ImportError)
    table = frames.from_pandas(pd.DataFrame(X).add_prefix("c"), npartitions=3)
    estimator = LoFiRegressor(2, 30).fit(table, Y)
    np.testing.assert_allclose(estimator.predict(table), LoFiRegressor(2, 30).fit(X, Y).predict(X))
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(table[table.columns[::-1].tolist()])


@pytest.mark.gpu
def test_device_arrays_are_fitted_where_they_lie(expected):
    import cupy

    estimator = LoFiClassifier(width=40, readout="ridge").fit(cupy.asarray(X), NAMES)
    np.testing.assert_allclose(estimator.decision_function(cupy.asarray(X)), expected, atol=1e-6)


def test_a_client_is_shared_by_clones_and_left_out_of_pickles(client, expected):
    estimator = clone(LoFiClassifier(width=40, readout="ridge", client=client)).fit(X, NAMES)
    assert estimator.client is client
    restored = pickle.loads(pickle.dumps(estimator))
    assert restored.client is None
    np.testing.assert_allclose(restored.decision_function(X), expected, atol=1e-6)


def test_rows_that_fit_in_memory_touch_no_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.chdir(tmp_path)
    layers = [{"rank": 2, "width": 30}] * 2
    LoFiRegressor(layers=layers, scratch=tmp_path / "scratch").fit(da.from_array(X), Y)
    assert not list(tmp_path.iterdir())


def test_rows_beyond_the_budget_are_streamed_through_a_folder_that_is_removed(tmp_path):
    block, y = quadratic_rows(2000, 500, dtype=np.float32)
    x = da.concatenate([da.from_array(block)] * 60)  # 240 MB
    where = {"memory": "230MB", "scratch": tmp_path / "scratch"}
    estimator = LoFiRegressor(0, 20, standardize=False, **where).fit(x, np.tile(y, 60))
    assert not list((tmp_path / "scratch").iterdir())
    small = LoFiRegressor(0, 20, standardize=False, penalty=estimator.model_.readout.penalty / 60)
    np.testing.assert_allclose(
        estimator.predict(block), small.fit(block, y).predict(block), atol=0.01
    )


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (LoFiRegressor(rank=13), Y, "rank is 13, above the 12 features"),
        (LoFiRegressor(width="wide"), Y, "LoFiRegressor: .*width"),
        (LoFiRegressor(rank=2, layers=[]), Y, "either layers, or rank and width"),
        (LoFiRegressor(activation="rellu"), Y, "Did you mean 'relu'"),
        (LoFiRegressor(), 0 * Y, "label is constant"),
        (LoFiClassifier(readout="logistik"), NAMES, "Did you mean 'logistic'"),
        (LoFiClassifier(), da.from_array(Y), "no class. Use LoFiRegressor"),
        (LoFiClassifier(), ["a"] * 700, "only one class, 'a'"),
    ],
)
def test_bad_arguments_are_named(estimator, y, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(X, y)


def test_a_few_rows_are_predicted_as_many_are_and_checked_as_well():
    model = LoFiRegressor(2, 30).fit(X, Y).model_
    np.testing.assert_allclose(model.predict(X[:3]), model.predict(X)[:3])
    with pytest.raises(InputError, match="NaN or infinity in x, row 1"):
        model.predict(X[:2] * [[1], [np.nan]])
    with pytest.raises(InputError, match=r"one row, \(12,\). Give x\[None\]"):
        model.predict(X[0])


def test_a_model_shows_its_steps_and_scores_and_users_text_stays_text(tmp_path):
    y = np.array(["<script>alert(1)</script>", "a & b"])[1 * (Y > 0)]
    model = fit(tmp_path, (X, y), (X, y))
    error = f"error {model.result['test']['error']:.2%}"
    for part in ("rank 2 + 1 linear", "relu", "ridge, penalty", "700 rows", error):
        assert part in repr(model)
        assert part in model._repr_html_()
    assert "filter  rank 2 + 1 linear" in repr(model.layers[0])
    assert "<script>" in repr(model)
    assert "<script>" not in model._repr_html_()
    assert "a &amp; b" in model._repr_html_()


def test_reordered_columns_are_matched_or_refused_but_never_misread(tmp_path):
    frame = pd.DataFrame(X[:99, :2].astype(float), columns=["a", "b"])
    turned, y = frame[["b", "a"]], Y[:99]
    frame.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    small = LoFiTransformer(rank=1, width=None)
    on_frame, on_file = clone(small).fit(frame, y), clone(small).fit(tmp_path / "t.csv")
    assert on_frame.model_.result["features"] == ["a", "b"]
    np.testing.assert_allclose(on_frame.model_.transform(turned), on_frame.transform(frame))
    np.testing.assert_allclose(on_file.transform(turned), on_file.transform(frame.to_numpy()))
    on_xarray = clone(small).fit(xarray.DataArray(frame), y)
    with pytest.raises(InputError, match="has 'b' where"):
        on_xarray.transform(xarray.DataArray(turned))
    with pytest.raises(InputError, match="has 'b' where"):
        on_frame.model_.transform(pyarrow.table(turned))
