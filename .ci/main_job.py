"""What a new user does first, with whichever lofistream this Python has installed."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

import lofistream

PROGRAM = Path(sys.executable).with_name("lofistream")


def command(line: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([PROGRAM, *line.split()], capture_output=True, text=True)


def succeed(line: str) -> None:
    finished = command(line)
    assert finished.returncode == 0, finished.stderr


assert Path(lofistream.__file__).is_relative_to(sys.prefix)
succeed("init project")
succeed("run project/pipeline.toml --out project/a --cluster local")
assert json.loads(Path("project/a/result.json").read_text())["test"]["mse"] < 0.5
succeed("report project/a")
succeed("plan project/pipelines/hierarchy.toml")

x = np.random.default_rng(0).standard_normal((2000, 5))
y = x[:, 0] * x[:, 1] > 0
assert lofistream.LoFiClassifier().fit(x[:1500], y[:1500]).score(x[1500:], y[1500:]) > 0.9
np.savetxt("project/t.csv", np.c_[x, y], delimiter=",", header="a,b,c,d,e,y", comments="")
succeed("ingest project/t.csv project/t.zarr --label y")
pd.read_csv("project/t.csv").to_parquet("project/t.parquet")
succeed("ingest project/t.parquet project/parquet.zarr --label y")

# A file that needs an extra is read if that is installed, and otherwise names it.
for extra, module, file in (
    ("hdf5", "h5py", "t.h5"),
    ("netcdf", "netCDF4", "t.nc"),
):
    path, line = Path("project", file), f"ingest project/{file} project/{extra}.zarr --label y"
    if not find_spec(module):
        path.write_bytes(b"\x89HDF\r\n\x1a\n")
        assert f"lofistream[{extra}]" in command(line).stderr
        continue
    if extra == "hdf5":
        import h5py

        with h5py.File(path, "w") as arrays:
            arrays.update(x=x, y=y)
    else:
        import xarray as xr

        xr.Dataset({"x": (("sample", "feature"), x), "y": ("sample", y * 1)}).to_netcdf(path)
    succeed(line)

# These would reach a server or a queue, so if they are installed they are only imported.
if find_spec("s3fs"):
    import_module("s3fs")
else:
    assert "lofistream[s3]" in command("verify s3://bucket/t.zarr").stderr
if find_spec("dask_jobqueue"):
    import_module("dask_jobqueue")
else:
    code = "from lofistream.engine.sites.jobqueue import make_cluster; make_cluster(None, None)"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "lofistream[jobqueue]" in finished.stderr.splitlines()[-1]

for option in ("--device", "--cluster"):
    finished = command(f"run project/pipeline.toml --out project/gpu {option} cuda")
    if find_spec("cupy") and shutil.which("nvidia-smi"):
        assert finished.returncode == 0, finished.stderr
    else:
        cause = "no usable GPU" if find_spec("cupy") else "lofistream[cuda12]"
        assert (finished.returncode, cause in finished.stderr) == (2, True), finished.stderr
