"""Whose files are whose, and which data a piece of work belongs to."""

import os
import shutil

import numpy as np
import pytest
import zarr
from samples import fit, quadratic_rows, write_store

import lofistream
from lofistream import InputError
from lofistream.engine.inputs import open_data
from lofistream.pipeline.folders.verification import verify

TRAIN = quadratic_rows(1500, 40, dtype=np.float32)
OTHER = TRAIN[0], -TRAIN[1]
RECIPE = {"generator": "planted", "dimension": 200, "rows": 4000, "strengths": [1.0]}


def test_data_that_changes_during_a_run_leaves_nothing_that_was_made_from_it(
    tmp_path, rounds, caplog
):
    expected = fit(tmp_path / "clean", TRAIN).predict(TRAIN[0])
    store, other = tmp_path / "train.zarr", tmp_path / "other.zarr"
    write_store(other, *OTHER)

    def swap():
        store.rename(tmp_path / "aside")
        other.rename(store)
        (tmp_path / "aside").rename(other)
        rounds.after = lambda: None

    caplog.clear()
    rounds.after = lambda: "layer 0" in caplog.text and swap()
    with pytest.raises(InputError, match=r"train\.zarr/x.* changed during the run"):
        fit(tmp_path, TRAIN)
    swap()
    np.testing.assert_array_equal(fit(tmp_path, TRAIN).predict(TRAIN[0]), expected)


def test_files_of_one_name_size_and_time_are_told_apart(tmp_path):
    names = set()
    for folder, (x, y) in (("a", TRAIN), ("b", OTHER)):
        zarr.open_group(store := tmp_path / folder / "d.zarr").create_array(
            "x", data=y[:, None], compressors=None
        )
        np.savez(archive := tmp_path / folder / "d.npz", x=x, y=y)
        for file in (tmp_path / folder).rglob("*"):
            os.utime(file, (0, 0))
        names |= {open_data(store, y=None).fingerprint(), open_data(archive).fingerprint()}
    assert len(names) == 4


def test_a_change_behind_a_link_is_noticed(tmp_path):
    write_store(store := tmp_path / "d.zarr", *TRAIN)
    (store / "y/c").rename(tmp_path / "chunks")
    (store / "y/c").symlink_to(tmp_path / "chunks")
    before = open_data(store).fingerprint()
    zarr.open_array(store / "y", mode="r+")[7] = 0
    assert open_data(store).fingerprint() != before


def test_a_file_that_appears_at_a_stores_path_during_the_write_survives(tmp_path, rounds):
    def put_a_file():
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/thesis.txt").touch()

    rounds.after = put_a_file
    with pytest.raises(InputError, match="will not be overwritten"):
        lofistream.generate(RECIPE, tmp_path / "data")
    assert (tmp_path / "data/thesis.txt").exists()
    assert open_data(next(tmp_path.glob("*.partial"))).rows == RECIPE["rows"]


def test_a_run_does_not_delete_its_own_input(tmp_path):
    fit(tmp_path, TRAIN, keep_features=True)
    (store,) = tmp_path.glob("out/features/*-projected.zarr")
    with pytest.raises(InputError, match="which a run there would delete"):
        fit(tmp_path, None, data={"train": str(store)})
    assert store.exists()


def test_features_are_cleared_from_an_earlier_scratch_and_behind_a_link(tmp_path, rounds, caplog):
    def interrupt():
        if "Gram" in caplog.text:
            raise KeyboardInterrupt

    rounds.after = interrupt
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, TRAIN, where={"scratch": tmp_path / "first"})
    assert any((tmp_path / "first").iterdir())
    rounds.after = lambda: None
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/features").symlink_to(tmp_path / "elsewhere")
    fit(tmp_path, TRAIN)
    assert not [*(tmp_path / "first").iterdir(), *(tmp_path / "elsewhere").iterdir()]


def test_verify_reads_zipped_stores_plain_folders_and_subgroups(tmp_path):
    write_store(store := tmp_path / "d.zarr", *TRAIN, chunks=(500, 40))
    (store / "x/c/1/0").unlink()
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", store)
    (store / "zarr.json").unlink()
    for location in (zipped, store):
        (fault,) = verify(location).faults
        assert "absent chunks: c/1/0" in fault
    lofistream.generate({**RECIPE, "rows": 10}, made := tmp_path / "made.zarr")
    next(file for file in made.glob("truth/*/c/**/*") if file.is_file()).write_bytes(b"12345678")
    assert "truth" in verify(made).faults[0]
