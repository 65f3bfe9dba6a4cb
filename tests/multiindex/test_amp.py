"""AMP against a dense twin and against state evolution, and what it says when it finds nothing."""

import numpy as np
import pytest
import twin_estimators as twin

from lofistream import InputError, LofiWarning
from lofistream.engine.lanes import Lanes
from lofistream.multiindex import Link, amp, synthetic
from lofistream.naming import split_seed

NOISY = Link("monomial", noise=0.5)


pytestmark = pytest.mark.usefixtures("_no_limits")


@pytest.fixture(params=["held", "stored"])
def _row_state(request, monkeypatch):
    if request.param == "stored":
        monkeypatch.setattr("lofistream.multiindex.message_passing.row_state.MOST_HELD_BYTES", 0)


def assert_matches_twin(**where):
    (x, y), basis = twin.rows_of(NOISY, 30, 6)
    side = np.linalg.qr(basis + np.random.default_rng(0).standard_normal((30, 2)) / 9)[0] * 30**0.5
    with pytest.warns(LofiWarning, match="did not settle in 4 passes"):
        model = amp((x, y), NOISY, side=side, side_information=0.5, max_passes=4, **where)
    seeding = np.random.default_rng(split_seed(0, "solver", "field")).standard_normal((30, 2))
    prior = (0.5**0.5 / 0.5 * side + 0.01 * seeding, 2)
    estimate, variance = twin.amp(x, y, NOISY, 0.5**0.5 * side, np.eye(2) / 2, *prior, passes=4)
    np.testing.assert_allclose(model.transform(x), x @ estimate / 30**0.5, atol=1e-6)
    np.testing.assert_allclose(model.history["variance"][-1], variance, atol=1e-6)


@pytest.mark.usefixtures("_row_state", "device", "_many_lanes")
def test_it_matches_its_dense_twin():
    assert_matches_twin()


@pytest.mark.usefixtures("_row_state", "_many_lanes")
def test_workers_share_its_row_state(client, tmp_path):
    assert_matches_twin(client=client, scratch=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("link", "alpha", "limit", "slack"),
    [("perceptron", 2, 0.728, 0.04), ("parity", 6, 0.897, 0.04), ("phase-retrieval", 2, 1, 0.01)],
)
def test_it_reaches_the_limit_with_one_pass_an_iteration(link, alpha, limit, slack, monkeypatch):
    rounds, run = [], Lanes.round
    monkeypatch.setattr(Lanes, "round", lambda *a: rounds.append(1) or run(*a))
    model = amp(synthetic(link, 400, 400 * alpha))
    facts, matrices = model.facts, model.history["overlap_matrix"]
    assert facts["overlap"] == pytest.approx(limit, abs=slack)
    assert facts["estimated_overlap"] == pytest.approx(limit, abs=slack)
    assert facts["recovered_rank"] == matrices.shape[1]
    assert len(rounds) == facts["passes"] == len(matrices) - 1
    assert np.linalg.svd(matrices[-1])[1].mean() == pytest.approx(limit, abs=2 * slack)


@pytest.mark.parametrize(
    "link", [NOISY, "phase-retrieval", Link("hermite-3", noise=0.2)], ids=["z₁z₂", "z²", "h₃"]
)
def test_it_stays_stable_when_rows_far_outnumber_dimensions(link):
    facts = amp(synthetic(link, 5, 750)).facts
    assert facts["overlap"] > 0.99
    assert facts["passes"] < 40


def test_a_spectral_start_begins_where_the_eigenvector_ends():
    rows = synthetic("phase-retrieval", 300, 750)
    spectral, random = amp(rows, start="spectral"), amp(rows)
    overlaps = spectral.history["overlap"]
    assert spectral.history["estimated_overlap"][0] == pytest.approx(overlaps[0], abs=0.06)
    assert (np.diff(overlaps) > 0).all()
    assert overlaps[0] > 0.6
    assert spectral.facts["passes"] < random.facts["passes"]


def test_an_informed_start_holds_what_a_random_one_cannot_reach():
    rows = synthetic("phase-retrieval", 300, 330)
    assert amp(rows, start="informed", start_overlap=0.99).facts["overlap"] > 0.98
    guessed = amp(rows.arrays(), "phase-retrieval", start=rows.basis, truth=rows.basis)
    assert guessed.history["overlap"][[0, -1]].min() > 0.98


def test_a_noiseless_link_of_the_users_is_learned_by_assuming_noise():
    rows = synthetic(Link(lambda z: z[:, 0] * z[:, 1], rank=2), 20, 100)
    with pytest.raises(InputError, match="Assume some noise"):
        amp(rows)
    assert amp(rows, noise=0.4, tolerance=0.05).facts["overlap"] > 0.9


def test_below_the_threshold_nothing_is_recovered():
    with pytest.warns(LofiWarning, match="Not recovered: n/d is 1.5, .* more than 2.47"):
        facts = amp(synthetic("parity", 200, 300), max_passes=30).facts
    assert (facts["recovered"], facts["recovered_rank"]) == (False, 0)


@pytest.mark.parametrize("link", ["phase-retrieval", "perceptron"])
def test_labels_that_are_not_those_of_the_rows_give_no_direction(link):
    x, y = synthetic(link, 100, 500).arrays()
    with pytest.warns(LofiWarning, match="Not recovered"):
        assert not amp((x, y[::-1]), link, max_passes=30).facts["recovered"]


def test_whitening_undoes_a_change_of_coordinates():
    (x, y), basis = twin.rows_of("perceptron", 10, 200)
    mixing = np.random.default_rng(0).standard_normal((10, 10))
    model = amp((x @ mixing + 5, y), "perceptron", whiten=True)
    assert twin.agreement(model.basis, np.linalg.solve(mixing, basis)) > 0.99


def test_numbers_that_were_taken_as_classes_reach_the_link_as_they_are():
    link = Link(lambda z: 1.0 * (z[:, 0] > 0), rank=1, noise=0.2)
    (x, y), basis = twin.rows_of("perceptron", 10, 30)
    as_classes, as_numbers = (
        amp((x, y.clip(0)), link, task=t, tolerance=0.05) for t in ("auto", "regression")
    )
    np.testing.assert_array_equal(as_classes.basis, as_numbers.basis)
    assert twin.agreement(as_classes.basis, basis) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": None}, "needs the link"),
        ({"start": "informed"}, "only generated data has"),
        ({"start": np.ones((5, 1))}, r"shape \(6, rank\)"),
        ({"start": np.eye(6, 2)}, r"shape \(6, 1\)"),
        ({"side": np.ones(6)}, "needs side_information"),
        ({"dampng": 1}, "Did you mean 'damping'"),
        ({"link": "phase-retrieval"}, "cannot give the label"),
        ({"start": "spectral"}, 'Use "sir"'),
    ],
)
def test_bad_requests_name_their_fix(options, message):
    with pytest.raises(InputError, match=message):
        amp(twin.rows_of("linear", 6, 5)[0], **{"link": "linear"} | options)
