"""Against the GPU libraries as installed. `make test-pinned` has them, and needs no GPU."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from samples import python

from lofistream.arrays.cuda.fused import fused
from lofistream.arrays.device import library

pytestmark = pytest.mark.skipif(not find_spec("dask_cuda"), reason="needs make test-pinned")


@pytest.fixture
def host_kernels(request):
    if request.config.getoption("gpu"):
        pytest.skip("checks the stand-in")
    return pytest.importorskip("host_kernels")


def test_every_call_exists_and_the_stand_in_has_the_real_constants(host_kernels):
    finished = python(Path(__file__).with_name("check_calls.py"))
    assert finished.returncode == 0, finished.stderr
    checked, *constants = map(int, finished.stdout.split())
    assert checked > 100
    names = ("REAL_32", "REAL_64", "COMPUTE_32", "COMPUTE_64", "COMPUTE_TF32")
    assert constants == [getattr(host_kernels, name) for name in names]


def test_each_kernel_of_these_tests_goes_through_nvrtc_for_sm_80_and_sm_90(host_kernels):
    kernel = host_kernels.RawKernel('extern "C" __global__ void one(float* x) { *x = 1; }', "one")
    assert [cubin[:4] for cubin in kernel.cubins] == [b"\x7fELF"] * 2
    with pytest.raises(Exception, match="M_PI"):  # which only the host's compiler knows
        fused("M_PI", library("cuda").empty(3))
