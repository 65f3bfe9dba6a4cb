"""Every kind of input gives the same moments, and bad input gets a clear error."""

import dask.array as da
import numpy as np
import pytest
import twin
import xarray
import zarr
from samples import quadratic_rows, write_store

import lofistream
from lofistream import InputError

X, Y = quadratic_rows(500, 12)


def dataset():
    return xarray.Dataset({"x": (("feature", "sample"), X.T), "y": ("sample", Y)})


def lazy_dataset(path, chunks):
    dataset().to_zarr(path / "lazy.zarr", consolidated=False)
    return xarray.open_zarr(path / "lazy.zarr", chunks=chunks, consolidated=False)


def zarr_pair(path):
    group = zarr.open_group(write_store(path / "s.zarr", X, Y, (64, 5)), mode="r")
    return group["x"], group["y"]


KINDS = {
    "numpy": lambda _: (X, Y),
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "fortran": lambda _: (np.asfortranarray(X), Y),
    "big-endian": lambda _: (X.astype(">f8"), Y.astype(">f8")),
    "images": lambda _: (X.reshape(-1, 2, 2, 3), Y),
    "dask": lambda _: (da.from_array(X / 2, chunks=((3, 0, 400, 97), 5)) * 2, da.from_array(Y, 77)),
    "xarray": lambda _: dataset(),
    "xarray on dask": lambda path: lazy_dataset(path, {}),
    "xarray on disk": lambda path: lazy_dataset(path, None),
    "zarr arrays": zarr_pair,
    "url": lambda path: "file://" + write_store(path / "s.zarr", X, Y, (64, 5)),
}


def assert_moments(found):
    for name, expected in zip(("linear", "quadratic"), twin.moments(X, Y), strict=True):
        np.testing.assert_allclose(found[name], expected, rtol=1e-10, atol=1e-13)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_moments(kind, tmp_path, client):
    data = KINDS[kind](tmp_path)
    assert_moments(lofistream.moments(data))
    assert_moments(lofistream.moments(data, client=client))


@pytest.mark.usefixtures("_many_lanes")
def test_dask_arrays_persisted_on_the_cluster(client):
    x, y = client.persist([da.from_array(X, (100, 6)) + 0, da.from_array(Y, 200) + 0])
    assert_moments(lofistream.moments((x, y), client=client))
    assert_moments(lofistream.moments((x, y)))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f2", "f4", "?"])
def test_every_real_dtype(dtype):
    x = (abs(X) * 20).astype(dtype)
    np.testing.assert_allclose(
        lofistream.moments((x, Y)).quadratic, twin.moments(x, Y)[1], rtol=1e-4
    )


def test_several_labels_gain_an_axis():
    found = lofistream.moments((X, np.column_stack([Y, Y**2])))
    assert found.quadratic.dims == ("label", "feature", "feature2")
    np.testing.assert_allclose(found.quadratic[1], twin.moments(X, Y**2)[1], rtol=1e-10)
    np.testing.assert_allclose(found.linear[0], twin.moments(X, Y)[0], rtol=1e-10)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:-1]), "x has 500 rows but y has 499"),
        ((X[:0], Y[:0]), "empty"),
        ((X[:, :0], Y), "empty"),
        ((X * 1j, Y), "real numbers"),
        ((X, Y.astype(str)), "text"),
        ((X, Y.reshape(-1, 1, 1)), r"\[sample\]"),
        (X, "a pair"),
        ((np.ma.masked_greater(X, 3), Y), "NaN or infinity in x, row"),
        ((da.from_array(X)[da.from_array(Y) > 0], Y), "compute_chunk_sizes"),
    ],
)
def test_bad_data_is_refused_by_name(data, message):
    with pytest.raises(InputError, match=message):
        lofistream.moments(data)


@pytest.mark.usefixtures("_many_lanes")
@pytest.mark.parametrize(("name", "value"), [("x", np.nan), ("y", np.inf)])
def test_a_bad_value_is_named_by_array_and_row(name, value, tmp_path, client):
    arrays = {"x": X.copy(), "y": Y.copy()}
    arrays[name][437] = value
    store = write_store(tmp_path / "s.zarr", *arrays.values(), chunks=(50, 12))
    for where in ({}, {"client": client}):
        with pytest.raises(InputError, match=f"s.zarr/{name}, row 437"):
            lofistream.directions(store, 2, route="matrix-free", **where)


def test_a_misspelt_keyword_gets_the_nearest_one():
    with pytest.raises(InputError, match="Did you mean 'center'"):
        lofistream.moments((X, Y), centre=True)
    with pytest.raises(InputError, match="with a unit"):
        lofistream.moments((X, Y), memory="2")
