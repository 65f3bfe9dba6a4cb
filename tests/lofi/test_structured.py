"""Structured lifts against explicit Hadamard matrices."""

import numpy as np
import pytest
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import fit, quadratic_rows
from scipy.linalg import hadamard

import lofistream
from lofistream.arrays.tile import Field, Tile
from lofistream.features.lift import RandomLift
from lofistream.features.structured import StructuredLift


def drawn(inputs, width, activation="identity", scale=1.0, bias=0.0):
    return StructuredLift.draw(Field((inputs,), np.dtype(float)), width, scale, activation, bias, 7)


@settings(max_examples=12)
@given(st.integers(1, 200), st.integers(1, 600), st.sampled_from(["tanh", "relu"]))
def test_it_is_three_signed_hadamard_transforms_a_block(inputs, width, activation):
    lift = drawn(inputs, width, activation, scale=3.0, bias=0.5)
    size, x = lift.signs.shape[2], np.random.default_rng(0).standard_normal((300, inputs))
    assert size == max(64, 2 ** np.ceil(np.log2(inputs)))
    steps = np.sign(lift.signs)[..., None] * hadamard(size) / np.sqrt(size)
    matrix = np.sqrt(size) * np.hstack(steps[0] @ steps[1] @ steps[2])[:inputs, :width]
    bias = lift.bias * (np.sqrt(width) if activation == "relu" else 1)
    expected = twin.ACTIVATIONS[activation](x @ matrix / 3 + bias) / np.sqrt(width)
    for form in (lift, lift.dense()):
        np.testing.assert_allclose(form(Tile(0, {"x": x}))["x"], expected, atol=1e-12)


@pytest.mark.parametrize("size", [64, 2048, 8192])
def test_a_block_is_orthogonal(size):
    x = np.random.default_rng(0).standard_normal((3, size))
    z = drawn(size, size)(Tile(0, {"x": x}))["x"]
    np.testing.assert_allclose(z @ z.T, x @ x.T, atol=1e-8)


def test_even_four_inputs_reach_the_kernel_of_a_gaussian_lift():
    g = np.random.default_rng(0).standard_normal((20, 4))
    z, kernel = drawn(4, 65_536, "relu")(Tile(0, {"x": g}))["x"], twin.kernel(g, g, "relu")
    assert np.linalg.norm(z @ z.T - kernel) < 0.01 * np.linalg.norm(kernel)


def test_a_pipeline_takes_the_transform_only_where_it_is_faster(tmp_path):
    x, y = quadratic_rows(60, 500)
    layers = [{"lift": "sorf", "width": 512}, {"rank": 2, "lift": "sorf", "width": 10}]
    fit(tmp_path, (x, y), None, layers, readout={"penalty": 1})
    model = lofistream.load(tmp_path / "out")
    assert [type(layer.lift) for layer in model.layers] == [StructuredLift, RandomLift]
    # Pre-activations have mean square 1, of which ReLU keeps half.
    assert (model.transform(x, 0) ** 2).sum(1).mean() == pytest.approx(0.5, rel=0.03)
