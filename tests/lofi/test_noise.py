"""The noise edge and each direction's significance, at the first filter and past it."""

import numpy as np
import pytest
import twin
from samples import quadratic_rows

import lofistream
from lofistream import InputError, LofiWarning
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.stream import run_once
from lofistream.features.weights import Weigh
from lofistream.lofi.rank.noise import NoiseTask
from lofistream.lofi.rank.nulls import Nulls
from lofistream.lofi.rank.replication import permutation_test
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.rows import Collect


def fitted(rows, layers):
    return lofistream.LoFiTransformer(layers=layers, standardize=False).fit(*rows).model_


def dense_operator(x, w):
    """C for one column of weights, and M's root for several."""
    matrices = [twin.moments(x, column)[1] for column in w.T]
    if len(matrices) == 1:
        return matrices[0]
    values, vectors = np.linalg.eigh(sum(c @ c for c in matrices))
    return (vectors * np.sqrt(values)) @ vectors.T


def dense_edge(x, w, nulls, removed):
    rest = np.eye(x.shape[1]) - removed @ removed.T
    squares = [rest @ np.linalg.matrix_power(dense_operator(x, n), 2) @ rest for n in nulls]
    if w.shape[1] == 1:
        squares = [np.linalg.matrix_power(dense_operator(x @ rest, n), 2) for n in nulls]
    reach = np.sqrt(max(np.linalg.eigvalsh(square)[-1] for square in squares))
    traces = [twin.moments(x @ rest, column)[1].trace() for column in w.T]
    return reach + min(reach, np.linalg.norm(traces) / (x.shape[1] - removed.shape[1]))


def null_weights(y, draws, labels):
    weights = Features(open_data((y, y)).only("y"), (Weigh(),))
    nulls, zeros = Nulls(draws, labels, labels > 1, "magnitude", 5, 1), np.zeros(labels)
    with Execution().runner() as runner:
        (drawing,) = nulls.weights(weights, zeros, zeros, runner)
        (drawn,) = run_once(weights, Pass((Collect("w"),), (drawing,)), runner)
    return drawn.reshape(len(y), -1, labels).transpose(1, 0, 2)


