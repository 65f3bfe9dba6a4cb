import numpy as np
import pytest
import twin
from samples import planted_rows, quadratic_rows

import lofistream
from lofistream import InputError, LofiWarning

pytestmark = pytest.mark.usefixtures("device")

both_routes = pytest.mark.parametrize("route", ["dense", "matrix-free"])


@both_routes
def test_the_oracle_of_two_quadratic_directions(route):
    x = np.random.default_rng(0).standard_normal((200_000, 8), np.float32)
    y = x[:, 0] + (x[:, 1] ** 2 - 1) - (x[:, 2] ** 2 - 1) / 2
    found = lofistream.directions((x, y), rank=2, route=route)
    np.testing.assert_allclose(found.eigenvalues, [2, -1], atol=0.06)
    np.testing.assert_allclose(found.vectors, np.eye(8)[:, 1:3], atol=0.03)
    np.testing.assert_allclose(lofistream.moments((x, y)).linear, np.eye(8)[0], atol=0.02)


@pytest.mark.usefixtures("_many_lanes")
@both_routes
@pytest.mark.parametrize(
    ("order", "dtype", "error"), [("largest", np.float32, 1e-5), ("magnitude", np.float64, 1e-10)]
)
def test_converged_directions_match_the_twin(route, order, dtype, error, client, device):
    x, y = quadratic_rows(4000, 560, dtype=dtype)
    y += 0.8 * x[:, 3] ** 2 + 0.6 * x[:, 4] ** 2 - 1.9  # the fourth largest stays in the bulk
    matrix = twin.moments(x, y)[1]
    values, vectors = twin.top_pairs(matrix, 4, order)
    where = {"client": client} if (order, device) == ("largest", "cpu") else {}
    found = lofistream.directions((x, y), 4, route=route, order=order, tolerance=1e-8, **where)
    assert (found.converged, found.resolved, found.route) == (True, 4, route)
    np.testing.assert_allclose(found.eigenvalues, values, rtol=error)
    assert twin.overlap(vectors, found.vectors) > 1 - error
    true = np.linalg.norm(
        matrix @ found.vectors.values - (found.vectors * found.eigenvalues).values, axis=0
    )
    np.testing.assert_allclose(found.residuals, true, atol=error)


@both_routes
def test_every_rank_up_to_the_width(route):
    spectrum = (-0.88) ** np.arange(28)
    data, axes = planted_rows(spectrum, repeats=2)
    for rank in range(1, 29):
        found = lofistream.directions(data, rank, route=route, tolerance=1e-9)
        np.testing.assert_allclose(found.eigenvalues, spectrum[:rank], atol=1e-10)
        assert twin.overlap(axes[:, :rank], found.vectors) > 1 - 1e-10


@both_routes
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("strong", [[2, -1], []])
def test_too_low_a_rank_gives_orthonormal_directions_and_says_so(route, strong, dtype):
    data, axes = planted_rows(np.r_[strong, np.zeros(60 - len(strong))], dtype=dtype)
    with pytest.warns(LofiWarning, match=f"only {len(strong)} of 5"):
        found = lofistream.directions(data, 5, route=route)
    vectors = found.vectors.values
    assert (found.numerical_rank, found.converged) == (len(strong), True)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(5), atol=1e-10)
    np.testing.assert_allclose(
        abs(axes[:, : len(strong)].T @ vectors), np.eye(5)[: len(strong)], atol=1e-5
    )


@both_routes
def test_eight_equal_eigenvalues_with_block_six(route):
    data, axes = planted_rows(np.r_[np.ones(8), 0.6 * (-0.9) ** np.arange(192)], dtype=np.float32)
    found = lofistream.directions(data, 10, route=route, block=6)
    assert twin.overlap(found.vectors, axes[:, :8]) > 0.9999


def test_a_cap_on_passes_is_reported_with_the_setting_to_raise():
    data, _ = planted_rows((-0.99) ** np.arange(300))
    with pytest.warns(
        LofiWarning, match="did not converge in 2 passes.*residual.*Raise max_passes"
    ):
        found = lofistream.directions(data, 20, route="matrix-free", max_passes=2)
    assert (found.converged, found.passes, found.sizes["direction"]) == (False, 2, 20)
    assert found.residuals.max() > 0.05
    assert lofistream.directions(data, 20, max_passes=2).converged  # by the dense route


def test_weights_are_used_as_given_unless_asked():
    x, y = quadratic_rows()
    squashed = np.tanh((y - y.mean()) / y.std())
    cases = [
        ({}, y),
        ({"center": True}, y - y.mean()),
        ({"weights": "tanh"}, squashed),
        ({"weights": "tanh", "center": True}, squashed - squashed.mean()),
        ({"weights": "numpy:cos"}, np.cos(y)),
    ]
    for options, w in cases:
        found = lofistream.moments((x, y), **options)
        np.testing.assert_allclose(found.quadratic, twin.moments(x, w)[1], atol=1e-12)


def test_a_lift_approaches_the_relu_kernel():
    x = np.random.default_rng(0).standard_normal((1, 5))
    found = lofistream.moments((x, np.ones(1)), lift={"width": 3000}, seed=3)
    assert np.trace(found.quadratic) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("rows", "message"), [(100, "above the 12 features"), (5, "above the 5 rows")]
)
def test_too_high_a_rank_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        lofistream.directions(quadratic_rows(rows), rank=13 if rows > 12 else 6)
