"""The gradient trainer, against plain loops and finite differences."""

import tracemalloc
from dataclasses import astuple, replace

import numpy as np
import pytest
import twin
import twin_descent
from hypothesis import given, settings
from hypothesis import strategies as st

from lofistream import Execution, InputError
from lofistream.arrays.tile import Tile
from lofistream.data.epochs import Epochs
from lofistream.data.selection import Window
from lofistream.engine import planner
from lofistream.engine.footprint import PROCESS_BYTES
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.features.activations import ACTIVATIONS
from lofistream.features.base import apply_maps
from lofistream.features.convolution import ConvLift, Patches
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network, weights_of
from lofistream.features.positions import Normalize, Pool
from lofistream.features.slopes import slope
from lofistream.features.updates import UpdateRule
from lofistream.lofi.training.descending import plan_training, train_network
from lofistream.lofi.training.settings import TrainingSettings
from lofistream.sums.backpropagation import NetworkGradient

RNG = np.random.default_rng(0)
X = RNG.standard_normal((301, 6))
Y = np.sign(X[:, :1] * X[:, 1:2] + X[:, 2:3])


def layer(inputs, units, activation, bias=True, gain=1.0):
    rng = np.random.default_rng(inputs + units)
    matrix = rng.standard_normal((inputs, units)) / np.sqrt(inputs)
    return RandomLift(matrix, rng.standard_normal(units) / 3 if bias else None, activation, gain)


NETWORK = Network(
    (layer(6, 5, "softplus", gain=0.7), layer(5, 4, "tanh", False), layer(4, 1, "identity"))
)


def trained(network=NETWORK, data=(X, Y), where=None, observe=lambda n: n, **options):
    with Execution(**where or {}).runner() as runner:
        features = Features(open_data(data))
        return train_network(network, features, TrainingSettings(**options), runner, observe)


def assert_follows_the_twin(found, **options):
    o = TrainingSettings(**options)
    batch, frozen = o.batch or len(X), [index % 3 for index in o.frozen]
    order = Epochs(open_data((X, Y)), 10**6, o.seed if o.shuffle else None, o.shuffle_rows)
    firsts = [step // o.repeats * batch for step in range(o.steps)]
    batches = [(X[rows], Y[rows]) for rows in (order.origins(a, a + batch) for a in firsts)]
    rates = map(
        UpdateRule(o.steps, o.rate, schedule=o.schedule, warmup=o.warmup).rate_at, range(o.steps)
    )
    how = (o.loss, frozen, o.momentum, o.weight_decay, o.sphere)
    layers, losses = twin_descent.descend(map(astuple, NETWORK.layers), batches, rates, *how)
    for ours, theirs in zip(found.network.layers, layers, strict=True):
        for array, expected in zip(weights_of(ours), theirs, strict=False):
            np.testing.assert_allclose(array, expected, atol=1e-10)
    np.testing.assert_allclose(found.losses, losses, atol=1e-10)


@settings(max_examples=30)
@given(st.data())
def test_both_routes_take_the_plain_loops_steps(data):
    def one(*values):
        return data.draw(st.sampled_from(values))

    options = {
        "batch": one(1, 7, 32, 50, None),
        "repeats": one(1, 2, 3),
        "loss": one("squared", "correlation", "logistic"),
        "frozen": one([], [0], [1], [-1, -2]),
        "schedule": one("constant", "cosine"),
        "warmup": one(0, 3),
        "momentum": one(0, 0, 0.6),
        "shuffle": one(True, False),
        "shuffle_rows": one(None, 100),
        "snapshots": one([], [0, 3, 4]),
        "route": one("loop", "loop", "passes"),
        **one({}, {"sphere": True}, {"weight_decay": 0.3}),
    }
    options |= {"steps": 7 if options["route"] == "passes" else 20, "rate": 0.1}
    assert_follows_the_twin(trained(**options), **options)


@pytest.mark.parametrize(("batch", "steps"), [(1, 400), (11, 60), (100, 5), (None, 3)])
def test_batches_go_by_row_number_whatever_the_tiles(batch, steps, device, monkeypatch):
    monkeypatch.setattr(planner, "TILE_ROWS", {"cpu": 150 if batch == 1 else 37, "cuda": 37})
    options = {
        "batch": batch,
        "steps": steps // (1 + 3 * (device == "cuda" and steps > 9)),
        "rate": 0.05,
    }
    assert_follows_the_twin(trained(**options), **options)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("route", ["loop", "passes"])
def test_workers_take_the_same_steps(client, route):
    options = {"batch": 120, "steps": 4, "repeats": 2, "rate": 0.1, "route": route}
    assert_follows_the_twin(trained(where={"client": client}, **options), **options)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"step"}))
