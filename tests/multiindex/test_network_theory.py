"""The theory of two-layer networks, against reference values and other derivations."""

import math

import numpy as np
import pytest
import twin_networks as twin
from hypothesis import given, settings
from hypothesis import strategies as st

from lofistream import multiindex as mi
from lofistream.errors import InputError

NOISY, MIXED = mi.Link("linear", noise=0.5), mi.Link(lambda z: z[:, 0] + z[:, 0] ** 2, rank=1)


def test_activations_have_their_coefficients():
    assert mi.activation_coefficients("relu") == pytest.approx((0.39894, 0.5, 0.30141), abs=1e-5)
    assert mi.activation_coefficients(np.tanh) == pytest.approx((0, 0.60571, 0.16558), abs=1e-5)


@pytest.mark.parametrize(
    ("activation", "link", "alpha", "gamma", "mean_penalty", "test", "train"),
    [
        ("relu", NOISY, 4, 2, 0.01, 0.8038, 0.2451),
        ("relu", NOISY, 2, 2, 0.01, 1.3058, 0.0619),
        ("relu", NOISY, 2, 4, 0.1, 0.6451, 0.0601),
        ("tanh", "perceptron", 4, 0.5, 0.01, 0.8127, 0.6303),
        ("relu", "hermite-2", 4, 2, 0.1, 1.2278, 0.6228),
    ],
)
def test_random_features_have_the_reference_errors(
    activation, link, alpha, gamma, mean_penalty, test, train
):
    penalty = mean_penalty * alpha / gamma
    errors = mi.random_features_error(
        link, rows=alpha, width=gamma, activation=activation, penalty=penalty
    )
    assert (errors.test, errors.train) == pytest.approx((test, train), abs=3e-4)


@settings(max_examples=12)
@given(*[st.floats(0.1, 20)] * 2, st.floats(1e-3, 10))
def test_the_fixed_point_agrees_with_the_marchenko_pastur_integral(alpha, gamma, penalty):
    errors = mi.random_features_error(NOISY, rows=alpha, width=gamma, penalty=penalty)
    expected = twin.proportional_errors(
        0.5, 0.301405, 1.25, 1, alpha, gamma, penalty * gamma / alpha
    )
    assert (errors.test, errors.train) == pytest.approx(expected, rel=1e-3)
    assert errors.test > NOISY.noise**2


def test_without_a_penalty_the_error_peaks_where_rows_meet_width():
    before, peak, after = (mi.random_features_error(NOISY, rows=3, width=p) for p in (1.5, 3, 30))
    assert peak.test > 1000 * before.test > 1000 * after.test
    assert after.train < 1e-12 < 0.1 < before.train


@pytest.mark.parametrize("scarce", ["rows", "width"])
def test_one_more_degree_is_fitted_at_each_power_of_d(scarce):
    plateaus, d = mi.plateau_errors(MIXED, 2), 10**6
    assert plateaus == pytest.approx([3, 2, 0], abs=1e-3)
    for degree, plateau in enumerate(plateaus):
        sizes = {
            "rows": d ** (degree + 1.3),
            "width": d ** (degree + 1.3),
            scarce: d ** (degree + 0.5),
        }
        assert mi.random_features_error(MIXED, dimension=d, **sizes).test == pytest.approx(
            plateau, abs=0.02
        )


def test_a_degree_that_the_activation_lacks_is_never_fitted():
    errors = mi.random_features_error(MIXED, rows=1e9, width=1e7, dimension=50, activation="tanh")
    assert errors.test == pytest.approx(2, abs=0.03)


def test_the_spike_and_the_neurons_have_the_reference_cosines():
    spike = mi.giant_step_spike("sine", alpha=4, rate=3)
    assert (spike.overlap, spike.alignment) == pytest.approx((0.773, 0.456), abs=1e-3)
    finite = mi.step_alignment("sine", dimension=10**5, rows=4 * 10**5, rate=3)
    assert finite == pytest.approx(spike.alignment, abs=2e-3)
    assert mi.giant_step_spike("phase-retrieval", alpha=math.inf, rate=3).overlap == 0


