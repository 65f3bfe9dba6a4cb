import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.device import to_device, to_host
from lofistream.arrays.kernels import add_gram, weighted_product
from lofistream.arrays.symmetric import FLUSH_ROWS, GramSum


@given(
    st.integers(1, 300), st.sampled_from([3, 1024, 1031, 4099]), st.integers(1, 14), st.booleans()
)
def test_weighted_product_matches_the_plain_one_at_every_remainder(
    device, monkeypatch, rows, width, columns, small_kernels
):
    monkeypatch.setattr("lofistream.arrays.kernels.has_small_kernels", lambda: small_kernels)
    rng = np.random.default_rng(rows)
    z, w, block = (rng.standard_normal(shape) for shape in ((rows, width), rows, (width, columns)))
    found = to_host(weighted_product(*to_device((z, w, block), device)))
    np.testing.assert_allclose(found, (z.T * w) @ (z @ block), atol=1e-9)


@settings(max_examples=20)
@example(width=1030, batches=[(9, True), (0, True), (5, False)])
@given(st.integers(1, 600), st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=4))
def test_gram_sum_is_the_weighted_sum_of_outer_products(device, width, batches):
    rng = np.random.default_rng(width)
    total, expected = GramSum(to_device(np.zeros((1, width)), device)), np.zeros((width, width))
    for count, weighted in batches:
        rows, weights = rng.standard_normal((count, width)), rng.standard_normal(count)
        total.add(*to_device((rows, weights if weighted else None), device))
        expected += rows.T * (weights if weighted else 1) @ rows
    np.testing.assert_allclose(to_host(total.triangle().dense()), expected, atol=1e-11)


def test_float32_gram_error_does_not_grow_with_the_rows():
    rows = np.random.default_rng(0).uniform(1, 2, (512, 3)).astype(np.float32)
    total, repeats = GramSum(rows), 100 * FLUSH_ROWS // 512
    for _ in range(repeats):
        total.add(rows)
    exact = rows.astype(float).T @ rows.astype(float)
    np.testing.assert_allclose(total.triangle().dense(1 / repeats), exact, rtol=2e-6)


def test_rows_that_blas_would_misread_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        add_gram(np.zeros((3, 3)), np.ones((4, 6))[:, ::2])


def test_counter_rows_are_independent_standard_normals():
    x = normal_rows(7, np.arange(40_000), 5).astype(float)
    assert stats.kstest(x.ravel(), "norm").pvalue > 0.01
    for values in (x, x**2, np.hstack([x[1:], x[:-1]])):
        correlations = np.corrcoef(values.T)
        assert abs(correlations - np.eye(len(correlations))).max() < 0.025
    np.testing.assert_array_equal(normal_rows(7, np.array([39_999, 3]), 5), x[[39_999, 3]])
