"""What a careful user would write without lofistream: BASELINE SOURCE STORE.

Types and compression are those of ingest. It also writes checksums, which these do not.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
import zarr

CHUNK_ROWS = 10_000


def write_frames(frames, store):
    group = zarr.open_group(store, mode="w")
    options = {"dtype": "float64", "compressors": None}
    x = group.create_array("x", shape=(0, 100), chunks=(CHUNK_ROWS, 100), **options)
    y = group.create_array("y", shape=(0,), chunks=(CHUNK_ROWS,), **options)
    for frame in frames:
        y.append(frame.pop("y").to_numpy())
        x.append(frame.to_numpy())


def csv_pieces(source, store):
    import pandas

    write_frames(pandas.read_csv(source, dtype="float64", chunksize=5 * CHUNK_ROWS), store)


def csv_whole(source, store):
    import pandas

    write_frames([pandas.read_csv(source)], store)


def parquet_pieces(source, store):
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(source, pre_buffer=False, buffer_size=2**20)
    write_frames((batch.to_pandas() for batch in file.iter_batches(5 * CHUNK_ROWS)), store)


def parquet_whole(source, store):
    import pandas

    write_frames([pandas.read_parquet(source)], store)


def pixels(file):
    from PIL import Image

    with Image.open(file) as image:
        return np.asarray(image)


def write_images(source, store, each):
    files = sorted(map(str, Path(source).glob("*/*")))
    group = zarr.open_group(store, mode="w")
    group.create_array("x", data=np.stack(list(each(pixels, files))), chunks=(2500, 32, 32, 3))
    classes = np.array([Path(file).parent.name for file in files], np.dtypes.StringDType())
    group.create_array("y", data=classes)


def images_loop(source, store):
    write_images(source, store, map)


def images_pool(source, store):
    with multiprocessing.Pool() as pool:
        write_images(source, store, lambda read, files: pool.imap(read, files, 500))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
