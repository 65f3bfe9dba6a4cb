"""Chunks that are coded without Zarr, against Zarr's own coding."""

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, TransposeCodec, ZstdCodec

from lofistream import InputError
from lofistream.data.chunks import PlainChunks, codec_names
from lofistream.data.zarr_array import ZarrArray

X = np.random.default_rng(0).integers(1, 9, (45, 6, 2)).astype("f4")
CODECS = {
    "raw": None,
    "blosc": BloscCodec(),
    "checksum": Crc32cCodec(),
    "zstd and checksum": [ZstdCodec(), Crc32cCodec()],
}


def stored(path, x=X, chunks=(5, 4, 1), shards=(20, 4, 2), **options):
    array = zarr.create_array(path, data=x, chunks=chunks, shards=shards, **options)
    return array, lambda *rows: ZarrArray("x", array, str(path)).reader()(*rows)["x"]


@pytest.mark.parametrize("codecs", CODECS)
def test_shards_give_back_their_rows_and_the_chunks_they_leave_out(codecs, tmp_path):
    x = X.copy()
    x[25:30] = 7
    array, read = stored(tmp_path, x, compressors=CODECS[codecs], fill_value=7)
    assert PlainChunks.of(array)
    np.testing.assert_array_equal(read(3, 44), x[3:44])


def test_a_shard_with_its_index_first_is_left_to_zarr(tmp_path):
    array, read = stored(tmp_path, shards={"shape": (20, 4, 2), "index_location": "start"})
    assert not PlainChunks.of(array)
    np.testing.assert_array_equal(read(3, 44), X[3:44])


@pytest.mark.parametrize("codecs", ["checksum", "zstd and checksum"])
def test_zarr_reads_the_shards_that_we_write(codecs, tmp_path):
    how = {"chunks": (5, 6, 2), "shards": (20, 6, 2), "compressors": CODECS[codecs]}
    array = stored(tmp_path, 0 * X, **how)[0]
    PlainChunks.of(array).encode((1, 0, 0), X[20:40])
    np.testing.assert_array_equal(array[20:40], X[20:40])
    assert "crc32c" in codec_names(array)  # `verify` goes by this


@pytest.mark.parametrize("place", [9, -9], ids=["chunk", "index"])
def test_a_flipped_bit_in_a_shard_is_named(place, tmp_path):
    read, file = stored(tmp_path, compressors=Crc32cCodec())[1], tmp_path / "c/1/0/0"
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="damaged chunk, c/1/0/0"):
        read(0, 45)


BLOSC_LAYOUTS = {
    "plain": {},
    "transposed": {"filters": TransposeCodec(order=(2, 1, 0))},
    "index first": {"shards": {"shape": (20, 6, 2), "index_location": "start"}},
    "format 2": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
}


@pytest.mark.parametrize("layout", BLOSC_LAYOUTS)
def test_a_cut_blosc_chunk_is_named_whoever_decodes_it(layout, tmp_path):
    how = {"shards": None, "compressors": BloscCodec()} | BLOSC_LAYOUTS[layout]
    array, read = stored(tmp_path, chunks=(20, 6, 2), **how)
    np.testing.assert_array_equal(read(0, 45), X)
    key = array.metadata.encode_chunk_key((1, 0, 0))
    for kept in (-1, 30, 23) if array.shards else (-1, 20, 3):
        (tmp_path / key).write_bytes((tmp_path / key).read_bytes()[:kept])
        with pytest.raises(InputError, match=f"damaged chunk, {key}: it is cut short"):
            read(0, 45)
