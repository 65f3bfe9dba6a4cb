import pickle
import shutil
import warnings

import dask.array as da
import numpy as np
import pytest
import twin
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from samples import quadratic_rows, write_store
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ZstdCodec

import lofistream
from lofistream import InputError
from lofistream.engine.inputs import open_data

X, Y = quadratic_rows(400, 70)
FORMS = {
    "default": {},
    "raw": {"compressors": None},
    "checksummed": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "sharded": {"shards": (200, 100)},
    "version 2": {"zarr_format": 2},
    "version 2, fortran": {"zarr_format": 2, "order": "F"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_codec_reads_back_the_same_rows(form, tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 50), **FORMS[form])
    np.testing.assert_array_equal(open_data(store).reader()(33, 377)["x"], X[33:377])


@given(
    st.tuples(st.integers(1, 30), st.integers(2, 5), st.integers(1, 4)),
    st.lists(st.tuples(st.integers(0, 22), st.integers(1, 23)), min_size=1, max_size=5),
)
def test_any_ranges_of_any_chunking(tmp_path_factory, chunks, ranges):
    x = np.arange(23 * 4 * 3, dtype=np.uint16).reshape(23, 4, 3)
    read = open_data(write_store(tmp_path_factory.mktemp("s"), x, Y[:23], chunks, (7,))).reader()
    for start, length in ranges:
        rows = read(start, stop := min(start + length, 23))
        np.testing.assert_array_equal(rows["x"], x[start:stop])
        np.testing.assert_array_equal(rows["y"], Y[start:stop])


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("chunks", [(100, 50), (7, 1000), (33, 64), (400, 1), (400, 70)])
def test_chunk_layout_does_not_change_the_answer(chunks, tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, chunks, y_chunks=(91,))
    matrix = twin.moments(X, Y)[1]
    np.testing.assert_allclose(lofistream.moments(store).quadratic, matrix, atol=1e-12)
    found = lofistream.directions(store, 2, route="matrix-free", tolerance=1e-8)
    assert twin.overlap(found.vectors, twin.top_pairs(matrix, 2)[1]) > 1 - 1e-10


def test_4_000_tiny_chunks_make_no_more_tasks_than_one(tmp_path):
    from dask.callbacks import Callback

    x, y = quadratic_rows(40_000, 3)
    group = zarr.open_group(tmp_path, mode="w")
    group.create_array("y", data=y)
    group.create_array(
        "x",
        shape=x.shape,
        dtype=x.dtype,
        chunks=(10, 3),
        compressors=None,
        chunk_key_encoding={"name": "v2"},
    )
    for index, chunk in enumerate(x.reshape(-1, 10, 3)):  # Zarr takes many times longer
        (tmp_path / "x" / f"{index}.0").write_bytes(chunk.tobytes())
    tasks = []
    with Callback(pretask=lambda key, *_: tasks.append(key)):
        found = lofistream.moments(tmp_path)
    np.testing.assert_allclose(found.quadratic, twin.moments(x, y)[1], atol=1e-12)
    assert 1 <= len(tasks) <= 2 * lofistream.Execution().planned_resources().threads


@pytest.mark.parametrize("form", ["default", "blosc", "version 2"])
def test_a_lost_chunk_is_named_unless_it_means_fill(form, tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 70), **FORMS[form])
    keys = ["1.0", "3.0"] if form == "version 2" else ["c/1/0", "c/3/0"]
    for key in keys:
        (tmp_path / "s.zarr/x" / key).unlink()
    with pytest.raises(InputError, match=f'{", ".join(keys)}.*data.absent = "fill"'):
        lofistream.moments(store)
    filled = X * np.repeat([1, 0, 1, 0], 100)[:, None]
    found = lofistream.moments(store, absent="fill")
    np.testing.assert_allclose(found.quadratic, twin.moments(filled, Y)[1], atol=1e-12)


@pytest.mark.parametrize("absent", ["error", "fill"])
@pytest.mark.parametrize("form", ["default", "raw", "sharded", "gzip"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_emptied_or_cut_object_is_named(form, kept, absent, tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 100), **FORMS[form])
    file = tmp_path / "s.zarr/x/c/1/0"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(InputError, match="c/1/0"):
        lofistream.moments(store, absent=absent)


def test_a_chunk_of_the_wrong_size_is_not_padded(tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 70))
    write_store(tmp_path / "other.zarr", X, Y, (50, 70))
    (tmp_path / "other.zarr/x/c/1/0").replace(tmp_path / "s.zarr/x/c/1/0")
    with pytest.raises(InputError, match="damaged chunk, c/1/0"):
        lofistream.moments(store)


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 70), **FORMS["checksummed"])
    file = tmp_path / "s.zarr/x/c/2/0"
    content = bytearray(file.read_bytes())
    content[5000] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="damaged chunk, c/2/0"):
        lofistream.moments(store)


