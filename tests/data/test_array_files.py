import gzip
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from user_files import cifar_archive, read, write_idx

import lofistream
from lofistream import InputError
from lofistream.data.files.file_bytes import Bytes
from lofistream.engine.inputs import open_data

X = np.arange(11 * 4 * 3).reshape(11, 4, 3).astype(np.uint8)
Y = np.arange(11, dtype=np.uint8) % 3
WORDS = np.array(["cat", "été", "x"])[Y]


@given(
    st.sampled_from(["npy", "savez", "savez_compressed"]),
    st.integers(0, 2),
    st.sampled_from("CF"),
    st.sampled_from(["u1", ">i2", "<f2", ">f8", "?"]),
)
def test_numpy_files_in_any_layout(tmp_path_factory, form, axis, order, dtype):
    folder, x = tmp_path_factory.mktemp("n"), X.astype(dtype)
    stored = np.array(np.moveaxis(x, 0, axis), order=order)
    if form == "npy":
        np.save(folder / "X.npy", stored), np.save(folder / "y.npy", WORDS)
    else:
        getattr(np, form)(folder / "d.npz", stored, WORDS)
    _, found_x, found_y = read(folder if form == "npy" else folder / "d.npz")
    np.testing.assert_array_equal(found_x, x)
    assert found_y.tolist() == WORDS.tolist()


def test_labels_come_from_another_file_or_from_the_part(tmp_path):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", Y[:-1])
    (tmp_path / "y.csv").write_bytes("\n".join(["kind", *WORDS]).encode())
    assert read(tmp_path / "x.npy", labels=str(tmp_path / "y.csv"))[2].tolist() == WORDS.tolist()
    with pytest.raises(InputError, match="x has 11 rows but y has 10"):
        read(tmp_path / "x.npy", labels=str(tmp_path / "y.npy"))
    np.savez(tmp_path / "k.npz", x_train=X, y_train=Y, x_test=X[:5], y_test=Y[:5])
    assert [read(tmp_path / "k.npz", part=part)[0].rows for part in ("auto", "test")] == [11, 5]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = np.array([Touch(tmp_path / "ran")] * 11)
    np.savez(tmp_path / "d.npz", x=X, y=trap)
    for name in ("d.pkl", "data_batch_1"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for name in ("d.npz", "d.pkl", "data_batch_1"):
        with pytest.raises(InputError, match="pickled"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_cut_or_altered_file_is_named(tmp_path):
    np.savez(path := tmp_path / "d.npz", x=np.tile(X, 200), y=Y)
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"d\.npz/x\.npy is damaged"):
        read(path)
    write_idx(tmp_path / "t-labels-idx1-ubyte", Y)
    path = write_idx(tmp_path / "t-images-idx3-ubyte", X)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="lacks some of its 11 rows"):
        read(path)


