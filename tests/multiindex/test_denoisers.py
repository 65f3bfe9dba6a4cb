"""g_out against reference values, a dense twin, and the identities that any denoiser obeys."""

import tracemalloc

import numpy as np
import pytest

from lofistream import InputError, LofiWarning
from lofistream.arrays.device import on_gpu, to_device, to_host
from lofistream.multiindex import Link, best_prediction, denoise
from lofistream.multiindex.denoisers import denoiser_cost

OMEGA = np.array([0.3, -0.2, 0.5])
COVARIANCE = np.array([[0.6, 0.1, -0.1], [0.1, 0.5, 0.15], [-0.1, 0.15, 0.4]])


def logistic(z, u):
    return np.where(u < 1 / (1 + np.exp(-3 * z[:, 0])), 1.0, -1.0)


NOISY = [
    *(
        Link(name, noise=0.3)
        for name in ("linear", "perceptron", "abs", "hermite-4", "sine", "bump")
    ),
    *(Link(name, 2, 0.3) for name in ("norm", "monomial", "parity", "staircase", "two-layer")),
    Link(lambda z: np.floor(z[:, 0]).clip(-2, 2) + z[:, 0].clip(0), 1, 0.3),
    Link(lambda z: np.sin(z[:, 0]) + z[:, 0] * z[:, 1], 2, 0.4),
]
OF_RANK_3 = [
    Link(name, 3, 0.5) for name in ("norm", "monomial", "committee", "staircase", "grand-staircase")
]
NOISELESS = [
    *map(Link, ("linear", "perceptron", "phase-retrieval", "abs", "hermite-3", "sine", "bump")),
    *map(Link, ("norm", "monomial", "parity", "committee", "grand-staircase")),
    Link(lambda z: z[:, 0].clip(0), 1),
    Link(lambda z: np.tanh(9 * z[:, 0]), 1),
    Link(sampler=logistic, log_likelihood=lambda y, z: -np.logaddexp(0, -3 * y * z[:, 0]), rank=1),
]


def name_of(link):
    return f"{link.name}-{link.rank}-{link.noise}"


def rows_of(link, count, scale=1.0):
    rng, covariance = np.random.default_rng(0), scale * COVARIANCE[: link.rank, : link.rank]
    omega = 0.7 * rng.standard_normal((count, link.rank))
    z = omega + rng.standard_normal(omega.shape) @ np.linalg.cholesky(covariance).T
    return link.labels(z, rng.standard_normal(count)).astype(np.float32), omega, covariance


def twin(link, y, omega, covariance, reach, cells):
    """By the definition, on a grid whose cells end where the links jump."""
    step, precision = 2 * reach / cells, np.linalg.inv(covariance)
    axes = [np.arange(step / 2 - reach, reach, step)] * link.rank
    z = np.stack(np.meshgrid(*axes)).reshape(link.rank, -1)
    pulls = precision @ (z - omega[:, None])
    energy = (pulls * (z - omega[:, None])).sum(axis=0) + ((y - link(z.T)) / link.noise) ** 2
    weights = np.exp((energy.min() - energy) / 2)
    volume = (2 * np.pi) ** (link.rank + 1) * np.linalg.det(covariance) * link.noise**2
    log_mass = np.log(weights.sum() * step**link.rank / np.sqrt(volume)) - energy.min() / 2
    g = pulls @ (weights := weights / weights.sum())
    return g, (pulls * weights) @ pulls.T - np.outer(g, g) - precision, log_mass


def assert_like_twin(link, y, omega, covariance, grid, tolerance):
    found = denoise(link, np.array([y]), omega[None], covariance)
    expected = twin(link, y, omega, covariance, *grid)
    for ours, theirs in zip(vars(found).values(), expected, strict=True):
        np.testing.assert_allclose(ours[0], theirs, atol=tolerance * max(abs(theirs).max(), 1))


