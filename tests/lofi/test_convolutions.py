"""Convolutional layers against explicit patches and the dense twin."""

from pathlib import Path

import numpy as np
import pytest
import twin_convolutions as twin
from hypothesis import assume, given
from hypothesis import strategies as st
from samples import fit, write_store
from twin import ACTIVATIONS

import lofistream
from lofistream import InputError
from lofistream.arrays.tile import Tile
from lofistream.data.selection import Mirrored
from lofistream.engine.inputs import open_data
from lofistream.features.convolution import ConvLift, Patches, SamplePositions
from lofistream.features.lift import RandomLift
from lofistream.features.positions import Pool, tile_fields

PIPELINES = Path(__file__).parents[2] / "pipelines"


def images(rows, shape=(7, 10, 3), classes=2, seed=0):
    """A class sets the contrast of one channel, and the brightness of another."""
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((rows, *shape)), np.arange(rows) % classes
    x[np.arange(rows), ..., y % shape[-1]] *= 1.5
    x[np.arange(rows), ..., (y + 1) % shape[-1]] += 0.2
    return x, y


def conv(width, **more):
    return {"lift": "conv", "width": width, **more}


NETWORKS = {
    "pooled before the filter": [conv(12), conv(10, rank=4, pool=[2, 3]), {"rank": 3, "width": 20}],
    "pooled after it": [
        conv(9, kernel_size=[2, 5]),
        conv(8, rank=4, linear=False, filter_pool=2, normalize=True),
        {"rank": 3, "deflate": True, "filter_pool": [1, 2], "filter_pooling": "mean"},
    ],
    "options": [
        conv(9, rank=1, whiten="full", stride=[1, 2], padding="valid", activation="tanh", bias=0.5),
        conv(7, normalize=True, whiten="centred", pool=2, pooling="mean", store="lifted"),
        {"flatten": True, "rank": 4, "width": 15},
    ],
    "sequences": [conv(12, kernel_size=2, stride=2), conv(9, rank=3, pool=2), {"width": 11}],
}


@pytest.fixture
def _small_slabs(monkeypatch):
    """Several slabs a tile, and no map narrow enough to be formed whole."""
    monkeypatch.setattr("lofistream.features.positions._CACHED_BYTES", 2**18)
    monkeypatch.setattr("lofistream.sums.positions._WIDEST_FORMED", 1000)


def assert_matches_twin(folder, name, classes, route, **more):
    shape, layers = (13, 4) if name == "sequences" else (7, 10, 3), NETWORKS[name]
    (x, y), test = images(90, shape, classes), images(20, shape, classes, seed=1)
    solver = {"route": route, "tolerance": 1e-11}
    fit(folder, (x, y), test, layers, solver=solver, readout={"penalty": 0.01}, **more)
    model = lofistream.load(folder / "out")
    if "data" in more:
        x, y = np.concatenate([x, x[:, :, ::-1]]), np.tile(y, 2)
    targets = np.eye(classes)[y] if classes > 2 else 2.0 * y[:, None] - 1
    seeds = [lofistream.Pipeline(data={"train": ""}).stream_seed("lift", i) for i in range(3)]
    eigenvalues, outputs, scores = twin.network(x, targets, test[0], layers, seeds)
    for index, (values, output) in enumerate(zip(eigenvalues, outputs, strict=True)):
        if values is not None:
            np.testing.assert_allclose(model.layers[index].eigenvalues, values, rtol=1e-7)
        np.testing.assert_allclose(model.transform(test[0], layer=index), output, atol=1e-6)
    np.testing.assert_allclose(model.scores(test[0]), scores, atol=1e-5)


@pytest.mark.usefixtures("_many_lanes", "_small_slabs")
@pytest.mark.parametrize(
    ("name", "classes", "route", "device"),
    [
        pytest.param("pooled before the filter", 3, "dense", "cuda", marks=pytest.mark.gpu),
        pytest.param("pooled after it", 2, "matrix-free", "cuda", marks=pytest.mark.gpu),
        ("options", 2, "dense", "cpu"),
        ("sequences", 3, "matrix-free", "cpu"),
    ],
    indirect=["device"],
)
def test_a_network_matches_its_twin(name, classes, route, device, tmp_path):
    assert_matches_twin(tmp_path, name, classes, route)


@pytest.mark.usefixtures("_many_lanes")
def test_flipped_rows_on_workers_match_the_twin_of_both_images(tmp_path, client):
    more = {"data": {"flip": True}, "where": {"client": client}}
    assert_matches_twin(tmp_path, "pooled before the filter", 2, "dense", **more)


@given(st.data(), st.integers(1, 3), st.sampled_from(["same", "valid"]))
def test_any_convolution_matches_explicit_patches(data, axes, padding):
    def sizes(least, most):
        return tuple(data.draw(st.integers(least, most)) for _ in range(axes))

    patches = Patches(sizes(3, 7), sizes(1, 4), sizes(1, 3), padding)
    pool = Pool(sizes(1, 2), data.draw(st.sampled_from(["max", "mean"])))
    assume(min(pool.sides(patches.counts)) > 0)
    name, rng = data.draw(st.sampled_from(list(ACTIVATIONS))), np.random.default_rng(0)
    x, matrix = rng.normal(size=(3, *patches.sides, 2)), rng.normal(size=(2 * patches.taps, 4))
    lift, tile = (
        ConvLift(RandomLift(matrix, matrix[0], name, 0.5), patches, pool),
        Tile(0, {"x": x}),
    )
    z = twin.patches(x, patches.kernel, patches.stride, padding) @ matrix + matrix[0]
    wide = 0.5 * ACTIVATIONS[name](z)
    expected = twin.pool(wide, pool.window, pool.kind)
    np.testing.assert_allclose(lift(tile)["x"], expected, atol=1e-12)
    np.testing.assert_allclose(pool(Tile(0, {"x": wide}))["x"], expected, atol=1e-12)
    assert lift.fields(tile_fields(tile))["x"].shape == expected.shape[1:]
    sampled = SamplePositions(5, 1)(lift(tile))["x"]
    np.testing.assert_allclose(SamplePositions(5, 1, lift)(tile)["x"], sampled, atol=1e-12)


