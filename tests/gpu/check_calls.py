"""Checks what we ask of CuPy and Dask-CUDA against the installed packages, without a GPU.

A script, so that it gets the real CuPy while the tests have the stand-in.
"""

import ast
import inspect
import re
from pathlib import Path

import cupy
import cupyx.scipy.linalg
import dask_cuda
from distributed import LocalCluster

import lofistream

cublas = cupy.cuda.cublas
# How the source spells each library.
OWNERS = {
    r"(?:xp|cupy|namespace\([^()]*\)|library\([^()]*\)|import_module\(.cupy.\))": cupy,
    r"self\._cuda": cupy.cuda,
    "runtime": cupy.cuda.runtime,
    "cublas": cublas,
    r"import_module\(.cupyx.\)": cupyx,
    "utils": dask_cuda.utils,
}
checked = 0
for file in Path(lofistream.__file__).parent.rglob("*.py"):
    tree = ast.parse(file.read_text())
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        for spelling, target in OWNERS.items():
            if found := re.fullmatch(rf"{spelling}\.([\w.]+)", ast.unparse(node)):
                for name in found[1].split("."):
                    target = getattr(target, name)
                checked += 1
                call = calls.get(node)
                starred = call and any(isinstance(a, ast.Starred) for a in call.args)
                if target is cublas.gemmEx:
                    assert len(call.args) == len(target.__doc__.split(","))
                elif call and not starred and inspect.isfunction(target):
                    keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
                    inspect.signature(target).bind(*call.args, **keywords)

inspect.signature(cupyx.scipy.linalg.solve_triangular).bind(0, 0, "T", True, check_finite=False)
# Dask-CUDA passes on to LocalCluster the keywords that it does not know.
accepted = {
    k for c in (dask_cuda.LocalCUDACluster, LocalCluster) for k in inspect.signature(c).parameters
}
assert {"device_memory_limit", "interface", "protocol", "worker_dashboard_address"} <= accepted
for starter in (dask_cuda.LocalCUDACluster, dask_cuda.CUDAWorker):
    assert '"dask_cuda.initialize"' in inspect.getsource(starter)  # how we recognise its workers
print(checked, cupy.cuda.runtime.CUDA_R_32F, cupy.cuda.runtime.CUDA_R_64F, end=" ")
print(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_COMPUTE_64F, cublas.CUBLAS_COMPUTE_32F_FAST_TF32)