def test_slopes_are_the_derivatives(name):
    t, function = np.linspace(-4, 4, 40)[None], twin.ACTIVATIONS[name]
    expected = (function(t + 1e-6) - function(t - 1e-6)) / 2e-6
    np.testing.assert_allclose(slope(t, name), expected, atol=1e-7)
    assert slope(t.astype(np.float32), name).dtype in (np.float32, bool)


def test_softplus_keeps_its_second_order_near_zero():
    t = np.array([-1e-4, 1e-4], np.float32)
    np.testing.assert_allclose(ACTIVATIONS["softplus"](t.copy()) - t / 2, t * t / 8, rtol=0.01)


@pytest.mark.parametrize(
    ("activation", "pooling", "padding"),
    [("relu", "max", "same"), ("gelu", "max", "valid"), ("sigmoid", "mean", "same")],
)
def test_a_convolutions_gradient_matches_finite_differences(activation, pooling, padding):
    rng = np.random.default_rng(1)
    x, y = rng.standard_normal((9, 9, 14, 2)), rng.standard_normal((9, 3))
    x[:, :6] = 0.5  # whole windows tie
    first = Patches((9, 14), (3, 2), (1, 2), padding)
    low = ConvLift(layer(12, 4, activation, gain=0.5), first, Pool((2, 1), pooling))
    second = Patches(low.sides, (2, 3), (1, 1), padding)
    high = ConvLift(layer(24, 3, activation, False), second, Pool((1, 1), "max"))
    after = Pool((1, 2), pooling)
    top = layer(3 * int(np.prod(after.sides(high.sides))), 3, "identity")
    network = Network((low, high, after, Normalize(), top))

    def loss(network):
        return ((apply_maps(network.steps, Tile(0, {"x": x}))["x"] - y) ** 2).sum() / 18

    statistic = NetworkGradient(network)
    value, gradients = statistic.finish(statistic.add(None, Tile(0, {"x": x, "y": y})), 9)
    assert value == pytest.approx(loss(network))
    for index, own in enumerate(network.layers):
        for name, gradient in zip(("matrix", "bias"), gradients[index], strict=False):
            along, ends, layers = rng.standard_normal(gradient.shape), [], network.layers
            for step in (1e-7, -1e-7):
                layers[index] = replace(own, **{name: getattr(own, name) + step * along})
                ends.append(loss(network.with_layers(layers)))
            assert (gradient * along).sum() == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-5)


def test_schedules_warm_up_and_decay():
    def rates(schedule):
        return [UpdateRule(6, 2.0, schedule=schedule, warmup=2).rate_at(step) for step in range(6)]

    np.testing.assert_allclose(rates("constant"), [1, 2, 2, 2, 2, 2])
    np.testing.assert_allclose(rates("linear"), [1, 2, 2, 1.5, 1, 0.5])
    np.testing.assert_allclose(rates("cosine"), [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5])
    np.testing.assert_allclose(rates("inverse-root")[2::2], [2, 2**0.5])


@settings(max_examples=15)
@given(st.integers(2, 200), st.integers(1, 500), st.integers(1, 70))
def test_each_epoch_has_every_row_once(count, buffer_rows, strips):
    source = open_data((np.arange(count), np.arange(count)))
    epochs = Epochs(source, 3 * count, 5, buffer_rows, strips)
    rows = epochs.reader()(0, 3 * count)["x"]
    assert (np.sort(rows.reshape(3, count)) == np.arange(count)).all()
    assert (rows == epochs.origins(0, 3 * count)).all()
    assert (Window(epochs, count - 1, 2 * count).reader()(1, 3)["y"] == rows[count:][:2]).all()


