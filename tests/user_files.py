"""Files as users have them, and a way to read them whole."""

import gzip
import io
import pickle
import tarfile
from itertools import pairwise

import numpy as np

from lofistream.engine.inputs import open_data


def read(path, **options):
    """The source, and its rows as two lanes on other workers would read them."""
    source = open_data({"source": path, **options})
    cuts = sorted({0, source.rows // 3, source.rows})
    pieces = [
        pickle.loads(pickle.dumps(source.part(*rows))).reader()(*rows) for rows in pairwise(cuts)
    ]
    return source, *(np.concatenate([piece[name] for piece in pieces]) for name in ("x", "y"))


def write_idx(path, array):
    code = {"|u1": 8, ">f4": 13}[array.dtype.str]
    content = bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    content += array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def cifar_archive(path, classes=10):
    """Returns each part's images and fine labels."""
    rng, members, parts = np.random.default_rng(0), {}, {}
    train = ["data_batch_1.bin", "data_batch_2.bin"] if classes == 10 else ["train.bin"]
    test = ["test_batch.bin" if classes == 10 else "test.bin"]
    for part, names in (("train", train), ("test", test)):
        x = rng.integers(0, 256, (6 * len(names), 32, 32, 3), np.uint8)
        parts[part] = x, (y := np.arange(len(x), dtype=np.uint8) % 5)
        leading = [y] if classes == 10 else [y // 2, y]
        records = np.column_stack([*leading, x.transpose(0, 3, 1, 2).reshape(len(x), -1)])
        members |= dict(zip(names, map(bytes, np.split(records, len(names))), strict=True))
    names = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
    members |= {names: b"a\nb\nc\nd\ne\n\n", "coarse_label_names.txt": b"A\nB\nC\n"}
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name in reversed(members):  # the publisher's are out of order too
            entry = tarfile.TarInfo(f"cifar-bin/{name}")
            entry.size = len(members[name])
            archive.addfile(entry, io.BytesIO(members[name]))
    return {part: (x, np.array(list("abcde"))[y].tolist()) for part, (x, y) in parts.items()}
