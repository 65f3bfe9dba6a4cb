import itertools

import numpy as np
import pytest
import twin
import xarray
from hypothesis import given
from hypothesis import strategies as st

import lofistream
from lofistream import InputError
from lofistream.data.generators.base import Draw
from lofistream.data.generators.recipes import parse_recipe

HIERARCHY = {"generator": "hierarchy", "dimension": 9, "rows": 300}
GRAMMAR = {"generator": "random-hierarchy", "vocabulary": 4, "synonyms": 3, "depth": 2, "rows": 40}


def source(recipe, role="train", **changes):
    parsed = parse_recipe(recipe | changes, "test")
    return parsed.source(Draw(1, 2, parsed.count, role))


def rows(generated):
    return generated.reader()(0, generated.rows)


@pytest.mark.parametrize(
    ("changes", "widths"),
    [
        ({}, [3, 1]),
        ({"degree": 3, "epsilon": 0.7}, [5, 1]),
        ({"dimension": 16, "levels": 3}, [4, 2, 1]),
        ({"widths": [6, 4, 2], "link": "identity"}, [6, 4, 2, 1]),
        ({"spectrum": "flat", "scale": "small"}, [3, 1]),
    ],
)
def test_a_hierarchys_labels_are_the_standardised_link_of_its_truth(changes, widths):
    generated = source(HIERARCHY, rows=20_000, **changes)
    arrays, levels = rows(generated), generated.truth().levels
    assert [level.directions.shape[1] for level in levels] == widths
    h = arrays["x"]
    for level, degree in zip(levels, [changes.get("degree", 2), 2, 2, 2], strict=False):
        gram = level.directions.T @ level.directions
        np.testing.assert_allclose(gram, np.eye(len(gram)), atol=1e-6)
        h = twin.hermite(h, degree) @ level.directions
    score = h[:, 0] * (np.sqrt(2 / 3) if "scale" in changes else 1)
    linked = score if "link" in changes else np.tanh(score)
    assert np.corrcoef(linked, arrays["y"])[0, 1] > 1 - 1e-8
    if "link" not in changes:  # that one's tails are too heavy for a sample to show its variance
        np.testing.assert_allclose([arrays["y"].mean(), arrays["y"].std()], [0, 1], atol=0.03)


def test_a_flat_spectrum_is_plus_and_minus_one():
    last = source(HIERARCHY, dimension=16, spectrum="flat").truth().levels[-1]
    matrix = np.zeros((4, 4))
    matrix[np.tril_indices(4)] = last.directions[:, 0]
    np.testing.assert_allclose(matrix, np.diag([0.5, -0.5, 0.5, -0.5]))


def test_noise_has_its_stated_size_and_signs_are_classes():
    clean, noisy = (rows(source(HIERARCHY, rows=5000, noise=noise))["y"] for noise in (0, 0.3))
    assert (noisy - clean).std() == pytest.approx(0.3, rel=0.05)
    assert set(rows(source(HIERARCHY, link="sign"))["y"]) == {-1, 1}


@given(st.sampled_from([HIERARCHY, GRAMMAR]), st.integers(0, 38), st.integers(1, 40))
def test_a_row_depends_only_on_its_number(recipe, start, count):
    generated, stop = source(recipe), min(start + count, 40)
    for name, whole in rows(generated).items():
        for part in (generated, generated.only(name)):
            np.testing.assert_allclose(
                part.reader()(start, stop)[name], whole[start:stop], atol=1e-5
            )


def test_the_grammar_has_54_rows_that_parse_to_their_labels_and_split_without_overlap():
    train, test = source(GRAMMAR), source(GRAMMAR, "test", rows=14)
    x, y = (np.concatenate([rows(train)[name], rows(test)[name]]) for name in "xy")
    assert (x.sum(2) == 1).all()
    symbols = x.argmax(2)
    assert len(np.unique(symbols, axis=0)) == 54
    for rules in train.truth().rules[::-1]:
        parents = {tuple(t): parent for parent, tuples in enumerate(rules) for t in tuples}
        symbols = np.array([[parents[tuple(t)] for t in row.reshape(-1, 2)] for row in symbols])
    np.testing.assert_array_equal(symbols[:, 0], y)


