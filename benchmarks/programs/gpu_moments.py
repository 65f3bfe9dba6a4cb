"""`moments` on rows that lie on the card, and the card's gemm rate for as long, turn by turn.

CUPY_TF32=1 gives the gemm tensor cores.  Arguments: PRECISION ROWS WIDTH
"""

import json
import statistics
import sys
import time

import cupy as cp

import lofistream

precision, rows, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
x, y = cp.random.standard_normal((rows, width), "f4"), cp.random.standard_normal(rows, "f4")
square, repeats = x[:width], rows // width // 2


def rate(work, operations):
    cp.cuda.runtime.deviceSynchronize()
    started = time.perf_counter()
    work()
    cp.cuda.runtime.deviceSynchronize()
    return operations / (time.perf_counter() - started)


def multiply():
    for _ in range(repeats):
        square @ square.T  # the layout that cuBLAS runs fastest


turns = [
    (
        rate(lambda: lofistream.moments((x, y), precision=precision), 2 * rows * width**2),
        rate(multiply, 2 * repeats * width**3),
    )
    for _ in range(3)
]
ours, gemm = map(statistics.median, zip(*turns, strict=True))
name = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
print(json.dumps({"ours": ours, "gemm": gemm, "card": name}))