def test_a_store_sorted_by_class_gives_mixed_batches():
    classes = np.arange(200_000) // 20_000
    seen = Epochs(open_data((classes, classes)), 400_000, 0, 5000).reader()(0, 400_000)["y"]
    shares = (seen.reshape(-1, 1000, 1) == np.arange(10)).mean(axis=1)
    assert np.abs(shares - 0.1).max() < 0.05
    assert (seen[:200_000] != seen[200_000:]).mean() > 0.8


@pytest.mark.parametrize("route", ["loop", "passes"])
def test_training_resumes_bit_for_bit(route, tmp_path, monkeypatch):
    monkeypatch.setattr("lofistream.engine.checkpoints.SAVE_SECONDS", 0)
    monkeypatch.setattr("lofistream.engine.checkpoints.MOST_SHARE", 1e9)
    options = {"steps": 4, "batch": 20, "rate": 0.1, "momentum": 0.5, "repeats": 2, "route": route}
    options["snapshots"], seen = [1, 3], []

    def attempt(observe):
        with Execution().runner() as runner, runner.checkpoints.stage(tmp_path):
            features = Features(open_data((X, Y)))
            return train_network(NETWORK, features, TrainingSettings(**options), runner, observe)

    def interrupting(network):
        seen.append(network)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return network

    with pytest.raises(KeyboardInterrupt):
        attempt(interrupting)
    resumed, straight = attempt(interrupting), trained(**options)
    assert len(seen) == 3  # the first snapshot was not taken again
    assert (resumed.losses == straight.losses).all()
    for step in (1, 3):
        assert (
            resumed.snapshots[step].layers[0].matrix == straight.snapshots[step].layers[0].matrix
        ).all()


@pytest.mark.parametrize(("route", "batch"), [("loop", 1), ("loop", 64), ("passes", 64)])
def test_training_stays_within_its_planned_memory(route, batch):
    wide = Network((layer(700, 700, "relu"), layer(700, 1, "identity")))
    features = Features(open_data((RNG.standard_normal((200, 700)), Y[:200])))
    asked = TrainingSettings(
        steps=2, rate=0.01, batch=batch, route=route, momentum=0.5 * (batch > 1)
    )
    with Execution().runner() as runner:
        planned = plan_training(wide, features, asked, runner.resources)[1].estimate.memory
        tracemalloc.start()
        try:
            train_network(wide, features, asked, runner)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak <= planned - PROCESS_BYTES


def test_small_batches_loop_and_large_ones_are_passes():
    wide = Network((layer(500, 500, "relu"), layer(500, 1, "identity")))
    features = Features(
        open_data((np.broadcast_to(0.0, (10**7, 500)), np.broadcast_to(0.0, 10**7)))
    )
    resources = replace(Execution(memory="8GB").planned_resources(), workers=8, in_process=False)

    def route(batch):
        return plan_training(
            wide, features, TrainingSettings(steps=9, rate=1, batch=batch), resources
        )

    assert [route(batch)[0] for batch in (1, 512, 10**6, None)] == ["loop"] * 2 + ["passes"] * 2
    assert route(None)[1].estimate.passes == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 1e4, "batch": 1}, r"diverged .*rate = 1e\+04"),
        ({"rate": 1e4, "batch": 50}, "diverged"),
        ({"rate": 1e4}, "diverged after step"),
        ({"batch": 302}, "there are 301 rows"),
        ({"frozen": [3]}, "no layer 3"),
        ({"frozen": [0, 1, -1]}, "nothing to train"),
        ({"data": (X, X)}, "has 1 output"),
        ({"data": (np.where(X[77, 0] == X, np.nan, X), Y), "batch": 5}, "x, row 77"),
        ({"network": Network((layer(6, 1, "step"),))}, "no gradient"),
    ],
)
def test_what_cannot_be_trained_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        trained(**{"steps": 300, "rate": 0.01} | options)