def test_a_grammar_with_more_rows_than_any_integer_chooses_every_synonym_evenly():
    generated = source(GRAMMAR, depth=7, rows=3000, class_count=3, standardize=True)
    arrays = rows(generated)
    np.testing.assert_allclose(
        np.unique(arrays["x"]), np.array([-0.25, 0.75]) / np.sqrt(0.75), rtol=1e-6
    )
    np.testing.assert_allclose(np.bincount(arrays["y"]), 1000, rtol=0.1)
    synonym = {tuple(t): i for tuples in generated.truth().rules[-1] for i, t in enumerate(tuples)}
    for pair in (slice(0, 2), slice(-2, None)):
        chosen = [synonym[tuple(t)] for t in arrays["x"][:, pair].argmax(2)]
        np.testing.assert_allclose(np.bincount(chosen), 1000, rtol=0.1)


@pytest.mark.parametrize("recipe", [HIERARCHY, GRAMMAR])
@pytest.mark.usefixtures("device")
def test_a_generated_store_holds_the_recipes_rows_and_truth(recipe, tmp_path, client):
    written = lofistream.generate(recipe, tmp_path / "a.zarr", seed=3, client=client)
    stored = xarray.open_zarr(tmp_path / "a.zarr", consolidated=False)
    for name, array in rows(written).items():
        np.testing.assert_allclose(stored[name], array, atol=1e-5)
    loaded, drawn = lofistream.truth(tmp_path / "a.zarr"), lofistream.truth(recipe, seed=3)
    if recipe is GRAMMAR:
        np.testing.assert_array_equal(loaded.rules[1], drawn.rules[1])
    else:
        np.testing.assert_array_equal(*(t.hidden(stored.x.values)[-1] for t in (loaded, drawn)))


def test_rows_that_overlap_or_follow_another_teacher_are_refused(tmp_path):
    stores = {
        "train": {},
        "test": {"test_rows": 50},
        "other": {"seed": 1, "test_rows": 50, "set": {"noise": 0.1}},
    }
    for name, options in stores.items():
        lofistream.generate(HIERARCHY, tmp_path / name, **options)
    train, test = (
        xarray.open_zarr(tmp_path / n, consolidated=False).x.values for n in ("train", "test")
    )
    assert not any(np.array_equal(a, b) for a, b in itertools.product(train, test))

    def plan(**data):
        return lofistream.plan(lofistream.Pipeline(data={"train": tmp_path / "train"} | data))

    assert plan(test=tmp_path / "test").total.passes
    with pytest.raises(InputError, match="share rows"):
        plan(test=tmp_path / "train")
    with pytest.raises(InputError, match="different teachers"):
        plan(test=tmp_path / "other")
    with pytest.raises(InputError, match="only 54 distinct"):
        plan(train=GRAMMAR, test_rows=15)


def test_a_link_of_ones_own(tmp_path):
    (tmp_path / "links.py").write_text("def cube(s): return s ** 3")
    (tmp_path / "r.toml").write_text(
        'generator="hierarchy"\ndimension=9\nrows="= d*20"\nlink="links:cube"'
    )
    lofistream.generate(tmp_path / "r.toml", tmp_path / "a.zarr")
    stored = xarray.open_zarr(tmp_path / "a.zarr", consolidated=False)
    score = lofistream.truth(tmp_path / "a.zarr").hidden(stored.x.values)[-1][:, 0]
    assert len(score) == 180
    assert lofistream.plan(lofistream.Pipeline(data={"train": tmp_path / "r.toml"})).total.passes
    assert np.corrcoef(score**3, stored.y)[0, 1] > 1 - 1e-6


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (HIERARCHY | {"rows_exponent": 2}, "not both"),
        (HIERARCHY | {"generator": "heirarchy"}, "Did you mean 'hierarchy'"),
        (HIERARCHY | {"epsilon": 2}, "81 directions among 45"),
        (HIERARCHY | {"dimension": 10**5}, "limit"),
        (HIERARCHY | {"rows": None, "rows_exponent": 40}, "Lower it"),
        (GRAMMAR | {"synonyms": 5}, "16 tuples"),
        (GRAMMAR | {"rows": 55}, "only 54"),
    ],
)
def test_an_impossible_recipe_is_refused(recipe, message, tmp_path):
    with pytest.raises(InputError, match=message):
        lofistream.generate(recipe, tmp_path / "a.zarr")
    assert not any(tmp_path.iterdir())