@pytest.mark.parametrize(
    ("link", "y", "g", "jacobian"),
    [
        (Link("phase-retrieval"), 1.5, [0.93343], [1.64858]),
        (Link(lambda z: z[:, 0] ** 2, 1), 1.5, [0.93343], [1.64858]),
        (Link("norm", 1), 1.5, [0.93343], [1.64858]),
        (Link("perceptron"), -1, [-1.53605], [-1.43781]),
        (Link("monomial"), 0.7, [-0.16289, 0.37402], [0.62871, 1.72381, 0.69827]),
        (Link("monomial", 2, 0.5), 0.7, [-0.2215, 0.28513], [-0.21175, 0.77095, -0.29538]),
        (Link(lambda z: z.prod(1), 2, 0.5), 0.7, [-0.2215, 0.28513], [-0.21175, 0.77095, -0.29538]),
        (Link("parity"), 1, [-0.2591, 0.36079], [-0.103, 1.08597, -0.18435]),
    ],
)
def test_reference_values(link, y, g, jacobian):
    covariance = COVARIANCE[:2, :2] if link.rank == 2 else 0.5
    found = denoise(link, np.array([y]), OMEGA[None, : link.rank], covariance)
    np.testing.assert_allclose(found.g[0], g, atol=1e-4)
    np.testing.assert_allclose(found.jacobian[0][np.triu_indices(link.rank)], jacobian, atol=1e-4)


@pytest.mark.parametrize("link", NOISY + OF_RANK_3, ids=name_of)
def test_noisy_links_match_the_twin(link):
    rank = link.rank
    grid, tolerance = (((5, 20_000), 1e-3), ((5, 300), 1e-3), ((3.6, 64), 1e-2))[rank - 1]
    assert_like_twin(link, 0.8, OMEGA[:rank], COVARIANCE[:rank, :rank], grid, tolerance)


@pytest.mark.parametrize("link", NOISY[:-2], ids=name_of)
def test_labels_far_in_the_tails_match_the_twin(link):
    """A confident prior that is wrong by ten or more of its deviations."""
    omega, covariance = np.array([1.0, 1.2])[: link.rank], COVARIANCE[: link.rank, : link.rank] / 30
    if link.name in ("perceptron", "parity"):
        link = Link(link.name, noise=0.05)
    y = -1.0 if link.levels else -5.0
    assert_like_twin(link, y, omega, covariance, (2.5, 500 if link.rank == 2 else 20_000), 2e-2)


@pytest.mark.parametrize("link", NOISELESS, ids=name_of)
def test_noiseless_links_obey_the_identities_of_a_score(link):
    count = 1000 if link.rank == 3 else 5000
    y, omega, covariance = rows_of(link, count)
    found = denoise(link, y, omega, covariance)
    for terms in (found.g, found.g[:, :, None] * found.g[:, None] + found.jacobian):
        assert (abs(terms.mean(axis=0)) <= 4 * terms.std(axis=0) / count**0.5).all()
    step = 1e-4 * np.eye(link.rank)[0]
    above, below = (denoise(link, y[:20], omega[:20] + s, covariance) for s in (step, -step))
    np.testing.assert_allclose((above.g - below.g) / 2e-4, found.jacobian[:20, 0], atol=5e-3)
    slopes = (above.log_evidence - below.log_evidence) / 2e-4
    np.testing.assert_allclose(slopes, found.g[:20, 0], atol=5e-3)


def test_a_discrete_link_of_the_users_matches_the_catalogues():
    y, omega, covariance = rows_of(Link("parity"), 10)
    own = denoise(Link(lambda z: np.sign(z.prod(1)), 2), y, omega, covariance)
    np.testing.assert_allclose(own.g, denoise("parity", y, omega, covariance).g, atol=0.02)


