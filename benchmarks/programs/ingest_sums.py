"""Print what identifies a store's rows, whatever its chunks."""

import json
import sys
import zlib

import zarr

group, checksum = zarr.open_group(sys.argv[1], mode="r"), 0
x, y = group["x"], group["y"]
for start in range(0, x.shape[0], 50_000):
    checksum = zlib.crc32(x[start : start + 50_000], checksum)
print(json.dumps({"shape": x.shape, "x": checksum, "y": zlib.crc32(repr(y[:].tolist()).encode())}))
