"""SIR or SAVE with ten slices. Only the fit is timed: not imports, nor loading into memory.

Arguments: STORE KIND WAY, where WAY is "statsmodels", "memory" or "store"
"""

import json
import sys
import time

import zarr

store, kind, way = sys.argv[1:]
data = store if way == "store" else tuple(zarr.open_group(store)[name][:] for name in "xy")
if way == "statsmodels":
    from statsmodels.regression import dimred

    def fit():
        # Otherwise it looks for a hidden constant column, by an SVD of x.
        model = getattr(dimred, kind.upper())(data[1], data[0], hasconst=False)
        return model.fit(slice_n=len(data[1]) // 10).params[:, :2]
else:
    from lofistream.multiindex import calls

    def fit():
        return getattr(calls, kind)(data, 2, progress=False).basis


wall, cpu = time.perf_counter(), time.process_time()
directions = fit()
times = {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
print(json.dumps({**times, "directions": directions.tolist()}))