def test_sampled_positions_are_uniform_and_do_not_depend_on_the_tile():
    tile = Tile(7, {"x": np.tile(np.arange(12).reshape(3, 4, 1), (3000, 1, 1, 1))})
    sample = SamplePositions(4, seed=5)
    chosen = sample(tile)["x"]
    np.testing.assert_array_equal(np.concatenate([sample(t)["x"] for t in tile.split(70)]), chosen)
    np.testing.assert_allclose(np.bincount(chosen.ravel()), 1000, rtol=0.1)


def test_a_filter_of_sampled_positions_is_near_that_of_all(tmp_path):
    def first_filter(**more):
        layers = [conv(8, pool=2), {"rank": 1, **more}]
        return fit(tmp_path, images(2000), None, layers, readout={"kind": "none"}).layers[1]

    whole, sampled = first_filter(), first_filter(positions=6)
    assert 0 < abs(sampled.eigenvalues[0] / whole.eigenvalues[0] - 1) < 0.15
    assert (sampled.linear.T @ whole.linear).item() > 0.99


def test_the_noise_edge_draws_one_null_label_for_each_image(tmp_path):
    # Were each position given its own, the edge would be √64 times too low.
    x, y = np.random.default_rng(0).normal(size=(200, 1, 1, 6)), np.arange(200) % 2
    x[y == 1, ..., 0] *= 3

    def edge(side):
        train, layers = (np.tile(x, (1, side, side, 1)), y), [conv(2, rank=1, null_draws=3)]
        model = fit(tmp_path / str(side), train, None, layers, readout={"kind": "none"})
        return model.layers[0].filter.noise_edge

    assert edge(8) == pytest.approx(edge(1), rel=1e-6)


def test_one_position_and_a_kernel_of_one_make_a_dense_layer_without_its_scale(tmp_path):
    (x, y), none = images(100, (1, 1, 6)), {"kind": "none"}
    dense = fit(tmp_path, (x, y), None, [{"rank": 2, "width": 9}], readout=none)
    expected = dense.transform(x) * dense.layers[0].scale
    model = fit(tmp_path, (x, y), None, [conv(9, rank=2, kernel_size=1)], readout=none)
    np.testing.assert_allclose(model.transform(x)[:, 0, 0], expected, atol=1e-12)
    assert "relu of 1 × 1 patches" in repr(model)


@given(st.integers(0, 9), st.integers(1, 10))
def test_any_range_of_mirrored_rows_alternates_images_and_their_mirrors(start, count):
    x, y = images(10, (2, 3, 2), classes=10)
    rows = Mirrored(open_data((x, y))).part(start, start + count).reader()(start, start + count)
    for place, row in enumerate(range(start, start + count)):
        np.testing.assert_array_equal(rows["x"][place], x[row // 2, :, :: -1 if row % 2 else 1])
        assert rows["y"][place] == row // 2


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([conv(4, pool=8)], r"layers.0.pool is 8 × 8, but the map there is only 7 × 10"),
        ([conv(4, kernel_size=9, padding="valid")], "kernel_size is 9 × 9"),
        ([conv(4, stride=[1, 2, 3])], "has 3 sizes.*2 axes"),
        ([conv(4), {"rank": 5}], "layers.1.rank is 5, above the 4"),
        ([{"width": 4}, conv(4)], "flat row of 4 values. Put convolutions before"),
        ([conv(4), {"rank": 1, "refine": 10}], "flatten = true"),
        ([{"width": 4, "pool": 2}], "pool belongs to a convolution"),
        ([{"lift": "conv", "rank": 1}], "needs a width"),
        ([conv(4, flatten=True)], "leaves no positions"),
        ([conv(4, kernel_size=0)], "sizes from 1"),
        ([conv(4, pool=2.5)], "whole number"),
    ],
)
def test_a_shape_that_cannot_work_is_refused_before_x_is_read(layers, message, tmp_path):
    x, y = images(10)
    with pytest.raises((InputError, ValueError), match=message):
        fit(tmp_path, (x * np.nan, y), None, layers)


def test_flat_rows_cannot_be_flipped(tmp_path):
    with pytest.raises(InputError, match=r"data\.flip mirrors images"):
        fit(tmp_path, images(10, (5,)), data={"flip": True})


@pytest.mark.parametrize(
    ("name", "side"),
    [("cifar10-conv-paper", 32), ("cifar10-conv-backlofi", 32), ("celeba", 64)],
)
def test_the_published_networks_are_planned_without_storing_a_wide_map(name, side, tmp_path):
    classes = np.array(["airplane", "automobile", "ship", "truck", "cat"] * 30)
    y = classes if side == 32 else classes == "cat"
    store = write_store(tmp_path / "made-up.zarr", np.zeros((150, side, side, 3), "u1"), y)
    paths = {"data.train": store, "data.test": store}
    planned = lofistream.plan(PIPELINES / f"{name}.toml", set=paths, memory="4GB")
    assert not any(planned.lifted[:-1])
    assert planned.total.operations > 150 * 5e8
