import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import planted_matrix
from scipy.sparse.linalg import eigsh
from twin import overlap, top_pairs

from lofistream.arrays.device import to_device
from lofistream.linalg.convergence import Goal, Ritz
from lofistream.linalg.lanczos import Lanczos


def solve(
    matrix,
    rank,
    block,
    *,
    device="cpu",
    order="magnitude",
    tight=False,
    tolerance=1e-9,
    seed=0,
    steps=3000,
):
    """With tolerance=None, the stopping rule that the matrix-free route has by default."""
    width = len(matrix)
    goal = Goal(rank, order, tolerance or 1e-2, None if tolerance else 3e-3, 1e-13)
    block = min(block, width)
    capacity = Lanczos.least_capacity(width, rank, block) if tight else width
    lanczos, held = Lanczos(goal, width, block, capacity, seed), []
    pairs = lanczos.solve(
        to_device(matrix, device),
        lanczos.start(device),
        steps,
        lambda s, _: held.append(s.basis.shape[1]),
    )
    assert max(held) <= capacity
    np.testing.assert_allclose(pairs.vectors.T @ pairs.vectors, np.eye(rank), atol=1e-10)
    true = np.linalg.norm(matrix @ pairs.vectors - pairs.vectors * pairs.values, axis=0)
    np.testing.assert_allclose(pairs.residuals, true, atol=1e-11 * max(1, abs(matrix).max()))
    return pairs


def wigner(width, seed):
    """A bulk on [-1, 1]."""
    noise = np.random.default_rng(seed).standard_normal((width, width))
    return (noise + noise.T) / np.sqrt(8 * width)


SPECTRA = {
    "alternating": (-0.9) ** np.arange(120),
    "slow": (-0.99) ** np.arange(120),
    "pairs": np.repeat(0.8 ** np.arange(60), 2) * np.tile([1, -1], 60),
    "negative": -(0.9 ** np.arange(120)),
    "graded": 10.0 ** -np.arange(120).clip(0, 12) * 1e6,
}


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("order", ["magnitude", "largest"])
@pytest.mark.parametrize("name", ["alternating", "slow", "pairs"])
def test_planted_spectra_match_a_dense_solve(name, order, tight, device):
    matrix = planted_matrix(SPECTRA[name])[0]
    pairs, (values, vectors) = (
        solve(matrix, 6, 4, order=order, tight=tight, device=device),
        top_pairs(matrix, 6, order),
    )
    assert pairs.converged
    assert pairs.resolved == 6
    np.testing.assert_allclose(np.sort(pairs.values), np.sort(values), atol=1e-12)
    assert overlap(vectors, pairs.vectors) > 1 - 1e-12


@pytest.mark.parametrize("name", ["negative", "graded"])
def test_vectors_come_in_order_with_their_largest_entry_positive(name):
    matrix = planted_matrix(SPECTRA[name])[0]
    np.testing.assert_allclose(solve(matrix, 4, 4).vectors, top_pairs(matrix, 4)[1], atol=1e-6)


@given(
    st.lists(st.sampled_from([-3.0, -1.0, 0.0, 0.0, 0.5, 1.0, 2.0]), min_size=1, max_size=70),
    st.integers(1, 30),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, 1e-9]),
)
def test_repeated_eigenvalues_are_all_found(spectrum, rank, block, tight, tolerance):
    rank = min(rank, len(spectrum))
    pairs = solve(planted_matrix(spectrum)[0], rank, block, tight=tight, tolerance=tolerance)
    assert pairs.converged
    np.testing.assert_allclose(abs(pairs.values), np.sort(np.abs(spectrum))[::-1][:rank], atol=2e-3)


@pytest.mark.parametrize("tolerance", [None, 1e-8])
@pytest.mark.parametrize(("seed", "spread"), [(0, 0), (1, 1e-4), (2, 0), (3, 1e-4)])
def test_eight_equal_eigenvalues_with_block_six(seed, spread, tolerance, device):
    spectrum = np.r_[2 + spread * np.arange(8), 1.6, 1.5, np.linspace(-1, 1, 190)]
    matrix, axes = planted_matrix(spectrum, seed)
    pairs = solve(matrix, 9, 6, tolerance=tolerance, tight=True, seed=seed, device=device)
    assert overlap(axes[:, :9], pairs.vectors) > 0.999


def test_equal_eigenvalues_count_as_a_cluster_before_all_are_resolved():
    values = np.r_[np.linspace(-1, 1, 20), 1.04, [1.05] * 4]
    residuals = np.r_[[1e-2] * 20, [1e-6] * 4, 2e-5]
    verdict = Goal(5, "magnitude", 1e-5, 1e-4, 1e-13).judge(Ritz(values, residuals, values))
    assert (verdict.resolved, verdict.calm, verdict.cluster) == (4, True, 4)


def test_a_tie_just_outside_the_bulk_keeps_all_its_copies():
    spectrum = np.r_[[1.03] * 14, np.random.default_rng(2).uniform(-1, 1, 600)]
    pairs = solve(np.diag(spectrum), 15, 8, tolerance=None, seed=2)
    assert (pairs.values > 1.02).sum() == 14


def test_a_rank_below_the_one_asked_for_is_reported(device):
    pairs = solve(planted_matrix(np.r_[3, -2, np.zeros(98)])[0], 5, 4, device=device)
    assert (pairs.numerical_rank, pairs.converged) == (2, True)
    assert solve(np.zeros((40, 40)), 5, 4, device=device).numerical_rank == 0


def test_a_cap_on_steps_is_not_reported_as_convergence():
    pairs = solve(planted_matrix((-0.99) ** np.arange(300))[0], 8, 8, steps=2, tolerance=None)
    assert (pairs.converged, pairs.steps) == (False, 2)
    assert pairs.resolved < 8


@pytest.mark.parametrize("rank", [1, 6])
@pytest.mark.parametrize("seed", range(5))
def test_the_default_rule_keeps_a_weak_outlier_near_the_transition(seed, rank):
    # A spike of 0.5 is the transition; this one stands about 3% clear of the bulk.
    matrix = wigner(1200, seed)
    matrix[0, 0] += 0.66 * (-1) ** seed
    if rank > 1:  # beside outliers that are far stronger, and converge at once
        matrix[1, 1] += 300
        matrix[2, 2] -= 5
    values, vectors = eigsh(matrix, min(rank, 3), v0=np.ones(1200), tol=1e-6)
    weak = vectors[:, [abs(values).argmin()]]
    pairs = solve(matrix, rank, 8, tolerance=None, seed=seed)
    assert pairs.converged
    assert overlap(pairs.vectors, weak) > 0.9
    assert pairs.steps < 30


def test_the_default_rule_does_not_wait_for_the_bulk():
    matrix = wigner(1200, 0)
    assert (
        solve(matrix, 16, 8, tolerance=None).steps
        < solve(matrix, 16, 8, tolerance=1e-4).steps * 0.6
    )


def test_an_outlier_behind_a_bulk_overtakes_an_isolated_eigenvalue():
    spectrum = np.r_[1.0, -1.04, np.linspace(-0.99, -0.5, 900)]
    assert solve(planted_matrix(spectrum)[0], 1, 4, tolerance=None).values[0] < -1.03


def test_a_large_multiple_of_the_identity_does_not_pass_for_convergence():
    matrix = wigner(500, 0) + 1000 * np.eye(500)
    matrix[0, 0] += 2
    assert overlap(solve(matrix, 1, 8, tolerance=None).vectors, top_pairs(matrix, 1)[1]) > 0.99
