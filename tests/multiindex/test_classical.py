"""SIR, SAVE and pHd."""

import numpy as np
import pytest
import twin_estimators as twin
from hypothesis import given
from hypothesis import strategies as st
from samples import quadratic_rows
from sklearn.utils.estimator_checks import check_estimator

from lofistream import PHD, SAVE, SIR, InputError, LofiWarning, Pipeline, multiindex, plan
from lofistream.data.labels import Labels
from lofistream.multiindex import Link, sir, synthetic
from lofistream.multiindex.classical import task
from lofistream.multiindex.slices import slice_edges, slice_shares

KINDS = ["sir", "save", "phd"]
X, Y = quadratic_rows(2000, 12)
MIXED = X @ np.random.default_rng(1).standard_normal((12, 12)) + 30


def assert_matches_twin(kind, x, whiten=True, atol=1e-7, **options):
    model = getattr(multiindex, kind)((x, Y), 2, whiten=whiten, **options)
    values, vectors = twin.classical(kind, x.astype(float), Y, whiten=whiten)
    np.testing.assert_allclose(model.facts["eigenvalues"], values[:2], atol=atol)
    assert twin.agreement(model.basis, vectors[:, :2]) > 1 - atol


@pytest.mark.usefixtures("device", "_many_lanes")
@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_matches_its_dense_twin(kind, route):
    solver = {"route": route, "tolerance": 1e-9}
    assert_matches_twin(kind, MIXED, solver=solver)


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.parametrize("kind", KINDS)
def test_unwhitened_rows_are_still_centred(kind, route):
    assert_matches_twin(kind, X + 3, whiten=False, solver={"route": route, "tolerance": 1e-9})


@pytest.mark.filterwarnings("ignore:Not recovered")
@pytest.mark.parametrize("kind", ["save", "phd"])
def test_both_routes_find_one_noise_edge_and_wide_rows_the_same_directions(kind):
    x, y = quadratic_rows(2000, 30)
    x *= np.exp(0.3 * np.random.default_rng(1).standard_normal((2000, 1)))  # so that nulls set it
    call, solver = getattr(multiindex, kind), {"route": "matrix-free", "tolerance": 1e-7}
    dense, streamed = call((x, y), 2), call((x, y), 2, solver=solver)
    assert twin.agreement(dense.basis, twin.classical(kind, x, y)[1][:, :2]) > 1 - 1e-7
    assert dense.facts["noise_edge"] == pytest.approx(streamed.facts["noise_edge"])
    assert dense.facts["noise_edge"] > call((x, y), 2, null_labels=False).facts["noise_edge"]


def test_save_needs_no_matrix_for_each_slice_where_those_do_not_fit():
    recipe = {"generator": "multi-index", "link": "norm", "dimension": 4000, "rows": 10**5}
    asked = Pipeline(data={"train": recipe}, estimator={"kind": "save", "whiten": False})
    steps = [plan(asked, memory=size).steps["estimator"] for size in ("500MB", "4GB", "20GB")]
    assert [route for route, _ in steps] == ["matrix-free", "dense", "dense"]
    assert [each.estimate.passes for _, each in steps[1:]] == [2, 1]


def test_save_is_the_same_in_two_passes(monkeypatch):
    together = multiindex.save((X, Y), 2).facts
    monkeypatch.setattr(task, "first_fitting", lambda ways, plan: plan(ways[1]))
    apart = multiindex.save((X, Y), 2).facts
    assert (together["passes"], apart["passes"]) == (1, 2)
    for key in ("eigenvalues", "noise_edge"):
        np.testing.assert_allclose(apart[key], together[key])


@pytest.mark.parametrize("kind", KINDS)
def test_float32_rows_far_from_zero_in_any_units_lose_little_on_workers(kind, client):
    x = ((X + 1000) * np.geomspace(1e-4, 1e4, 12)).astype(np.float32)
    assert_matches_twin(kind, x, atol=1e-4, client=client)


