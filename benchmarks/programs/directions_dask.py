"""Baseline: the top 8 eigenvalues by dask.array and ARPACK.  Argument: STORE"""

import json
import sys

import dask.array as da
import numpy as np
from scipy.sparse.linalg import eigsh
from threadpoolctl import threadpool_limits

# Blocks of 8,192 rows, with one BLAS thread a task, were the fastest choice tried.
x = da.from_zarr(sys.argv[1], "x", chunks=(8192, -1))
y = da.from_zarr(sys.argv[1], "y").compute()
with threadpool_limits(1):
    matrix = ((x.T * y) @ x).compute() / np.float32(len(y))
values = eigsh(matrix, 8, tol=1e-4, return_eigenvectors=False)
print(json.dumps({"eigenvalues": values[np.argsort(-abs(values))].tolist()}))
