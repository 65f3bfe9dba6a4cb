"""A fitted model as plain weights: exporting them, taking them back, and warm starts."""

import warnings

import numpy as np
import pytest
import twin
from twin_descent import named_forward

import lofistream
from lofistream import InputError, LoFiClassifier, LoFiRegressor, LoFiTransformer

RNG = np.random.default_rng(0)
X = 3 + 2 * RNG.standard_normal((150, 6, 7, 2))
Y = (X[:, 1:3, 2, 0] - 3).sum(axis=1) + (X[:, 4, 4, 1] - 3) ** 2 / 2
CLASSES = np.array(["a", "b", "c"])[np.digitize(Y, [0, 3])]
CONV = {"lift": "conv", "width": 5}
NETWORKS = {
    "dense": [{"rank": 3, "width": 9}, {"rank": 2, "width": 8, "activation": "tanh", "bias": 0.5}],
    "whitened": [
        {"rank": 3, "whiten": "full", "width": 9, "activation": "gelu"},
        {"whiten": "centred", "lift": "sorf", "width": 9},
        {"rank": 3, "whiten": "rms"},
    ],
    "convolutional": [
        CONV | {"kernel_size": [2, 3], "stride": [1, 2], "bias": 1.0},
        CONV | {"rank": 1, "whiten": "std", "pool": [2, 1], "pooling": "mean"},
        CONV | {"rank": 1, "whiten": "full"},  # whose shift cannot pass the padding
        CONV | {"rank": 1, "whiten": "centred", "padding": "valid", "kernel_size": 2},
    ],
    "pooled": [
        CONV | {"activation": "softplus"},
        CONV | {"rank": 2, "filter_pool": 2, "normalize": True, "whiten": "rms"},
        {"rank": 2, "whiten": "centred", "width": 6},
    ],
}


def fitted(
    layers,
    y=Y,
):
    kind = LoFiClassifier if y.dtype.kind == "U" else LoFiRegressor
    with warnings.catch_warnings(action="ignore", category=lofistream.LofiWarning):
        return kind(layers=layers, penalty=0.01).fit(X, y).model_


@pytest.mark.parametrize(
    ("name", "y"),
    [("dense", np.stack([Y, Y**2], 1)), ("whitened", Y), ("convolutional", Y), ("pooled", CLASSES)],
    ids=list(NETWORKS),
)
def test_the_weights_predict_as_the_model_does(name, y, tmp_path):
    model = fitted(NETWORKS[name], y)
    expected = model.scores(X)
    for fold in (True, False):
        np.savez(tmp_path / "weights.npz", **model.weights(fold=fold))
        weights = dict(np.load(tmp_path / "weights.npz"))
        np.testing.assert_allclose(named_forward(weights, X, twin.ACTIVATIONS), expected, atol=1e-9)
        weights["0.weight"] = weights["0.weight"][::-1]
        weights["0.bias"] = weights["0.bias"] + 1
        changed = named_forward(weights, X, twin.ACTIVATIONS)
        np.testing.assert_allclose(
            model.with_weights(weights, fold=fold).scores(X), changed, atol=1e-9
        )
    if name == "dense":
        assert [len(model.weights(fold=fold)["steps"]) for fold in (True, False)] == [3, 5]


def test_a_model_without_a_readout_gives_its_features():
    model = LoFiTransformer(layers=[{"width": 9}, {"rank": 2}]).fit(X, Y).model_
    found = named_forward(model.weights(), X, twin.ACTIVATIONS)
    np.testing.assert_allclose(found, model.transform(X), atol=1e-10)
    with pytest.raises(InputError, match="no readout"):
        lofistream.train(model, (X, Y))


@pytest.mark.parametrize("lift", ["hermite", "kernel"])
def test_a_lift_without_weights_is_named(lift):
    with pytest.raises(InputError, match=f"(?i)a {lift} lift, which has no form"):
        fitted([{"rank": 2, "lift": lift}]).weights()


def test_weights_that_do_not_fit_are_refused():
    model = fitted(NETWORKS["dense"])
    for weights, message in (
        (model.weights(fold=False), r"0.weight has shape \(4, 84\)"),
        ({"1.bias": np.full(8, np.nan)}, "NaN"),
        ({"weight": 1}, "No array is named"),
    ):
        with pytest.raises(InputError, match=message):
            model.with_weights(weights)


def test_importance_is_the_change_from_holding_a_unit_at_its_mean(device):
    model = fitted([CONV | {"activation": "tanh", "pool": 2, "pooling": "mean"}])
    importance, z = model.importance(X), model.transform(X)
    top = model.readout.scores.coefficients.reshape(z.shape[1:])
    changes = ((z - z.mean(axis=(0, 1, 2))) * top).sum(axis=(1, 2))
    assert list(importance) == ["input", "0"]
    np.testing.assert_allclose(importance["0"], (changes**2).mean(axis=0), rtol=1e-8)
    nudged = X.copy()
    nudged[:, 2, 3, 1] -= 1e-6 * (X - X.mean(axis=0))[:, 2, 3, 1]
    change = (model.scores(nudged) - model.scores(X)) / 1e-6
    assert importance["input"][2, 3, 1] == pytest.approx((change**2).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "y", "readout"), [("dense", Y, "ridge"), ("pooled", CLASSES, "logistic")]
)
def test_a_warm_start_begins_at_the_model_and_improves_on_it(name, y, readout):
    model = fitted(NETWORKS[name], y)
    trained = lofistream.train(model, (X, y), test=(X, y), steps=5, batch=None, snapshots=[0])
    np.testing.assert_allclose(trained.snapshots[0].scores(X), model.scores(X), atol=1e-9)
    assert trained.losses[-1] < 0.99 * trained.losses[0]
    assert ("log_loss" in trained.result["test"]) == (readout == "logistic")
    assert trained.predict(X).dtype.kind == model.predict(X).dtype.kind
    assert "penalty" not in repr(trained)
    again = model.with_weights(trained.weights())
    np.testing.assert_allclose(again.scores(X), trained.scores(X), atol=1e-12)
