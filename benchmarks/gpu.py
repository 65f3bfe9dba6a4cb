"""The targets on one GPU, from generated data alone. They need 60 GB on the card."""

import os
from contextlib import contextmanager

import numpy as np
from hierarchy import PIPELINE, sized
from measure import ROOT, choose, compare, pipeline, program, report

THREE_LAYERS = ROOT / "benchmarks/three-layers.toml"
ON_GPU = "--device=cuda"


@contextmanager
def cupy_at(precision):
    """Plain CuPy's own products, in the processes started meanwhile."""
    os.environ["CUPY_TF32"] = str(int(precision != "float32"))
    yield
    del os.environ["CUPY_TF32"]


def three_layers(repeats):
    def contenders(precision, rows):
        def baseline():
            with cupy_at(precision):
                return program("three_layers_cupy", rows)()

        options = (f"--set=precision={precision}", f"--set=data.train.rows={rows}")
        return baseline, pipeline(THREE_LAYERS, ON_GPU, *options)

    compare(1, *contenders("auto", 10**6))  # CuPy compiles each kernel once, and keeps it on disk
    for name, precision in (("float32", "float32"), ("TF32", "auto")):
        baseline, ours = compare(repeats, *contenders(precision, 10**6))
        gain = baseline.seconds / ours.seconds
        report(
            f"3 layers, {name}",
            f"{ours.seconds:.1f} s, test error {ours.output['test']['error']:.2%}; CuPy "
            f"{baseline.seconds:.1f} s, {baseline.output['error']:.2%}: {gain:.2f}x",
            "2x",
            gain >= 2,
        )


def moments(repeats):
    for precision in ("float32", "tf32"):
        with cupy_at(precision):
            found = program("gpu_moments", precision, 3 * 2**19, 8192)().output
        ratio = found["ours"] / found["gemm"]
        report(
            f"Dense moment pass, {precision.replace('tf', 'TF')}",
            f"{ratio:.2f}x gemm ({found['gemm'] / 1e12:.0f} TFLOP/s, {found['card']})",
            "1.5x",
            ratio >= 1.5,
        )


def hierarchy(repeats):
    layers = '--set=layers=[{lift="hermite"}, {rank=23, linear=false}]'
    ours = pipeline(PIPELINE, *sized(512, 2.5), layers, "--set=readout.kind=none", ON_GPU)()
    layer = ours.output["layers"][1]
    report(
        "Spectral filter, d = 512",
        f"{ours.seconds:.1f} s, {layer['passes']} passes, "
        f"overlap {layer['overlap']['canonical']:.3f}",
        "60 s",
        ours.seconds <= 60,
    )


def agreement(repeats):
    """Every direction is resolved, since those in the bulk would send later layers apart."""
    layers = "{rank=8, linear=false, width=4096}, {rank=4, linear=false, width=4096}"
    job = [THREE_LAYERS, f"--set=layers=[{layers}]", "--set=solver.tolerance=1e-3"]
    job += ["--set=data.train.rows=200000", "--set=data.train.dimension=512"]
    cpu, gpu = compare(1, pipeline(*job), pipeline(*job, ON_GPU, "--set=precision=tf32"))
    values = [[layer["eigenvalues"] for layer in run.output["layers"]] for run in (gpu, cpu)]
    gap = abs(np.concatenate(values[0]) / np.concatenate(values[1]) - 1).max()
    errors = [run.output["test"]["error"] for run in (gpu, cpu)]
    rounded = sum(layer["tensor_cores"] for layer in gpu.output["layers"])
    report(
        "Against the CPU",
        f"eigenvalues {gap:.1e} relative, {rounded} of 2 layers in TF32; test error "
        f"{errors[0]:.3%} against {errors[1]:.3%} (CPU {cpu.seconds:.0f} s)",
        "1e-3",
        gap <= 1e-3 and abs(errors[0] - errors[1]) <= 1e-3,
    )


if __name__ == "__main__":
    chosen, options = choose(__doc__, [three_layers, moments, hierarchy, agreement], repeats=3)
    for benchmark in chosen:
        benchmark(options.repeats)
