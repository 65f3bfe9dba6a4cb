"""This machine's best float32 matrix-multiply rate, on all cores."""

import json
import timeit

import numpy as np
from threadpoolctl import threadpool_info

size = 4096
a, b, out = np.random.default_rng(0).standard_normal((3, size, size), "f4")
seconds = min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=5))
print(
    json.dumps({"rate": 2 * size**3 / seconds, "kernel": threadpool_info()[0].get("architecture")})
)