@pytest.mark.parametrize("link", [Link("monomial"), Link("committee"), NOISY[-1]], ids=name_of)
def test_a_row_does_not_depend_on_the_others_in_its_tile(link):
    y, omega, covariance = rows_of(link, 60, 0.1)
    whole, part = denoise(link, y, omega, covariance), denoise(link, y[50:], omega[50:], covariance)
    np.testing.assert_allclose(part.jacobian, whole.jacobian[50:], atol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("link", NOISY + NOISELESS + OF_RANK_3, ids=name_of)
def test_the_device_agrees_with_the_host(link):
    given = rows_of(link, 3)
    given[1][0] += 5  # so that some rows are refined
    found, expected = denoise(link, *to_device(given, "cuda")), denoise(link, *given)
    assert all(map(on_gpu, vars(found).values()))
    np.testing.assert_allclose(to_host(found.jacobian), expected.jacobian, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_stated_memory_covers_a_devices_slabs(device, monkeypatch):
    monkeypatch.setattr("lofistream.multiindex.denoisers.rules.device_of", lambda _: device)
    link = NOISY[-1]
    given, cost = rows_of(link, 300), denoiser_cost(link, device)
    tracemalloc.start()
    denoise(link, *given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= cost.accumulator + 300 * cost.scratch


def test_the_best_prediction_is_the_mean_label(device):
    omega, covariance = to_device((OMEGA[None, :2], COVARIANCE[:2, :2]), device)
    assert to_host(best_prediction("monomial", omega, covariance)) == pytest.approx([0.1 - 0.06])
    found = to_host(best_prediction("perceptron", omega[:, :1], 0.09))
    assert found == pytest.approx([0.68269], abs=0.01)
    with pytest.raises(InputError, match="shapes"):
        best_prediction("monomial", omega[:, :1], covariance)


def test_the_users_own_denoiser_is_used_and_checked():
    def exact(y, omega, covariance):
        return (y[:, None] - omega) / covariance, -np.ones((len(y), 1, 1)) / covariance

    given = rows_of(Link("linear"), 5)
    found = denoise(Link(lambda z: z[:, 0], 1, denoiser=exact), *given)
    np.testing.assert_allclose(found.g, denoise("linear", *given).g)
    with pytest.raises(InputError, match=r"must return \(g, ∂g\)"):
        denoise(Link("linear", denoiser=lambda y, *_: y), *given)


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (Link(lambda z: z.prod(1), 2), "Assume some noise"),
        (Link(lambda z: z.prod(1), 4, 0.1), "too high for quadrature"),
        (Link("parity", 5), "too high for quadrature"),
        (Link(sampler=logistic, rank=1), "log_likelihood"),
        (Link(lambda z: np.random.default_rng(0).normal(z[:, 0]), 1), "draws random numbers"),
    ],
)
def test_a_link_without_a_denoiser_is_refused_when_its_cost_is_asked(link, message):
    with pytest.raises(InputError, match=message):
        denoiser_cost(link)


@pytest.mark.parametrize(
    ("name", "y", "omega", "covariance", "message"),
    [
        ("phase-retrieval", -1, [0], 1, "cannot give the label -1"),
        ("sine", 2, [0], 1, "cannot give the label 2"),
        ("parity", 0, [0, 0], np.eye(2), "cannot give the label 0"),
        ("norm", -1, [0, 0], np.eye(2), "cannot give the label -1"),
        ("grand-staircase", -2, [0, 0, 0], np.eye(3), "cannot give the label -2"),
        ("linear", np.nan, [0], 1, "NaN"),
        ("linear", 1, [0], 0, "positive definite"),
        ("parity", 1, [0], 1, "shapes"),
    ],
)
def test_bad_arguments_are_refused(name, y, omega, covariance, message):
    with pytest.raises(InputError, match=message):
        denoise(name, np.array([y]), np.array([omega]), covariance)


def test_a_likelihood_too_sharp_for_the_grid_is_reported():
    link = Link(lambda z: z[:, 0] * z[:, 1], 2, 1e-4)
    with pytest.warns(LofiWarning, match="too sharp"):
        denoise(link, *rows_of(link, 4))