@pytest.mark.parametrize("route", ["dense", "matrix-free"])
@pytest.mark.parametrize("kind", ["save", "phd"])
def test_whitening_the_sums_loses_little_on_correlated_float32_rows(kind, route):
    turn = np.linalg.qr(np.random.default_rng(2).standard_normal((12, 12)))[0]
    x = X @ turn * np.geomspace(1, 0.01, 12) @ turn  # its covariance has the condition 10⁴
    solver = {"route": route, "tolerance": 1e-4}
    assert_matches_twin(kind, x.astype(np.float32), atol=1e-3, solver=solver)


@pytest.mark.filterwarnings("ignore:Not recovered")
@pytest.mark.parametrize(
    ("link", "leading"),
    [
        (Link("linear"), ([0.959], [0.924], [0])),
        (Link("perceptron"), ([2 / np.pi], [4 / np.pi**2], [0])),
        (Link("phase-retrieval"), ([0], [1.68], [2])),
        (Link("monomial"), ([0], [1.36, 1.36], [-1, 1])),
        (Link("parity"), ([0], [4 / np.pi**2] * 2, [-2 / np.pi, 2 / np.pi])),
        (Link("parity", 3), ([0], [0], [0])),
    ],
)
def test_the_leading_eigenvalues_are_the_known_ones_and_only_they_count(link, leading):
    data = synthetic(link, 3, 60_000).arrays()
    for kind, expected in zip(KINDS, leading, strict=True):
        facts = getattr(multiindex, kind)(data, len(expected)).facts
        np.testing.assert_allclose(np.sort(facts["eigenvalues"]), expected, atol=0.04)
        assert facts["recovered_rank"] == np.count_nonzero(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_heavy_tails_are_not_taken_for_a_direction(kind):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 20)) * np.exp(0.7 * rng.standard_normal((3000, 1)))
    with pytest.warns(LofiWarning, match="inside the noise edge"):
        assert not getattr(multiindex, kind)((x, rng.standard_normal(3000))).facts["recovered"]


def test_constant_and_repeated_columns_change_nothing():
    wider = np.c_[X, np.full(len(X), 7.0), X[:, :2]]
    plain, padded = (sir((x, Y)).transform(x) for x in (X, wider))
    np.testing.assert_allclose(abs(plain), abs(padded), atol=1e-8)


@given(st.lists(st.integers(0, 30), min_size=2), st.integers(0, 200), st.integers(2, 12))
def test_slices_are_never_empty_and_keep_equal_labels_together(values, zeros, wanted):
    ordered = np.sort([*values, 31, *[0] * zeros]).astype(float)
    edges = slice_edges(ordered, Labels(()), wanted)
    assert 1 <= len(edges) < wanted
    assert np.isin(edges, ordered).all()
    assert (slice_shares(ordered, edges) > 0).all()


@pytest.mark.parametrize(
    ("kind", "data", "rank", "message"),
    [
        ("sir", (X, Y > 0), 2, "at most 1 direction"),
        ("save", (X[:10], Y[:10]), 1, "needs more rows"),
        ("save", (X[:, [0, 0]], Y), 2, "span only 1"),
        ("save", (X, Y), 13, "above the 12"),
        ("save", (X, X[:, :2]), 1, "one label a row"),
        ("phd", (X, np.arange(2000) % 3), 1, "3 classes"),
        ("phd", (0 * X, Y), 1, "Every column of x is constant"),
    ],
)
def test_bad_requests_name_their_fix(kind, data, rank, message):
    with pytest.raises(InputError, match=message):
        getattr(multiindex, kind)(data, rank)


@pytest.mark.filterwarnings("ignore::UserWarning")  # many of the checks fit noise
@pytest.mark.parametrize("kind", [SIR, SAVE, PHD])
def test_the_transformers_pass_scikit_learns_checks_and_give_white_columns(kind):
    assert len(check_estimator(kind())) > 40
    reducer = kind(2).fit(MIXED, Y)
    reduced = reducer.transform(MIXED)
    np.testing.assert_allclose(reduced, (MIXED - reducer.mean_) @ reducer.components_.T)
    np.testing.assert_allclose(np.cov(reduced.T, bias=True), np.eye(2), atol=1e-8)
