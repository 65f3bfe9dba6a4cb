import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lofistream.arrays.cuda.blas import gemm, tensor_cores
from lofistream.arrays.cuda.fused import column_sums, fused, row_sums
from lofistream.arrays.device import to_device
from lofistream.arrays.kernels import matmul

pytestmark = pytest.mark.gpu
sizes = st.sampled_from([1, 2, 7, 8, 33, 300])
layouts = st.sampled_from(["rows", "columns", "padded", "every other", "reversed"])


def laid_out(values, layout):
    """`values` on the device, as a view with that layout's strides."""
    wide = to_device(np.full([2 * n + 1 for n in values.shape], np.nan, values.dtype), "cuda")
    rows, columns = values.shape
    view = {
        "rows": wide[:rows, :columns].copy(),
        "columns": wide[:rows, :columns].T.copy().T,
        "padded": wide[1 : rows + 1, 1 : columns + 1],
        "every other": wide[1::2, 1::2],
        "reversed": wide[:rows, :columns][::-1],
    }[layout]
    view[...] = to_device(values, "cuda")
    return view


@given(sizes, sizes, sizes, layouts, layouts, st.sampled_from(["f4", "f8"]), st.booleans())
def test_a_product_of_any_layout_matches_numpy(rows, depth, columns, first, second, dtype, add):
    shapes = ((rows, depth), (depth, columns), (rows, columns))
    a, b, c = (np.random.default_rng(s).standard_normal(s).astype(dtype) for s in shapes)
    found = gemm(laid_out(a, first), laid_out(b, second), laid_out(c, "padded"), add=add)
    np.testing.assert_allclose(found.get(), a @ b + add * c, atol=2000 * np.finfo(dtype).eps)


@given(sizes, sizes, layouts)
def test_fused_steps_and_sums_of_any_layout_match_numpy(rows, columns, layout):
    x = np.random.default_rng(rows).standard_normal((rows, columns))
    placed, per_row, per_column = laid_out(x, layout), *to_device((x[:, :1], x[0]), "cuda")
    np.testing.assert_allclose(row_sums("x * x", placed, float).get(), (x * x).sum(axis=1))
    np.testing.assert_allclose(column_sums("x * x", placed).get(), (x * x).sum(axis=0))
    fused("gain * x + r * c", placed, x=placed, r=per_row, c=per_column, gain=3)
    np.testing.assert_allclose(placed.get(), 3 * x + x[:, :1] * x[0], atol=1e-12)


def test_shapes_that_a_kernel_would_read_past_are_refused():
    square, row = to_device((np.ones((3, 3)), np.ones((1, 4))), "cuda")
    with pytest.raises(ValueError, match="broadcast"):
        fused("x", square, x=row)
    with pytest.raises(ValueError, match="multiply"):
        matmul(square, row)


def test_tensor_cores_round_our_products_only_and_only_while_asked():
    x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    exact, placed = x.astype(float) @ x.astype(float), to_device(x, "cuda")

    def error(product):
        return np.linalg.norm(product.get() - exact) / np.linalg.norm(exact)

    with tensor_cores(True):
        assert 1e-5 < error(matmul(placed, placed)) < 1e-3
        assert error(placed @ placed) < 2e-6
    assert error(matmul(placed, placed)) < 2e-6
