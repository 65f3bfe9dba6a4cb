import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import fit
from scipy import stats

import lofistream
from lofistream import Execution, InputError
from lofistream.data.generators.base import Draw
from lofistream.data.generators.planted import PlantedRecipe
from lofistream.data.memory import MemoryArray
from lofistream.data.selection import Subset, Without, row_keys
from lofistream.data.source import Zip
from lofistream.engine.inputs import open_data
from lofistream.naming import split_seed
from lofistream.pipeline.folders.folder import existing_folder
from lofistream.pipeline.splitting import split_rows
from lofistream.pipeline.studies.reopened_job import reopen_job


def numbers(count):
    return MemoryArray("x", np.arange(count))


def everything(source):
    return source.reader()(0, source.rows)["x"]


@given(st.integers(2, 200_000), st.floats(0, 1), st.integers(0, 99))
def test_a_subset_has_exactly_its_rows_however_it_is_read(count, share, seed):
    rows = max(2, int(share * count))
    subset = Subset(numbers(count), rows, seed)
    chosen = everything(subset)
    assert len(chosen) == rows
    assert (np.diff(chosen) > 0).all()
    part = pickle.loads(pickle.dumps(subset.part(rows // 2, rows)))
    np.testing.assert_array_equal(part.reader()(rows // 2, rows)["x"], chosen[rows // 2 :])
    assert np.isin(everything(Subset(numbers(count), rows // 2, seed)), chosen).all()


def split(y, fraction, seed, classes):
    with Execution(progress=False).runner() as runner:
        source = Zip(numbers(len(y)), MemoryArray("y", y))
        return map(everything, split_rows(source, fraction, seed, classes, runner).values())


@settings(max_examples=15)
@given(st.integers(20, 140_000), st.floats(0.05, 0.95), st.integers(0, 99))
def test_a_split_gives_every_row_to_one_side(count, fraction, seed):
    train, test = split(np.zeros(count), fraction, seed, ())
    assert len(test) == round(fraction * count)
    np.testing.assert_array_equal(np.sort(np.append(train, test)), np.arange(count))


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("sizes", [(7, 33), (1, 2, 3, 40, 500), (4, 60_000, 90_000)])
@pytest.mark.parametrize("fraction", [0.2, 0.7])
def test_a_split_holds_out_the_smallest_keys_of_each_class_in_proportion(sizes, fraction):
    y = np.random.default_rng(0).permutation(np.repeat(10 * np.arange(len(sizes)), sizes))
    train, test = split(y, fraction, 5, np.unique(y).tolist())
    assert len(test) == round(fraction * len(y))
    np.testing.assert_array_equal(np.sort(np.append(train, test)), np.arange(len(y)))
    by_key = np.argsort(row_keys(5, np.arange(len(y))))
    for label, size in zip(np.unique(y), sizes, strict=True):
        held = test[y[test] == label]
        assert len(held) < size
        assert abs(len(held) - fraction * size) <= 1
        assert set(held) == set(by_key[y[by_key] == label][: len(held)])


def test_a_split_never_takes_the_only_row_of_a_class():
    train, test = split(np.array([0, 1, 2, 3, 4, 4]), 0.5, 0, range(5))
    assert (train[:4].tolist(), len(test)) == ([0, 1, 2, 3], 1)
    with pytest.raises(InputError, match="No class has two rows"):
        split(np.arange(6), 0.5, 0, range(6))


def test_whole_amounts_are_ingested_with_a_uniform_split(tmp_path):
    prices = np.random.default_rng(0).lognormal(6, 1, 200).astype(int)
    lofistream.ingest((np.arange(200.0), prices), tmp_path / "t.zarr", test_fraction=0.25)
    _, uniform = split(prices, 0.25, split_seed(0, "rows", "test fraction"), ())
    np.testing.assert_array_equal(everything(open_data(tmp_path / "t-test.zarr")), uniform)


def test_a_run_that_records_no_stratify_reopens_with_its_uniform_split(tmp_path):
    rows = np.arange(60.0)[:, None], np.arange(60) % 3
    data = {"test_fraction": 0.3, "stratify": False}
    fit(tmp_path, rows, layers=[], data=data, readout={"penalty": 1.0})
    folder = existing_folder(tmp_path / "out")
    for name in ("run.json", "result.json"):
        values = folder.read(name)
        del values["settings"]["data"]["stratify"]
        folder.write(name, values)
    with Execution(progress=False).runner() as runner:
        job = reopen_job(folder, runner)
    seed = job.pipeline.stream_seed("rows", "test fraction")
    uniform, by_class = (list(split(rows[1], 0.3, seed, c))[1].tolist() for c in ((), (0, 1, 2)))
    assert everything(job.sources["test"]).ravel().tolist() == uniform != by_class


def test_a_subset_is_uniform_and_depends_on_its_seed():
    first, second = (everything(Subset(numbers(300_000), 5000, seed)) for seed in (1, 2))
    assert stats.kstest(first / 300_000, "uniform").pvalue > 0.01
    assert np.isin(first, second).mean() < 0.05


@given(st.sets(st.integers(0, 29), max_size=29))
def test_dropped_rows_are_skipped_and_the_rest_keep_their_names(dropped):
    kept = [row for row in range(30) if row not in dropped]
    source = Without(numbers(30), np.array(sorted(dropped), int))
    assert everything(source).tolist() == kept
    assert source.locate("x", len(kept) - 1) == f"x, row {kept[-1]}"


def test_generated_rows_follow_their_recipe_for_any_chunking():
    recipe = PlantedRecipe(
        generator="planted", dimension=7, rows=900, strengths=[1, -0.5], noise=0.1
    )
    source = recipe.source(Draw(1, 2, 900))
    whole, part = source.reader()(0, 900), source.reader()(313, 700)
    np.testing.assert_array_equal(part["x"], whole["x"][313:700])
    np.testing.assert_allclose(part["y"], whole["y"][313:700], atol=1e-5)
    noise = whole["y"] - np.tanh((source.truth().hidden(whole["x"])[0] ** 2 - 1) @ [1, -0.5])
    assert 0.09 < noise.std() < 0.11
    test = recipe.source(Draw(1, 2, 900, "test")).reader()(0, 900)
    assert not {row.tobytes() for row in test["x"]} & {row.tobytes() for row in whole["x"]}
