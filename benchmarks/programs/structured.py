"""A structured lift to 8,192 features against the same lift as a dense product, on one core."""

import json
import sys
import time
import timeit
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from lofistream.arrays.tile import Field, Tile
from lofistream.features.structured import StructuredLift


def seconds(lift, tile):
    timer = timeit.Timer(partial(lift, tile), timer=time.process_time)
    return min(timer.repeat(int(sys.argv[1]), number=1))


gains = {}
with threadpool_limits(1):
    for inputs in (64, 129, 257, 384, 512, 1025, 3072):
        x = np.random.default_rng(0).standard_normal((512, inputs), np.float32)
        lift = StructuredLift.draw(Field((inputs,), x.dtype), 8192, 1.0, "relu", 0.0, 0)
        dense, fast = (seconds(form, Tile(0, {"x": x})) for form in (lift.dense(), lift))
        gains[inputs] = dense / fast, lift.beats_dense
print(json.dumps(gains))
