"""Thresholds, subspaces, exponents, state evolution and spectral limits, against known values."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from theory import TABLE
from theory_links import TURN

from lofistream import InputError
from lofistream.arrays.device import to_device, to_host
from lofistream.cli.main import main
from lofistream.multiindex import (
    Link,
    bayes_error,
    exponents,
    grand_staircase,
    optimal_weights,
    spectral_limit,
    state_evolution,
    subspaces,
    synthetic,
    threshold,
)
from lofistream.multiindex.theory import evolution, staircase
from lofistream.multiindex.theory.channel import Denoising, Slicing

FEW = 2**12  # points, where the usual number would take too long


def projector(directions):
    return directions @ directions.T


def test_the_catalogues_thresholds_are_the_published_ones():
    for link, expected in TABLE:
        assert threshold(link) == pytest.approx(expected, abs=1e-4), link


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        (Link(lambda z: (z @ TURN).prod(1), 3), 2.5652),
        (Link(lambda z: (z[:, 0] ** 2 - 2).clip(0), 1), 0.56677),
        (Link(lambda z: z[:, 0] ** 2, 1, noise=1), 0.6466),
        (Link(lambda z: abs(z[:, 0]) > 3.5, 1), 12.462),
        (Link(lambda z: z[:, 0] ** 3 - 3 * z[:, 0], 1), 0),
        (Link(sampler=lambda z, u: (abs(z[:, 0]) > 0.67449) ^ (u < 0.2), rank=1), 1.3605 / 0.6**2),
    ],
)
def test_the_threshold_of_a_users_link(link, expected):
    assert threshold(link) == pytest.approx(expected, rel=0.005)


def test_subspaces_of_the_catalogue():
    committee, grand = subspaces("committee"), subspaces("grand-staircase")
    np.testing.assert_allclose(committee.first, np.full((3, 3), 2 / math.pi / 3))
    np.testing.assert_allclose(projector(committee.trivial), np.full((3, 3), 1 / 3))
    np.testing.assert_allclose(subspaces("parity").second, 4 / math.pi**2 * np.eye(2))
    np.testing.assert_allclose(projector(grand.easy), np.diag([1, 0, 0]), atol=1e-6)
    np.testing.assert_allclose(projector(grand.hard), np.diag([0, 1, 1]), atol=1e-6)
    values = np.linalg.eigvalsh(subspaces("staircase").first)
    np.testing.assert_allclose(values, [0.016, 0.126, 0.427], atol=0.002)
    assert subspaces("bump").hard.shape == (1, 1)


def test_subspaces_and_exponents_turn_with_the_link():
    link = Link(lambda z: (z @ TURN[0]) + (z @ TURN[1]) ** 2, 3)
    found = subspaces(link)
    assert abs(found.hard.T @ TURN[2]) == pytest.approx([1], abs=1e-3)
    assert vars(exponents(link)) == {"information": 1, "leap": 2, "generative": 1, "searched": 6}


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("perceptron", (1, 1, 1)),
        ("phase-retrieval", (2, 2, 2)),
        (Link("hermite-3", noise=1), (3, 3, 1)),
        ("hermite-4", (4, 4, 2)),
        ("bump", (4, 4, 4)),
        ("staircase", (1, 1, 1)),
        (Link("monomial", 3), (3, 3, 2)),
        (Link("parity", 3), (3, 3, 3)),
        (Link(lambda z: 0 * z[:, 0] + 1, 1), (None, None, None)),
    ],
)
def test_exponents(link, expected):
    found = exponents(link)
    assert (found.information, found.leap, found.generative) == expected


@pytest.mark.parametrize(
    ("link", "points", "overlaps"),
    [
        ("linear", None, {0.5: 0.5, 2: 1}),
        ("perceptron", FEW, {0.5: 0.280, 1: 0.486, 2: 0.728, 4: 0.9}),
        ("phase-retrieval", FEW, {0.4: 0, 0.8: 0.216, 1: 0.476, 1.2: 1}),
        ("parity", 2**13, {2: 0, 4: 0.644}),
        (Link("monomial", noise=0.1**0.5), FEW, {2: 0.641}),
    ],
)
def test_fixed_points(link, points, overlaps):
    for alpha, expected in overlaps.items():
        found = state_evolution(link, alpha, points=points)
        assert found.converged
        assert found.overlap == pytest.approx(expected, abs=0.005)


def test_every_iteration_of_the_linear_link_with_side_information():
    found = state_evolution(Link("linear", noise=0.5), 0.7, side_information=0.2, iterations=5)
    expected = [0.2]
    for _ in range(5):
        gain = 0.7 / (1 - expected[-1] + 0.25) + 0.2 / 0.8
        expected.append(gain / (1 + gain))
    np.testing.assert_allclose(found.overlaps[:, 0, 0], expected, atol=1e-3)


def test_the_start_decides_the_fixed_point_where_there_are_two():
    assert state_evolution("phase-retrieval", 1.08, points=FEW).overlap < 0.7
    assert state_evolution("phase-retrieval", 1.08, "informed", points=FEW).overlap == 1
    spectral = state_evolution("phase-retrieval", 2, "spectral", iterations=0)
    assert spectral.overlap == pytest.approx(0.637, abs=1e-3)


def test_a_link_without_a_denoiser_evolves_as_its_twin_in_the_catalogue():
    own, ours = (
        state_evolution(link, 1.5, 0.3, iterations=3, points=FEW).overlaps
        for link in (Link(lambda z: z[:, 0] * z[:, 1], 2), "monomial")
    )
    np.testing.assert_allclose(own, ours, atol=0.015)


def test_a_sliced_link_settles_on_finer_nodes(monkeypatch):
    link = Link(lambda z: z[:, 0] * z[:, 1], 2)
    monkeypatch.setattr(evolution, "channel_for", lambda *_: Slicing(link, 16, 8))
    coarse, settled = (state_evolution(link, 1.5, 0.5, points=p).overlap for p in (FEW, None))
    assert abs(settled - 0.608) < abs(coarse - 0.608) / 2


def test_the_grand_staircase_has_two_steps(monkeypatch):
    monkeypatch.setattr(staircase, "channel_for", lambda link: Denoising(link, 2**12))
    first, second = grand_staircase("grand-staircase")
    assert first.alpha == pytest.approx(0.57517, abs=1e-4)
    assert second.alpha == pytest.approx(math.pi**2 / 4, rel=0.005)
    np.testing.assert_allclose(projector(second.directions), np.diag([0, 1, 1]), atol=1e-6)
    halfway = np.diag([0.493, 0, 0])
    moved = state_evolution("grand-staircase", 1.2, halfway, iterations=1).matrix
    np.testing.assert_allclose(moved, halfway, atol=0.001)
    assert grand_staircase(Link("parity", 3)) == ()


@pytest.mark.usefixtures("_few_points")
def test_a_committee_of_two_specialises_where_it_is_known_to():
    steps = grand_staircase(Link("committee", 2))
    assert [step.alpha for step in steps] == pytest.approx([0, 2.04], abs=0.02)


def test_the_bayes_error():
    assert bayes_error(Link("monomial", noise=0.5), 0.6) == pytest.approx(1.25 - 0.36, abs=2e-3)
    assert bayes_error("perceptron", 0.5) == pytest.approx(2 / 3, abs=2e-3)
    assert bayes_error("hermite-12", 0.9) == pytest.approx(1 - 0.9**12, abs=5e-3)


def test_the_optimal_weights(device):
    y = np.array([0.01, 0.3, 1, 9], np.float32)
    found = optimal_weights("phase-retrieval")(to_device(y, device))
    np.testing.assert_allclose(to_host(found), np.maximum(1 - 1 / y, -20), atol=1e-4)
    parity, signs = optimal_weights("parity"), to_device(np.array([1.0, -1]), device)
    np.testing.assert_allclose(abs(parity.axes), 0.5**0.5)
    values = [2 / (2 - math.pi), 2 / (2 + math.pi)]
    np.testing.assert_allclose(np.sort(to_host(parity.along_axes(signs))), [values] * 2)
    np.testing.assert_allclose(np.linalg.eigvalsh(to_host(parity.matrices(signs))), [values] * 2)
    assert optimal_weights("norm").scalar
    assert not parity.scalar


@pytest.mark.parametrize(
    ("link", "alpha", "options", "overlap", "eigenvalues", "edge"),
    [
        ("phase-retrieval", 2, {}, 0.637, [0.514], 0.351),
        ("phase-retrieval", 2, {"clip": -1e9}, 0.639, [0.5], 0.339),
        ("phase-retrieval", 2, {"clip": -1}, 0.499, [0.728], 0.599),
        ("phase-retrieval", 200, {"weights": lambda y: y}, 0, [], math.inf),
        ("monomial", 2, {}, 0.433, [0.5, 0.5], 0.413),
        ("parity", 6, {}, 0.662, [1 / 6, 1 / 6], 0.104),
        ("parity", 2.4, {}, 0, [], 0.4166),
    ],
)
def test_spectral_limits(link, alpha, options, overlap, eigenvalues, edge):
    found = spectral_limit(link, alpha, **options)
    assert (found.overlap, found.edge) == pytest.approx((overlap, edge), abs=1.5e-3)
    assert found.eigenvalues == pytest.approx(eigenvalues, abs=1.5e-3)


def test_the_limit_for_weights_that_do_not_commute_matches_a_dense_matrix():
    link = Link(lambda z: z[:, 0] / z[:, 1], 2)

    def weights(y):
        return np.moveaxis(np.array([[y * y, y], [y, 1 + 0 * y]]) / (1 + y * y), -1, 0) - 0.5

    def dense(seed):
        source = synthetic(link, 100, 3000, seed=seed)
        x, y = source.arrays()
        blocks = [[x.T * t @ x / len(x) for t in row] for row in np.moveaxis(weights(y), 0, -1)]
        values, vectors = np.linalg.eigh(np.block(blocks))
        basis = np.linalg.svd(vectors[:, -1].reshape(2, -1).T, full_matrices=False)[0]
        return values[-1], values[-2], ((basis.T @ source.basis) ** 2).sum() / 2

    limit, found = spectral_limit(link, 30, weights), np.mean([dense(s) for s in range(6)], axis=0)
    assert found == pytest.approx([*limit.eigenvalues, limit.edge, limit.overlap], abs=0.025)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: threshold(Link(lambda z: z.prod(1), 9)), "too high for quadrature"),
        (lambda: threshold(Link(lambda z: np.log(z[:, 0]), 1)), "NaN"),
        (lambda: threshold(lambda z: z), "needs its rank"),
        (lambda: state_evolution("abs", 0), "positive"),
        (lambda: state_evolution("abs", 1, "informd"), "Did you mean 'informed'"),
        (lambda: state_evolution("abs", 1, 1.5), "from 0 to 1"),
        (lambda: state_evolution("abs", 1, side_information=1), "side_information"),
        (lambda: spectral_limit("abs", 1, lambda y: y[:3]), "must return"),
        (lambda: optimal_weights("abs", clip=5), "must be negative"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.usefixtures("_few_points")
def test_the_command_prints_a_summary_or_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def f(z):\n    return z[:, 0] ** 2\n")
    (tmp_path / "hard.toml").write_text('generator = "multi-index"\nlink = "parity"\nrank = 3')

    def theory(*arguments):
        return CliRunner().invoke(main, ["theory", *arguments])

    text = theory("phase-retrieval", "--alpha", "0.3", "--alpha", "2").output
    assert all(part in text for part in ("α_c = 0.5", "not recovered", "0.637", "generative 2"))
    own = json.loads(theory("mine:f", "--rank", "1", "--alpha", "3", "--json").output)
    assert (own["threshold"], own["limits"][0]["amp_overlap"]) == pytest.approx((0.5, 1), abs=1e-3)
    assert json.loads(theory("hard.toml", "--json").output)["threshold"] is None
    refused = theory("mine:f")
    assert (refused.exit_code, "needs its rank" in refused.output) == (2, True)
