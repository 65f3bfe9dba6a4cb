"""Write a table of 100 Gaussian columns and a label, of about the given gigabytes."""

import sys
from pathlib import Path

import numpy as np
import pandas

path, size = Path(sys.argv[1]), float(sys.argv[2]) * 1e9
rng = np.random.default_rng(0)


def rows(count):
    x = rng.standard_normal((count, 100))
    frame = pandas.DataFrame(x, columns=[f"c{index}" for index in range(100)])
    return frame.assign(y=x[:, 0] * x[:, 1])


if path.suffix == ".csv":
    # Formatting is far slower than parsing, so one stretch of rows is repeated.
    header, _, body = rows(10_000).to_csv(index=False, float_format="%.6f").partition("\n")
    with path.open("w") as file:
        file.write(f"{header}\n")
        file.writelines([body] * max(round(size / len(body)), 1))
else:
    rows(int(size / 830)).to_parquet(path)  # as pandas does it: row groups of a million rows
