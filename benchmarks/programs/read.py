"""The bytes a second at which plain Zarr reads a whole store.  Arguments: STORE"""

import json
import sys
import timeit

import zarr

x = zarr.open_group(sys.argv[1], mode="r")["x"]
print(json.dumps({"rate": x.nbytes / min(timeit.repeat(lambda: x[:], number=1, repeat=3))}))