def test_a_lane_unpacks_a_stream_only_once(tmp_path, monkeypatch):
    content, opened, real = np.random.default_rng(0).bytes(5000), [], gzip.open
    (tmp_path / "f.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(gzip, "open", lambda file: opened.append(file) or real(file))
    file = Bytes(str(tmp_path / "f.gz"))
    for step in range(0, 2400, 80):  # two lanes, whose reads overlap their last
        for offset in (2500 + step, step):
            assert file.read(offset, 100) == content[offset : offset + 100]
    assert len(opened) == 2


@pytest.mark.parametrize(("suffix", "dtype"), [("", ">f4"), (".gz", "u1")])
def test_idx_finds_its_labels_and_its_part(tmp_path, suffix, dtype):
    for part, rows in (("train", 11), ("t10k", 4)):
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", X[:rows].astype(dtype))
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", Y[:rows])
    _, x, y = read(tmp_path / f"train-images-idx3-ubyte{suffix}")
    np.testing.assert_array_equal(x, X[..., None])
    np.testing.assert_array_equal(y, Y)
    with pytest.raises(InputError, match="no test part"):
        read(tmp_path / f"train-images-idx3-ubyte{suffix}", part="test")
    assert read(tmp_path, part="test", class_names=["a", "b", "c"])[2].tolist() == list("abca")
    with pytest.raises(InputError, match="A label is 2, but class_names"):
        read(tmp_path, class_names=["a", "b"])


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_packed_or_not(tmp_path, classes):
    parts = cifar_archive(archive := tmp_path / "c.tar.gz", classes)
    shutil.unpack_archive(archive, tmp_path / "unpacked", filter="data")
    for path in (archive, tmp_path / "unpacked"):
        for part, (x, y) in parts.items():
            _, found_x, found_y = read(path, part=part)
            np.testing.assert_array_equal(found_x, x)
            assert found_y.tolist() == y
    if classes == 100:
        assert read(archive, y="coarse")[2].tolist() == list("AABBCA")
    archive.write_bytes(archive.read_bytes()[:-3000])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(archive)


def test_hdf5_by_path_with_text_labels_and_packing(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "d.h5", "w") as file:
        stored = np.moveaxis(X, 0, 2).astype(">i2")
        array = file.create_dataset("a/pixels", data=stored, chunks=(2, 3, 4), compression="gzip")
        array.attrs["scale_factor"] = [0.5]
        file["a/kind"] = WORDS.tolist()
    _, x, y = read(path, y="/a/kind")
    np.testing.assert_array_equal(x, X / 2)
    assert y.tolist() == WORDS.tolist()
    with pytest.raises(InputError, match=r"no array 'y'.*'a/kind'"):
        read(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_is_decoded_and_keeps_its_names(tmp_path, form):
    x, names = X.reshape(11, 12)[:, :11] / 4, list("abcdefghijk")
    data = xarray.Dataset({"t": (("band", "time"), x.T), "label": ("time", WORDS)}, {"band": names})
    packing = {"t": {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}}
    data.to_netcdf(tmp_path / "d.nc", format=form, encoding=packing)
    source, found_x, found_y = read(tmp_path / "d.nc")
    np.testing.assert_array_equal(found_x, x)
    assert (found_y.tolist(), source.schema.features) == (WORDS.tolist(), names)


def test_each_part_of_an_archive_gets_its_own_rows_and_labels(tmp_path):
    parts = {"": 0, "_test": 1, "_val": 2}
    arrays = {f"x{part}": np.full((3, 2), number) for part, number in parts.items()}
    np.savez(
        path := tmp_path / "a.npz", **arrays, **{f"y{n[1:]}": a[:, 0] for n, a in arrays.items()}
    )
    for options, number in (({}, 0), ({"part": "test"}, 1), ({"x": "x_val"}, 2)):
        _, x, y = read(path, **options)
        assert (x == number).all()
        assert (y == number).all()


def test_a_grids_coordinates_are_not_taken_for_rows_and_labels(tmp_path):
    images = np.arange(20.0).reshape(5, 2, 2)
    variables = {"image": (("time", "y", "x"), images), "label": ("time", np.arange(5))}
    grid = xarray.Dataset(variables, {"x": [0.5, 1.5], "y": [0.5, 1.5]})
    grid.to_netcdf(tmp_path / "grid.nc")
    _, x, y = read(tmp_path / "grid.nc")
    assert (x.tolist(), y.tolist()) == (images.tolist(), list(range(5)))
    with pytest.raises(InputError, match=r"has no 'x'.*'image'"):
        open_data(grid)


def test_parts_in_a_folder_are_neither_mixed_nor_taken_for_classes(tmp_path):
    for rows, part in enumerate(("testing", "training"), 2):
        pandas.DataFrame({"a": range(rows), "y": 1.0}).to_parquet(tmp_path / f"{part}.parquet")
    assert read(tmp_path)[0].rows == 3
    for part in ("train", "test"):
        (tmp_path / "photos" / part).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / "photos" / part / "cat.png")
    with pytest.raises(InputError, match=r"\(test, train\) are parts of a data set"):
        read(tmp_path / "photos")


def test_a_table_finds_images_whose_names_have_loose_accents_or_two_spaces(tmp_path):
    for name in ("a  b.png", "e\u0301.png"):
        Image.new("L", (2, 2)).save(tmp_path / name)
    (tmp_path / "t.csv").write_text("file,kind\n\u00e9.png,u\na  b.png,v\n", "utf-8")
    assert read(tmp_path, y="kind")[2].tolist() == ["v", "u"]


@pytest.mark.parametrize("name", ["t.nc", "t.zarr"])
def test_integer_labels_with_a_fill_value_stay_classes(name, tmp_path):
    y = np.array([0, 1, 2, 0, 1, 2.0])
    data = xarray.Dataset({"x": (("sample", "feature"), np.eye(6)), "y": ("sample", y)})
    data.y.encoding = {"dtype": "int16", "_FillValue": -1}
    save = data.to_netcdf if name == "t.nc" else partial(data.to_zarr, mode="w", consolidated=False)
    save(path := tmp_path / name)
    pipeline = lofistream.Pipeline(data={"train": path}, readout={"penalty": 1.0})
    assert repr(lofistream.run(pipeline, tmp_path / "a").classes.tolist()) == "[0, 1, 2]"
    data.y[4] = np.nan
    save(path)
    with pytest.raises(InputError, match=r"labels are missing.*--missing drop"):
        lofistream.ingest(path, tmp_path / "b.zarr")
    done = lofistream.ingest(path, tmp_path / "b.zarr", missing="drop")
    assert (repr(done.classes), *done.stores.values()) == ("[0, 1, 2]", 5)
    lofistream.ingest(path, tmp_path / "c.zarr", missing="drop", class_names=["a", "b", "c"])
    assert read(tmp_path / "c.zarr")[2].tolist() == list("abcac")


def test_arrays_in_memory_are_ingested_and_split_like_files(tmp_path):
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20) % 2
    options = {"class_names": ["even", "odd"], "test_fraction": 0.2}
    done = lofistream.ingest((x, y), tmp_path / "t.zarr", **options)
    assert (done.classes, list(done.stores.values())) == (["even", "odd"], [16, 4])
    _, rows, labels = read(tmp_path / "t-test.zarr")
    assert labels.tolist() == [("even", "odd")[int(row[0]) // 2 % 2] for row in rows]
    assert labels.tolist().count("odd") == 2
    with pytest.raises(InputError, match=r"--drop.*does not apply"):
        lofistream.ingest((x, y), tmp_path / "u.zarr", drop="a")
