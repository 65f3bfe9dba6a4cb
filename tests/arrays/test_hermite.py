import itertools

import numpy as np
import pytest
import twin
from hypothesis import given
from hypothesis import strategies as st

from lofistream.arrays.counter import permuted
from lofistream.arrays.hermite import Hermite


def test_features_are_orthonormal_under_gauss_hermite_quadrature():
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    x = np.array(list(itertools.product(nodes, repeat=3)))
    mass = np.prod(list(itertools.product(weights / weights.sum(), repeat=3)), axis=1)
    z = np.hstack([np.ones((125, 1)), x, *(Hermite(3, degree).features(x) for degree in (2, 3))])
    np.testing.assert_allclose((z.T * mass) @ z, np.eye(1 + 3 + 6 + 10), atol=1e-12)


@given(st.integers(1, 21), st.sampled_from([2, 3]), st.integers(1, 40), st.integers(1, 9))
def test_products_equal_those_of_the_formed_features(inputs, degree, columns, rows):
    rng, hermite = np.random.default_rng(inputs), Hermite(inputs, degree)
    x, scores = rng.standard_normal((rows, inputs)), rng.standard_normal((columns, rows))
    block, z = rng.standard_normal((hermite.width, columns)), twin.hermite(x, degree)
    factors = hermite.factors(x)
    pairs = [
        (hermite.features(x), z),
        (hermite.square_norms(x), (z**2).sum(1)),
        (hermite.times(factors, hermite.pack(block)).T, z @ block),
        (hermite.unpack(hermite.transposed(factors, scores), columns), z.T @ scores.T),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_a_direction_of_degree_2_is_a_symmetric_matrix():
    rng = np.random.default_rng(0)
    x, matrix = rng.standard_normal((9, 6)), rng.standard_normal((6, 6))
    matrix += matrix.T
    flat = (matrix * np.where(np.eye(6), 1, np.sqrt(2)))[np.tril_indices(6)]
    expected = (np.einsum("ri,ij,rj->r", x, matrix, x) - np.trace(matrix)) / np.sqrt(2)
    np.testing.assert_allclose(Hermite(6, 2).features(x) @ flat, expected)


@pytest.mark.parametrize("count", [1, 2, 54, 255, 256, 257, 5000])
def test_a_permutation_reaches_every_number_once(count):
    assert sorted(permuted(7, np.arange(count), count).tolist()) == list(range(count))
