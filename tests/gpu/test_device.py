import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from samples import python

import lofistream

HAS_GPU = bool(find_spec("cupy") and find_spec("dask_cuda") and shutil.which("nvidia-smi"))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, and the cuda12 or cuda13 extra")
DEMO = Path(__file__).parents[2] / "pipelines/demo.toml"


@pytest.mark.parametrize("library", ["stand-in", pytest.param("cupy", marks=needs_gpu)])
def test_the_device_path_agrees_with_the_cpu(library):
    finished = python(Path(__file__).with_name("on_device.py"), library)
    assert finished.stdout == "agreed\n", finished.stderr


@needs_gpu
def test_dask_cuda_workers_agree_with_the_cpu(tmp_path):
    finished = python(
        "-m", "lofistream", "run", DEMO, "--out", tmp_path / "gpu", "--cluster", "cuda"
    )
    assert finished.returncode == 0, finished.stderr
    expected = lofistream.run(DEMO, tmp_path / "cpu").result["test"]["mse"]
    assert lofistream.load(tmp_path / "gpu").result["test"]["mse"] == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there_never_falls_back_to_the_cpu(tmp_path):
    with pytest.raises(lofistream.InputError, match=r"cuda12|nvidia-smi"):
        lofistream.run(DEMO, tmp_path / "out", cluster="cuda")
    assert not (tmp_path / "out").exists()
