"""A flipped bit, a cut or a deletion in each kind of file that we write; and a full disk."""

import os
import random
import re
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import xarray
from click.testing import CliRunner
from samples import fit, quadratic_rows, write_store

import lofistream
from lofistream import InputError
from lofistream.cli.main import main
from lofistream.engine.stopping import WARNED
from lofistream.errors import Stopped
from lofistream.pipeline.folders.verification import verify

TRAIN, TEST = quadratic_rows(2400, 40, dtype=np.float32), quadratic_rows(50, 40, seed=1)
JOB = {
    "layers": [{"rank": 2, "width": 60, "store": "lifted"}],
    "solver": {"route": "matrix-free"},
    "keep_features": True,
}


def flip(file, rng):
    content = bytearray(file.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    file.write_bytes(content)


def cut(file, rng):
    os.truncate(file, rng.randrange(file.stat().st_size - 1))


def delete(file, rng):
    file.unlink()


def one_of_each_kind(folder, rng):
    """Files whose paths differ only in numbers and in the name of an array are of one kind."""
    files, kinds = sorted(f for f in folder.rglob("*") if f.is_file()), {}
    for file in rng.sample(files, len(files)):
        name = re.sub(
            r"(intake|layer|readout)?[0-9a-f-]*\d[0-9a-f]*", "", str(file.relative_to(folder))
        )
        kinds[re.sub(r"(zarr|partial)/(?!commit|checkp)[\w-]+/", "/array/", name)] = file
    return [kinds[kind] for kind in sorted(kinds)]


def restore(folder, copy):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


@pytest.mark.parametrize(("turn", "harm"), [(0, flip), (1, cut), (2, delete)])
def test_damage_to_a_finished_run_is_found_and_never_gives_a_wrong_answer(tmp_path, turn, harm):
    expected, out, rng = fit(tmp_path, TRAIN, TEST, **JOB), tmp_path / "out", random.Random(1)
    shutil.copytree(out, tmp_path / "copy")
    assert not verify(out).faults
    files, found = one_of_each_kind(out, rng), 0
    for index, file in enumerate(files):
        restore(out, tmp_path / "copy")
        harm(file, rng)
        faults = verify(out).faults
        try:
            loaded = lofistream.load(out)
            assert loaded.result == expected.result, file
            np.testing.assert_array_equal(loaded.predict(TEST[0]), expected.predict(TEST[0]))
        except InputError:
            assert faults, file
        found += bool(faults)
        if faults and index % 3 != turn:  # each kind of file is mended after one of the harms
            continue
        # Another readout has to read the features.
        again = fit(tmp_path, TRAIN, TEST, readout={"penalty": expected.readout.penalty}, **JOB)
        np.testing.assert_allclose(again.predict(TEST[0]), expected.predict(TEST[0]), atol=1e-4)
    assert len(files) >= 10
    assert found >= len(files) - 5  # some files only vouch for others, and some bits mean nothing


@pytest.mark.parametrize(
    ("harm", "stop"), [(flip, "lifted"), (cut, "resolved"), (flip, "resolved"), (delete, "lifted")]
)
def test_damage_to_a_checkpoint_or_a_draft_costs_only_time(tmp_path, rounds, caplog, harm, stop):
    expected, out, rng = fit(tmp_path, TRAIN, **JOB), tmp_path / "out", random.Random(2)
    shutil.rmtree(out)
    caplog.clear()
    rounds.after = lambda: stop in caplog.text and WARNED.set()
    with pytest.raises(Stopped):
        fit(tmp_path, TRAIN, **JOB)
    WARNED.clear()
    rounds.after = lambda: None
    shutil.copytree(out, tmp_path / "copy")
    files = [f for f in one_of_each_kind(out, rng) if re.search("checkpoints|partial", str(f))]
    assert len(files) >= 6
    for file in files:
        restore(out, tmp_path / "copy")
        harm(file, rng)
        again = fit(tmp_path, TRAIN, **JOB)
        np.testing.assert_array_equal(again.predict(TEST[0]), expected.predict(TEST[0]), str(file))
        assert not list(out.rglob("*.partial"))


def test_a_layer_that_is_made_again_differently_takes_later_stages_with_it(tmp_path, monkeypatch):
    expected = fit(tmp_path, TRAIN, **JOB).predict(TEST[0])
    shutil.rmtree(next(tmp_path.glob("out/model/layer0-*")))
    with pytest.raises(InputError, match=r"layer0-\w+\.zarr is missing"):
        lofistream.load(tmp_path / "out")
    # Another plan may find an eigenvector with the other sign.
    monkeypatch.setattr(
        "lofistream.linalg.lanczos.fix_signs", lambda v: -lofistream.linalg.orthogonal.fix_signs(v)
    )
    mended = fit(tmp_path, TRAIN, **JOB).predict(TEST[0])
    np.testing.assert_array_equal(mended, fit(tmp_path / "fresh", TRAIN, **JOB).predict(TEST[0]))
    assert not np.allclose(mended, expected)


RECIPE = {"generator": "planted", "dimension": 12, "rows": 300, "strengths": [1.0]}


def test_verify_names_the_damage_in_a_data_set_and_a_run_stops_at_it(tmp_path):
    lofistream.generate(RECIPE, store := tmp_path / "train.zarr")
    sound = CliRunner().invoke(main, ["verify", str(store)])
    assert (sound.exit_code, "is sound: read" in sound.output) == (0, True)
    flip(store / "x/c/0/0", random.Random(0))
    metadata = store / "y/zarr.json"
    metadata.write_text((original := metadata.read_text()).replace("float", "int"))
    damaged = CliRunner().invoke(main, ["verify", str(store)])
    assert damaged.exit_code == 2
    assert re.search(
        r"x has a damaged chunk, c/0/0.*\n.*y was written as.*\n.*Found 2 faults", damaged.output
    )
    metadata.write_text(original)
    with pytest.raises(InputError, match=r"train\.zarr/x has a damaged chunk, c/0/0"):
        fit(tmp_path, TRAIN)
    assert (store / "x/c/0/0").exists()


def test_verify_says_when_a_store_has_no_checksums(tmp_path):
    findings = verify(write_store(tmp_path / "theirs.zarr", *TEST))
    assert (findings.faults, findings.arrays) == ([], 2)
    assert "No checksums in" in findings.remarks[0]


def test_a_subset_that_xarray_saves_of_our_store_is_not_taken_for_damage(tmp_path):
    lofistream.generate(RECIPE, tmp_path / "all.zarr")
    some = xarray.open_zarr(tmp_path / "all.zarr", consolidated=False, chunks=None).isel(
        sample=slice(100), feature=slice(5)
    )
    some.to_zarr(tmp_path / "some.zarr", consolidated=False, write_empty_chunks=True)
    assert lofistream.moments(tmp_path / "some.zarr").quadratic.shape == (5, 5)


@pytest.fixture
def disk(tmp_path):
    """Sets the size of a file system of its own at tmp_path/out."""
    (out := tmp_path / "out").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", out], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}k", out], check=True)
    subprocess.run(["umount", out], check=True)


def test_a_disk_that_fills_again_and_again_keeps_what_is_finished(tmp_path, disk, caplog):
    caplog.set_level("INFO", "lofistream")
    expected, failures, model = fit(tmp_path / "roomy", TRAIN, **JOB), 0, None
    for size in (4, 8, 20, 50, 100, 150, 200, 300, 600, 900, 2000):
        disk(size)
        with suppress(OSError):
            model = fit(tmp_path, TRAIN, **JOB)
            break
        failures += 1
        with pytest.raises(InputError):
            lofistream.load(tmp_path / "out")
    assert failures >= 8
    assert "layer 0: kept from the last run" in caplog.text
    assert "Waiting" not in caplog.text
    np.testing.assert_array_equal(model.predict(TEST[0]), expected.predict(TEST[0]))
