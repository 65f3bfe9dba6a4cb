"""Backward correction against its dense twin, and its guards."""

import tracemalloc

import numpy as np
import pytest
import twin
import twin_convolutions
from samples import fit, quadratic_rows, without_times
from scipy import special

import lofistream
from lofistream import InputError, LofiWarning
from lofistream.arrays.tile import Tile
from lofistream.data.labels import Labels
from lofistream.engine.stopping import WARNED
from lofistream.errors import Stopped
from lofistream.features.backward import Backward
from lofistream.features.positions import Pool
from lofistream.features.reversible import DenseLift, Weights
from lofistream.lofi.correction.swapping import Swapping
from lofistream.lofi.outputs import Pull
from lofistream.naming import split_seed

TRAIN, TEST = quadratic_rows(600), quadratic_rows(300, seed=1)
CLASSES = TRAIN[0], np.digitize(TRAIN[1], [0, 1])
LAYERS = [{"rank": 7, "width": 40}, {"rank": 7, "width": 30}]


@pytest.mark.parametrize("activation", ["relu", "gelu", "relu01"])
def test_the_signal_is_the_gradient_of_the_weighted_scores(activation):
    rng = np.random.default_rng(0)
    x, y, bias, top = (rng.standard_normal(shape) for shape in ((9, 6), (9, 2), 6, (6, 2)))
    weights = [Weights(*rng.standard_normal((2, 6, 6)) / 2, 1.0, None) for _ in range(3)]
    lifts, pull = (DenseLift(bias, activation, 0.7),) * 3, Pull(Labels((2,)), np.zeros(2))
    tile = Backward(lifts, tuple(weights), pull, top)(Tile(0, {"x": x, "y": y}))

    def score(nudge):
        z = x
        for index, each in enumerate(weights):
            h = z @ each.basis @ each.matrix + bias + nudge * (index == 1)
            z = 0.7 * twin.ACTIVATIONS[activation](h)
        return (z @ top * y).sum(1)

    slopes = [(score(nudge) - score(-nudge)) / 2e-6 for nudge in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(tile["signal1"], np.transpose(slopes), atol=1e-7)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(
    ("train", "route", "signal", "device"),
    [(TRAIN, "matrix-free", "label", "cpu"), (CLASSES, "dense", "residual", "cuda")],
    indirect=["device"],
)
def test_a_round_matches_its_twin(train, route, signal, device, tmp_path, client):
    layers, (x, y) = [*LAYERS, {"rank": 7, "width": 20, "lift": "sorf"}], train
    readout = {"penalty": 0.5, "kind": "ridge" if train is TRAIN else "logistic"}
    job = {"solver": {"route": route, "tolerance": 1e-10}, "readout": readout}
    forward = fit(tmp_path, train, None, layers, {"standardize": False}, **job)
    job["correction"] = {"rounds": 1, "fraction": 0.25, "guard": False, "signal": signal}
    job["where"] = {"client": client} if device == "cpu" else {}
    fit(tmp_path, train, None, layers, {"standardize": False}, **job)
    model = lofistream.load(tmp_path / "out")
    assert model.result["stages"][:4] == forward.result["stages"][:4]

    w = (y - y.mean())[:, None]
    if train is CLASSES:
        w = np.eye(3)[y] - special.softmax(forward.scores(x), axis=1)
    seed = lofistream.Pipeline(data={"train": ""}).stream_seed("lift", "correction")
    rngs = [np.random.default_rng(split_seed(split_seed(seed, 1), i)) for i in range(2)]
    entries = [
        rng.standard_normal((2, p), np.float32) for rng, p in zip(rngs, (40, 30), strict=True)
    ]
    lifts = [layer.lift.matrix * np.sqrt(layer.lift.width) for layer in forward.layers]
    bases, top = [layer.basis for layer in forward.layers], forward.readout.scores.coefficients
    z = x
    for matrix in twin.swap_round(x, w, bases, lifts, top, 2, 0.25, entries):
        z = np.maximum(z @ matrix, 0) / np.sqrt(matrix.shape[1])
    np.testing.assert_allclose(model.transform(x), z, atol=1e-6)
    assert abs(forward.transform(x) - z).max() > 0.01


def test_the_guard_keeps_only_what_helps_and_a_stopped_run_gives_the_same_bits(
    tmp_path, monkeypatch
):
    forward = fit(tmp_path, TRAIN, TEST, LAYERS)
    correction = {"rounds": 3, "held_fraction": 0.3, "step": 0.5}
    model = fit(tmp_path, TRAIN, TEST, LAYERS, correction=correction)
    rounds = model.result["correction"]["rounds"]
    losses = np.array([each["held_loss"] for each in rounds])
    assert [each["kept"] for each in rounds] == list(losses == np.minimum.accumulate(losses))
    assert model.result["test"]["mse"] < 0.9 * forward.result["test"]["mse"]

    for stage in model.result["stages"][-2:]:
        (tmp_path / f"out/model/{stage}.zarr").rename(tmp_path / stage)
    steps = []

    def step(_, label, seconds=0):
        steps.append(label)
        if label == "correction: round 2" and steps.count(label) == 1:
            WARNED.set()

    monkeypatch.setattr("lofistream.engine.progress.Progress.step", step)
    with pytest.raises(Stopped):
        fit(tmp_path, TRAIN, TEST, LAYERS, correction=correction)
    WARNED.clear()
    resumed = fit(tmp_path, TRAIN, TEST, LAYERS, correction=correction)
    assert steps.count("correction: round 1") == 1
    assert without_times(resumed.result) == without_times(model.result)


def test_harmful_rounds_are_undone_and_without_the_guard_cannot_take_over(tmp_path):
    correction = {"rounds": 5, "step": 100, "fraction": 0.25}
    forward = fit(tmp_path, TRAIN, TEST, LAYERS)
    with pytest.warns(LofiWarning, match="No round of backward correction"):
        model = fit(tmp_path, TRAIN, TEST, LAYERS, correction=correction)
    assert [each.step for each in model.correction.rounds] == [0, 100, 50]
    assert model.result["test"] == forward.result["test"]

    correction |= {"step": 4, "guard": False}
    model = fit(tmp_path, TRAIN, TEST, LAYERS, correction=correction, readout={"penalty": 0.1})
    assert [weights.forward.sum() for weights in model.correction.weights] == [4, 4]
    # Pre-activations of mean square 1 give ReLU features of mean square ½.
    assert 0.2 < (model.transform(TRAIN[0]) ** 2).sum(1).mean() < 1.2


@pytest.mark.parametrize(
    ("layers", "more", "message"),
    [
        ([{"lift": "kernel"}, *LAYERS], {}, 'layer 0, which has lift = "kernel".*first_layer = 1'),
        ([LAYERS[0], {**LAYERS[1], "whiten": "std"}], {}, "layer 1, which has whiten"),
        ([{"lift": "conv", "width": 5}] * 2, {}, "layer 1, which has no rank"),
        (LAYERS[:1], {}, "between two layers"),
        (LAYERS, {"readout": {"kind": "polynomial"}}, "ridge or logistic"),
        ([{"rank": 2, "width": 9}] * 2, {}, "Raise layers.0.rank"),
        (LAYERS, {"data": {"rows": 50}}, "5 held-out rows"),
    ],
)
def test_what_it_cannot_correct_is_refused_by_name(layers, more, message, tmp_path):
    with pytest.raises((InputError, ValueError), match=message):
        fit(tmp_path, TRAIN, None, layers, correction={"rounds": 1}, **more)
    assert not (tmp_path / "out").exists()


def test_the_papers_preset_changes_only_defaults():
    pipeline = lofistream.Pipeline(data={"train": ""}, preset="paper", correction={"guard": True})
    resolved = pipeline.resolved("regression", "float32", generated=False).correction
    assert (resolved.signal, resolved.guard) == ("label", True)


CONV = {"lift": "conv", "width": 5}
MAPS = {
    "BackLoFi's": [CONV, {**CONV, "rank": 3, "pool": 2}, {"rank": 3, "width": 6}],
    "flattened": [CONV, {"rank": 3, "width": 6, "flatten": True}],
    "two convolutions": [
        {**CONV, "rank": 3, "stride": [2, 1], "pool": [1, 2], "pooling": "mean"},
        {
            **CONV,
            "rank": 3,
            "filter_pool": [2, 1],
            "normalize": True,
            "kernel_size": 2,
            "activation": "gelu",
        },
        {"rank": 3, "width": 6, "flatten": True},
    ],
}


@pytest.mark.parametrize(
    ("name", "route", "device"),
    [
        ("BackLoFi's", "dense", "cpu"),
        ("flattened", "dense", "cpu"),
        ("two convolutions", "matrix-free", "cuda"),
    ],
    indirect=["device"],
)
def test_a_round_on_maps_matches_finite_differences(name, route, device, tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.features.positions._CACHED_BYTES", 2**18)  # several slabs
    x, y = np.random.default_rng(0).standard_normal((60, 5, 4, 4)), TRAIN[1][:60]
    job = {"solver": {"route": route, "tolerance": 1e-10}, "readout": {"penalty": 0.5}}
    forward = fit(tmp_path, (x, y), None, MAPS[name], {"standardize": False}, **job)
    job["correction"] = {"rounds": 1, "guard": False}
    model = fit(tmp_path, (x, y), None, MAPS[name], {"standardize": False}, **job)

    fixed = "rank" not in MAPS[name][0]
    z, layers, weights = forward.transform(x, 0) if fixed else x, MAPS[name][fixed:], []
    for layer in forward.layers[fixed:]:
        lift = getattr(layer.lift, "lift", layer.lift)
        weights.append([layer.basis.copy(), lift.matrix.copy(), lift.gain, layer.scale])
    seed = lofistream.Pipeline(data={"train": ""}).stream_seed("lift", "correction")
    rngs = [np.random.default_rng(split_seed(split_seed(seed, 1), i)) for i in range(2)]
    w, top = y[:, None] - forward.scores(x), forward.readout.scores.coefficients
    twin_convolutions.swap_round(z, w, layers, weights, top, 0.25, rngs, int(not fixed))
    for layer, own in zip(layers, weights, strict=True):
        z = twin_convolutions.through(z, layer, *own[:3])[1]
    np.testing.assert_allclose(model.transform(x), z, atol=1e-5)
    assert abs(forward.transform(x) - z).max() > 0.01


def test_equal_maxima_share_the_signal():
    x, pool = np.array([[[1.0], [1], [0], [2], [9]]]), Pool((2,), "max")
    back = pool.back(x, pool(Tile(0, {"x": x}))["x"], np.array([[[4.0], [3]]]))
    assert back.ravel().tolist() == [2, 2, 0, 3, 0]


def test_a_round_never_holds_the_wide_maps_of_a_tile(tmp_path, monkeypatch):
    x, y = np.random.default_rng(0).standard_normal((64, 256, 1), np.float32), TRAIN[1][:64]
    wide = {"lift": "conv", "width": 400}
    run, peaks = Swapping.run, []

    def measured(*arguments):
        tracemalloc.start()
        try:
            return run(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(Swapping, "run", measured)
    job = {"correction": {"rounds": 1, "guard": False}, "readout": {"penalty": 1.0}}
    layers = [wide, {**wide, "rank": 3, "pool": 256}]
    fit(tmp_path, (x, y), None, layers, **job)
    assert max(peaks) < x.nbytes * wide["width"] / 4


def test_a_readout_in_float64_leaves_the_signals_in_float32(tmp_path, monkeypatch):
    call, dtypes = Backward.__call__, set()

    def noted(*arguments):
        tile = call(*arguments)
        dtypes.update(array.dtype.name for array in tile.arrays.values())
        return tile

    monkeypatch.setattr(Backward, "__call__", noted)
    job = {"correction": {"rounds": 1, "guard": False}, "readout": {"penalty": 1e-9}}
    model = fit(tmp_path, (TRAIN[0].astype(np.float32), TRAIN[1]), None, LAYERS, **job)
    assert (model.readout.precision, dtypes) == ("float64", {"float32"})
