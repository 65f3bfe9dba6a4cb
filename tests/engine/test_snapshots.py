"""A snapshot gives back every bit, or nothing."""

import numpy as np

from lofistream.engine.snapshots import load_snapshot, save_snapshot


def test_small_and_large_arrays_come_back_bit_for_bit(tmp_path):
    arrays = [
        np.array([np.nan, -0.0, np.inf], np.float32),
        np.array([2**64 - 1], np.uint64),
        np.array(["é", ""]),
        np.array(True),
        np.zeros((0, 3), np.int16),
        np.arange(6.0).reshape(2, 3).T,
        np.arange(513.0),  # the least that goes to Zarr
    ]
    save_snapshot(tmp_path, arrays)
    for saved, loaded in zip(arrays, load_snapshot(tmp_path), strict=True):
        assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
        assert loaded.tobytes("A") == saved.tobytes("A")
        assert loaded.flags.writeable


def test_a_changed_bit_of_an_array_in_the_json_is_noticed(tmp_path):
    save_snapshot(tmp_path, np.ones(1))
    (file,) = tmp_path.glob("*/zarr.json")
    file.write_text(file.read_text().replace("0000f03f", "0000f13f"))
    assert load_snapshot(tmp_path) is None