@pytest.mark.parametrize(("u", "lower", "upper"), [(1, 0.00269, 0.02489), (3, 0.00743, 0.01537)])
def test_the_giant_step_has_the_reference_bounds(u, lower, upper):
    bounds = mi.giant_step_bounds("sine", rate=u / (0.60571 * math.exp(-0.5)))
    assert (bounds.lower, bounds.upper) == pytest.approx((lower, upper), abs=1e-4)


def test_more_second_layer_values_lower_the_bound_and_fewer_rows_raise_it():
    plain, richer, starved = (
        mi.giant_step_bounds("sine", rate=3, **more).upper
        for more in ({}, {"second_layer": (1, 0.4)}, {"alpha": 4})
    )
    assert 2 * richer < plain < starved / 2


@pytest.mark.parametrize(
    ("k", "start", "rate", "steps", "end"),
    [
        (1, 0, 0.2, 10, 0.921),
        (2, 0.2, 0.1, 10, 0.721),
        (3, 0.3, 0.05, 20, 0.597),
        (3, 0, 0.05, 20, 0),
    ],
)
def test_a_neuron_on_the_sphere_follows_the_reference_recursion(k, start, rate, steps, end):
    how = {"dimension": 1000, "batch": 1000, "activation": f"hermite{k}" if k > 1 else "identity"}
    path = mi.sgd_path(f"hermite-{k}", steps, rate=rate, start=start, **how)
    assert path.cosines[-1, 0] == pytest.approx(end, abs=1e-3)


def test_a_second_step_climbs_a_staircase_but_does_not_leap():
    how = {"alpha": 4, "rate": 1, "activation": "relu", "reuse": False}
    climbed = mi.two_steps(mi.Link("staircase", 2), **how)
    assert (*climbed[0], climbed[1, 1]) == pytest.approx((0.5, 0, 0.163), abs=1e-3)
    leap = mi.Link(lambda z: z[:, 0] + (z[:, 1] ** 2 - 1) / 2**0.5, rank=2)
    assert mi.two_steps(leap, **how)[1, 1] == pytest.approx(0, abs=1e-3)


def test_reuse_moves_towards_an_odd_link_only():
    def moved(link, reuse):
        return mi.two_steps(link, alpha=4, rate=1, activation="relu", reuse=reuse)[1, 0]

    assert moved("hermite-3", True) == pytest.approx(-0.039, abs=1e-3)
    assert (moved("hermite-3", False), moved("hermite-4", True)) == pytest.approx((0, 0), abs=1e-3)


def test_a_row_seen_twice_pulls_at_a_cubic_where_one_seen_once_does_not():
    def end(repeats, rate):
        how = {"dimension": 10**5, "rate": rate / 10**5, "repeats": repeats, "start": 0}
        return mi.sgd_path("hermite-3", [repeats * 10**6], **how).cosines[-1, 0]

    assert end(1, 0.3) == 0
    assert end(2, 0.3) < -0.05


def test_two_small_steps_on_a_row_are_one_of_twice_the_size():
    how = {"dimension": 100, "start": 0.1}
    twice = mi.sgd_path("sine", [20_000], rate=1e-4, repeats=2, **how)
    doubled = mi.sgd_path("sine", [10_000], rate=2e-4, **how)
    assert twice.cosines == pytest.approx(doubled.cosines, abs=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mi.random_features_error("sine", rows=0, width=1), "rows needs a number above 0"),
        (lambda: mi.random_features_error("sine", rows=1, width=1, penalty=-1), "at least 0"),
        (lambda: mi.activation_coefficients("rleu"), "Did you mean 'relu'"),
        (lambda: mi.giant_step_spike("sine", alpha=1, rate=1, activation="step"), "no gradient"),
        (lambda: mi.sgd_path("sine", 3, dimension=9, rate=1, start=1.5), "start needs 1 cosine"),
        (lambda: mi.sgd_path("sine", 10**12, dimension=9, rate=1), "Ask for fewer"),
        (lambda: mi.sgd_path(mi.Link("norm", 5), 3, dimension=9, rate=1), "too high"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
