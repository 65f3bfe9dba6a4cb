"""The spectral estimator, with a link's optimal weights and with learned ones."""

import numpy as np
import pytest
import twin_estimators as twin

from lofistream import InputError, LofiWarning
from lofistream.multiindex import Link, learned, optimal_weights, spectral, synthetic

UNSHARED = Link(lambda z: z[:, 0] ** 2 + z[:, 0] * z[:, 1], rank=2)  # its G(y) do not commute


pytestmark = pytest.mark.usefixtures("_no_limits")


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.parametrize(
    "link", ["phase-retrieval", "monomial", UNSHARED], ids=["z²", "axes", "any"]
)
def test_it_matches_its_dense_twin(link, route):
    (x, y), _ = twin.rows_of(link, 10, 60)
    model = spectral((x, y), link, solver={"route": route, "tolerance": 1e-7})
    values, vectors = twin.spectral(x, optimal_weights(link).matrices(y))
    found = model.facts["eigenvalues"]
    np.testing.assert_allclose(found, values[: len(found)], atol=1e-8)
    outliers = np.hstack(vectors[model.facts["separations"].nonzero()])
    expected = np.linalg.svd(outliers)[0][:, : vectors.shape[2]]
    assert twin.agreement(model.basis, expected) > (0.97 if link is UNSHARED else 0.9999)


@pytest.mark.parametrize(
    ("link", "alpha", "limit", "top"),
    [("phase-retrieval", 2, 0.637, 0.514), ("parity", 6, 0.662, 0.167)],
)
def test_it_reaches_the_limit_and_knows_its_own_overlap(link, alpha, limit, top):
    facts = spectral(synthetic(link, 500, 500 * alpha)).facts
    assert facts["overlap"] == pytest.approx(limit, abs=0.06)
    assert facts["estimated_overlap"] == pytest.approx(facts["overlap"], abs=0.06)
    assert facts["eigenvalues"][0] == pytest.approx(top, abs=0.04)
    assert facts["recovered_rank"] == Link(link).rank


def test_one_weight_a_row_cannot_see_what_a_matrix_of_them_can():
    rows = synthetic("parity", 60, 900)
    with pytest.warns(LofiWarning, match="Not recovered"):
        assert spectral(rows, form="scalar").facts["recovered_rank"] == 0
    assert spectral(rows).facts["overlap"] > 0.8


def test_no_direction_is_claimed_below_the_threshold_or_from_unrelated_labels():
    with pytest.warns(LofiWarning, match="needs more than 0.5"):
        assert not spectral(synthetic("phase-retrieval", 200, 80)).facts["recovered"]
    for seed in range(2):
        x, y = synthetic("phase-retrieval", 30, 300, seed=seed).arrays()
        with pytest.warns(LofiWarning, match="Not recovered: .* bulk"):
            assert not spectral((x, y[::-1]), "phase-retrieval").facts["recovered"]
        with pytest.warns(LofiWarning, match="no direction held"):
            assert not learned((x, y[::-1]), 1 + seed).facts["recovered"]


def test_an_eigenvalue_that_noise_could_reach_is_returned_with_a_doubt():
    with pytest.warns(LofiWarning, match="can still be real"):
        facts = spectral(synthetic("parity", 300, 1200, seed=2)).facts
    assert facts["overlap"] > 0.4
    assert not facts["recovered"]
    assert "estimated_overlap" not in facts


def test_rows_that_are_not_white_are_refused_until_they_are_whitened():
    (x, y), basis = twin.rows_of("phase-retrieval", 12, 100)
    scales = np.geomspace(0.1, 3, 12)
    with pytest.warns(LofiWarning, match="far from white.*Set whiten = true"):
        assert not spectral((x * scales, y), "phase-retrieval").facts["recovered"]
    for model in (
        spectral((x * scales, y), "phase-retrieval", whiten=True),
        learned((x * scales, y)),
    ):
        assert twin.agreement(model.basis * scales[:, None], basis) > 0.98


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
def test_float32_columns_that_are_nearly_dependent_are_whitened_as_in_float64(route):
    (x, y), _ = twin.rows_of("phase-retrieval", 12, 100)
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((12, 12)))[0]
    x = (x * np.geomspace(0.01, 1, 12) @ turn + 3).astype(np.float32)
    how = {"whiten": True, "solver": {"route": route, "tolerance": 1e-4}}
    rough, exact = (
        spectral((x, y), "phase-retrieval", precision=each, **how).transform(x)
        for each in ("float32", "float64")
    )
    assert twin.agreement(rough, exact) > 0.9999


@pytest.mark.parametrize(("link", "alpha"), [("phase-retrieval", 4), ("monomial", 8)])
def test_learned_weights_come_close_to_the_optimal_ones(link, alpha):
    data, basis = twin.rows_of(link, 400 // alpha, alpha)
    model = learned(data, basis.shape[1], truth=basis)
    assert model.facts["overlap"] > 0.9 * spectral(data, link, truth=basis).facts["overlap"]
    assert model.facts["recovered_rank"] == basis.shape[1]


def test_with_many_rows_the_learned_weights_are_those_of_each_slices_true_variance():
    (x, y), basis = twin.rows_of(Link("phase-retrieval", noise=1.0), 8, 4000)
    table = learned((x, y), slices=5).facts["learned"]
    slices, squares = np.digitize(y, table["edges"]), (x @ basis)[:, 0] ** 2
    variances = np.bincount(slices, squares) / np.bincount(slices)
    np.testing.assert_allclose(table["weights"].ravel(), 1 - 1 / variances, rtol=0.1, atol=0.02)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("route", ["dense", "matrix-free"])
def test_both_run_on_either_device(device, route):
    rows, solver = synthetic("monomial", 4, 500), {"route": route}
    assert spectral(rows, solver=solver).facts["overlap"] > 0.97
    assert learned(rows, 2, rounds=2, solver=solver).facts["overlap"] > 0.97


def test_both_run_on_workers(client):
    rows = synthetic("monomial", 6, 1000)
    assert spectral(rows, client=client).facts["overlap"] > 0.97
    assert learned(rows, 2, rounds=2, client=client).facts["overlap"] > 0.97


def test_matrix_weights_have_a_limit_of_rank():
    with pytest.raises(InputError, match="up to rank 4"):
        learned(synthetic("norm", 10, 100), 5, form="matrix")