@pytest.mark.parametrize(("labels", "formed"), [(1, True), (1, False), (2, True), (2, False)])
@pytest.mark.usefixtures("device")
def test_each_edge_is_the_strongest_null_away_from_the_real_directions(labels, formed, monkeypatch):
    monkeypatch.setattr(Nulls, "can_form", lambda *_: formed)
    x, y = quadratic_rows(1500, 24)
    w = np.stack([y, x[:, 1] ** 2 + x[:, 2] ** 2 + 2 * np.sin(9 * x[:, 0])], axis=1)[:, :labels]
    w -= w.mean(axis=0)
    values, vectors = twin.top_pairs(dense_operator(x, w), 5)
    with Execution().runner() as runner:
        how = (Weigh(), values, vectors, runner, Contrasts(2) if labels > 1 else None)
        found = NoiseTask(3, "magnitude", 5).test(Features(open_data((x, w))), *how)

    nulls = null_weights(w, 3, labels)
    np.testing.assert_allclose(nulls.mean(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(abs(nulls[3:]), [abs(w)] * 3, atol=0.2)
    assert abs(nulls[:, :, 0] @ w[:, 0]).max() < 0.15 * len(w) * w[:, 0].var()
    assert found.count >= 2
    expected = [dense_edge(x, w, nulls, vectors[:, :kept]) for kept in (0, found.count)]
    np.testing.assert_allclose(found.edges[[0, -1]], expected, rtol=1e-6 if formed else 0.04)
    assert found.count == (abs(values) > found.edge).sum()


def test_a_strong_direction_does_not_hide_weak_ones(client):
    x, _ = quadratic_rows(2000, 12)
    y = (x[:, :3] ** 2 - 1) @ [1, -0.7, 0.6]
    x[:, 0] *= 10
    for where in ({}, {"client": client}):
        found = lofistream.directions((x, y), 6, center=True, null_draws=19, **where)
        assert found.significant == 3
        assert abs(found.eigenvalues[1]) < found.edges[0]
        assert (found.p_values[:3] == 0.05).all()
        assert (found.p_values[3:] > 0.05).all()


def test_more_draws_give_finer_p_values_at_the_same_level():
    found = lofistream.directions(quadratic_rows(1000, 6), 4, center=True, null_draws=99)
    assert found.p_values[:2].values.tolist() == [0.01, 0.01]
    assert found.significant == (found.p_values <= 0.05).sum() == 2


def test_the_mean_of_uncentred_labels_is_no_finding():
    x, y = quadratic_rows(2000, 8)
    x[:, 1] *= 2
    noise = 5 + np.random.default_rng(1).standard_normal(len(x))
    with pytest.warns(LofiWarning, match="found nothing"):
        assert lofistream.directions((x, noise), 2, null_draws=19).significant == 0
    # Here the label's dependence shrinks the eigenvalue that its mean gives.
    assert lofistream.directions((x, 9 - y), 1, null_draws=19).significant == 1


def test_a_sample_of_rows_gives_nearly_the_edge_of_all():
    x, y = quadratic_rows(8000, 10)
    values, vectors = twin.top_pairs(twin.moments(x, y - y.mean())[1], 4)
    with Execution().runner() as runner:
        how = (Features(open_data((x, y))), Weigh(offset=y.mean()), values, vectors, runner)
        whole, sampled = (NoiseTask(19, "magnitude", 0, rows=n).test(*how) for n in (None, 1000))
    assert (sampled.rows, sampled.count, whole.count) == (1000, 2, 2)
    assert 0.9 < sampled.edge / whole.edge < 1.5


def test_many_classes_are_tested_in_batches():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((1500, 6)), np.arange(1500) % 15
    x[:, 0] *= np.where(y < 7, 2, 1)
    layer = {"rank": 3, "linear": False, "null_draws": 19}
    assert Nulls(19, 15, True, "magnitude", 0, 1).batches == 2
    assert fitted((x, y), [layer]).layers[0].filter.significant == 1


@pytest.mark.filterwarnings("ignore:Layer 0 found nothing")
def test_noise_that_an_earlier_layer_has_fitted_is_not_significant():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((300, 200)), rng.standard_normal(300)
    layers = [{"rank": 4, "width": 60}, {"rank": 2, "null_draws": 19}]
    with pytest.warns(LofiWarning, match="Layer 1 found nothing .* on held-out rows"):
        result = fitted(rows, layers).result["layers"][1]
    assert abs(result["eigenvalues"][0]) > result["edges"][0]
    assert result["significant"] == 0
    assert min(result["p_values"]) > 0.05


@pytest.mark.parametrize("lift", ["random", "kernel"])
def test_a_deeper_layer_keeps_what_holds_on_other_rows(lift):
    layers = [{"rank": 3, "lift": lift, "width": 40}, {"rank": 3, "null_draws": 19}]
    train = quadratic_rows(800, 6)
    tested = fitted(train, layers)
    assert tested.result["layers"][1]["significant"] >= 2
    untested = fitted(train, [layers[0], {"rank": 3}])
    np.testing.assert_array_equal(tested.layers[1].vectors, untested.layers[1].vectors)


def test_shuffled_labels_give_uniform_p_values_even_for_skewed_features():
    rng = np.random.default_rng(0)
    values, weights = rng.lognormal(size=(80, 400)), 1.0 * (rng.random((80, 1)) < 0.2)
    values[:, 0] += 9 * weights[:, 0]
    values[:, 1] = 3
    p_values = permutation_test(values, weights, seed=0)
    assert p_values[:2].tolist() == [0.001, 1]
    shares = [(p_values[2:] <= level).mean() for level in (0.05, 0.5)]
    np.testing.assert_allclose(shares, [0.05, 0.5], rtol=0.4)


def test_too_few_rows_to_hold_out_are_refused_by_name():
    layers = [{"rank": 2, "width": 10}, {"rank": 1, "null_draws": 19}]
    with pytest.raises(InputError, match="at least 40 training rows, but there are 30"):
        fitted(quadratic_rows(30, 4), layers)
