"""Links, and the rows that they generate."""

import pickle

import numpy as np
import pytest

import lofistream
from lofistream import InputError
from lofistream.data.generators.recipes import parse_recipe
from lofistream.data.trees import content_digest
from lofistream.multiindex import Link, synthetic

RECIPE = {"generator": "multi-index", "dimension": 12, "link": "monomial"}


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        (Link("Phase retrieval"), 4),
        (Link("hermite-3"), 2 / 6**0.5),
        (Link("bump"), 4 * np.exp(-4)),
        (Link("norm", 3), 14),
        (Link("parity"), -1),
        (Link("committee"), 1),
        (Link("two-layer", coefficients=[2, 5], activation="relu"), 4),
        (Link("staircase"), 2 - 6 - 6),
        (Link("grand-staircase"), 3),
    ],
)
def test_the_catalogue_has_the_usual_formulas(link, expected):
    assert link(np.array([[2.0, -3, 1]])[:, : link.rank]) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": "party"}, "Did you mean 'parity'"),
        ({"function": np.sum}, "needs a rank"),
        ({"function": "sine", "rank": 2}, "has rank 1, not 2"),
        ({"function": "sine", "noise": -1}, "standard deviation"),
        ({"function": "sine", "activation": "relu"}, "two-layer"),
        ({"function": "two-layer", "rank": 3, "coefficients": [1]}, "needs 3 coefficients"),
        ({"function": "absent:f", "rank": 1}, "Cannot import"),
        ({"sampler": np.add, "rank": 1, "noise": 1}, "own noise"),
        ({}, "either a function or a sampler"),
    ],
)
def test_a_link_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Link(**arguments)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: np.sqrt(z[:, 0]), r"NaN or infinity, at z = \[-1.0, 2.0\]"),
        (lambda z: z, r"one real number for each row.*\(3, 2\)"),
        (lambda z: z[0] * z[1], "one real number for each row"),
        (lambda z: None, "one real number for each row"),
        (lambda z: z[:, 2], "raised IndexError"),
        (lambda z: np.square(z, out=z)[:, 0], "read-only"),
    ],
)
def test_a_function_that_misbehaves_is_named(function, message):
    with pytest.raises(InputError, match=message):
        Link(function, 2)(np.array([[1.0, 2], [-1, 2], [3, 4]]))


def test_a_closure_travels_and_is_named_by_what_it_captured():
    def scaled(gain):
        return lambda z: gain * z[:, 0]

    first, second = (Link(scaled(gain), 1) for gain in (2, 3))
    assert content_digest(first) != content_digest(second)
    copy = pickle.loads(pickle.dumps(second))
    assert content_digest(copy) == content_digest(second)
    assert copy(np.ones((1, 1))) == [3]


def test_rows_follow_their_link_and_are_the_same_in_any_read():
    source = synthetic(Link(lambda z: z[:, 0] * z[:, 1], 2, noise=0.5), 12, 4000, seed=3)
    x, y = source.arrays()
    np.testing.assert_allclose(source.basis.T @ source.basis, np.eye(2), atol=1e-6)
    assert np.std(y - (x @ source.basis).prod(axis=1)) == pytest.approx(0.5, abs=0.02)
    np.testing.assert_allclose(source.only("y").reader()(100, 170)["y"], y[100:170], atol=1e-5)
    fresh = synthetic(source.link, 12, 10, seed=3, test=True)
    assert (fresh.basis == source.basis).all()
    assert not np.isin(fresh.arrays()[1], y).any()


def test_a_link_that_draws_its_own_noise_cannot_generate_rows():
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="different labels for the same z"):
        synthetic(Link(lambda z: rng.normal(z[:, 0]), 1), 3, 10)


def test_a_sampler_gets_uniform_numbers():
    _, y = synthetic(Link(sampler=lambda z, u: u < 0.2, rank=1), 3, 4000).arrays()
    assert y.mean() == pytest.approx(0.2, abs=0.02)


def test_a_recipe_with_its_own_link_writes_the_rows_of_the_same_seed(tmp_path):
    (tmp_path / "mine.py").write_text("def f(z):\n    return z[:, 0] * z[:, 1]\n")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        'generator = "multi-index"\nlink = "mine:f"\nrank = 2\ndimension = 12\nrows = 7'
    )
    store = tmp_path / "rows.zarr"
    written = lofistream.generate(recipe, store, seed=3, set={"rows_ratio": 2.5})
    same = synthetic("monomial", 12, 30, seed=3)
    assert (lofistream.truth(store).levels[0].directions == same.basis).all()
    assert written.rows == 30
    np.testing.assert_allclose(
        lofistream.moments(store).linear, lofistream.moments(same).linear, atol=1e-6
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rows": 5, "rows_ratio": 2}, "not both"),
        ({"rows_ratio": 1e15}, "Lower it"),
        ({"rows": 5, "rank": 13}, "dimension at least as large"),
        ({"rows": 5, "link": "mine:f"}, "needs its rank"),
        ({"rows": 5, "link": "abs", "rank": 2}, "has rank 1"),
    ],
)
def test_a_bad_recipe_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        parse_recipe(RECIPE | keys, "")