def test_a_mistyped_path_or_name_gets_the_nearest_and_creates_nothing(tmp_path):
    store = write_store(tmp_path / "train.zarr", X, Y)
    with pytest.raises(InputError, match=r"Did you mean 'train\.zarr'"):
        lofistream.moments(tmp_path / "trian.zarr")
    with pytest.raises(InputError, match=r"no array 'X'.*Did you mean 'x'"):
        lofistream.moments(store, x="X")
    for path in (tmp_path, tmp_path / "train.zarr/zarr.json"):
        with pytest.raises(InputError, match="not a Zarr group"):
            lofistream.moments(path)
    with pytest.raises(InputError, match="holds no labels"):
        lofistream.moments(tmp_path / "train.zarr/x")
    assert [entry.name for entry in tmp_path.iterdir()] == ["train.zarr"]


def everything(data):
    source = pickle.loads(pickle.dumps(open_data(data)))
    return source.reader()(0, source.rows)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "packing",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -9999},
        {"dtype": "u2", "scale_factor": 0.01, "add_offset": -9.0, "_FillValue": 0},
        {"dtype": "f4", "_FillValue": -999.0},
        {"dtype": ">f8", "missing_value": 1e20, "_FillValue": 1e20},
    ],
)
def test_a_packed_and_turned_store_reads_as_xarray_reads_it(tmp_path, zarr_format, packing):
    x, names = X[:70].copy(), [f"f{index}" for index in range(70)]
    x[3, 5] = np.nan
    square = xarray.Dataset({"x": (("f", "row"), x.T), "y": ("row", Y[:70])}, {"f": names})
    options = {"consolidated": False, "zarr_format": zarr_format}
    with warnings.catch_warnings(action="ignore"):  # Zarr's, about fixed-length text
        square.to_zarr(tmp_path, encoding={"x": {**packing, "chunks": (30, 16)}}, **options)
        decoded = xarray.open_zarr(tmp_path, consolidated=False, chunks=None).x.values
    np.testing.assert_array_equal(everything(tmp_path)["x"], decoded.T)
    np.testing.assert_allclose(everything(tmp_path)["x"], x, atol=0.006)
    assert open_data(tmp_path).schema.features == names
    with pytest.raises(InputError, match="x, row 3"):
        lofistream.moments(tmp_path)


def test_zeros_stay_zeros_under_zarrs_own_fill_value(tmp_path):
    x, attributes = X.round(), {"_ARRAY_DIMENSIONS": ["sample", "feature"]}
    write_store(tmp_path, x, Y, zarr_format=2, fill_value=0, attributes=attributes)
    np.testing.assert_array_equal(everything(tmp_path)["x"], x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unnamed_rows_are_found_on_any_axis_and_their_lost_chunks_named(tmp_path, axis):
    x = np.arange(23 * 4 * 3, dtype=">i4").reshape(23, 4, 3)
    chunks, shards = [2, 3], [4, 3]
    chunks.insert(axis, 5), shards.insert(axis, 10)
    write_store(tmp_path, np.moveaxis(x, 0, axis), Y[:23], tuple(chunks), shards=tuple(shards))
    np.testing.assert_array_equal(open_data(tmp_path).reader()(6, 21)["x"], x[6:21])
    key = "c/" + "/".join("2" if other == axis else "0" for other in range(3))
    (tmp_path / "x" / key).unlink()
    with pytest.raises(InputError, match=f"absent chunks: {key}\\."):
        everything(tmp_path)


@pytest.mark.parametrize(("form", "inside"), [("sharded", "."), ("version 2", "s.zarr")])
def test_a_zipped_store_is_read_in_place(tmp_path, form, inside):
    store = write_store(tmp_path / "s.zarr", X, Y, (100, 50), **FORMS[form])

    def zipped():
        return shutil.make_archive(store, "zip", store if inside == "." else tmp_path, inside)

    np.testing.assert_array_equal(everything(zipped())["x"], X)
    before = open_data(zipped()).fingerprint()
    assert open_data(zipped()).fingerprint() == before
    (tmp_path / "s.zarr/x" / ("c/1/0" if form == "sharded" else "1.0")).unlink()
    assert open_data(zipped()).fingerprint() != before
    with pytest.raises(InputError, match=r"absent chunks: (c/1/0|1\.0)\."):
        everything(zipped())


def test_arrays_that_dask_wrote_need_no_group(tmp_path):
    for name, array in (("x", X), ("y", Y)):
        da.from_array(array, 100).to_zarr(str(tmp_path / name))
    np.testing.assert_array_equal(everything(tmp_path)["x"], X)
    apart = {"source": tmp_path / "x", "labels": str(tmp_path / "y")}
    np.testing.assert_array_equal(everything(apart)["y"], Y)
