"""Measure each speed and memory target, as whole processes beside their baselines."""

import numpy as np
from convolutions import celeba, conv, conv_best, conv_classes, conv_fashion, fashion, grammar
from dense import corrected, kernel, nystrom, structured
from estimators import latency, tables
from hierarchy import authors, large, planning, recovery, spectral
from measure import ROOT, choose, compare, gaussian, ingested, on_stores, pipeline, program, report


def cifar10(data, repeats):
    if not (paths := ingested(data, "cifar10")):
        return
    job = (ROOT / "pipelines/cifar10.toml", *on_stores(paths))
    baseline, threads, bounded, workers = compare(
        repeats,
        program("cifar10_numpy", *paths),
        pipeline(*job),
        pipeline(*job, "--memory=1.5GB"),
        pipeline(*job, "--cluster=local"),
    )
    gain, error = baseline.seconds / threads.seconds, threads.output["test"]["error"]
    report("CIFAR-10", f"{threads}; NumPy {baseline}: {gain:.2f}x", "2.5x", gain >= 2.5)
    errors = f"{error:.2%}; NumPy {baseline.output['error']:.2%}"
    report("Its test error", errors, "12.6%", error <= 0.126)
    report("Under `--memory 1.5GB`", bounded, "1,500 MB", bounded.peak <= 1.5e9)
    ratio = workers.seconds / threads.seconds
    report("On worker processes", f"{workers}: {ratio:.2f}x the time", "1.25x", ratio <= 1.25)


def directions(data, repeats):
    store = gaussian(data, 100_000, 4096)
    baseline, ours = compare(
        repeats, program("directions_dask", store), program("directions", store)
    )
    gain = baseline.seconds / ours.seconds
    report("`directions`", f"{ours}; dask.array {baseline}: {gain:.2f}x", "4x", gain >= 4)
    gap = abs(np.divide(ours.output["eigenvalues"], baseline.output["eigenvalues"]) - 1).max()
    report(
        "Its eigenvalues",
        f"{gap:.1e} relative, {ours.output['passes']} passes",
        "1e-3",
        gap <= 1e-3,
    )


def moments(data, repeats):
    for rows in (100_000, 400_000):
        gemm, ours = compare(
            repeats, program("gemm"), program("moments", gaussian(data, rows, 4096))
        )
        rate, best = 2 * rows * 4096**2 / ours.seconds, gemm.output["rate"]
        measured = (
            f"{ours}: {rate / best:.2f}x gemm ({best / 1e9:.0f} GFLOP/s, {gemm.output['kernel']})"
        )
        report(f"Dense moment pass, {rows:,} rows", measured, "1.5x", rate >= 1.5 * best)


def scaling(data, repeats):
    budget, width = 400 * 10**6, 1024
    stores = [gaussian(data, times * budget // (4 * width), width) for times in (2, 20)]
    layer = "--set=layers=[{rank=8, width=500}]"
    jobs = {
        "`directions`": lambda store: program("directions", store, budget),
        "A pipeline": lambda store: pipeline(
            ROOT / "pipelines/demo.toml",
            *(layer, f"--set=data.train={store}", "--set=data.test_rows=", f"--memory={budget}"),
        ),
    }
    for name, job in jobs.items():
        small, large = compare(repeats, *map(job, stores))
        growth, slowdown = large.peak / small.peak - 1, large.seconds / small.seconds
        report(
            f"{name}, 20x against 2x a 400 MB budget",
            f"{large} against {small}: {growth:+.1%} memory, {slowdown:.1f}x the time",
            "10%, 14x",
            abs(growth) <= 0.1 and slowdown <= 14 and large.peak <= budget,
        )


if __name__ == "__main__":
    runs = (cifar10, directions, moments, scaling, spectral, large, recovery, authors, planning)
    runs += (kernel, nystrom, corrected, structured)
    runs += (conv, conv_best, fashion, conv_fashion, conv_classes, celeba, grammar)
    chosen, options = choose(__doc__, (*runs, latency, tables), data=ROOT / "data", repeats=3)
    for benchmark in chosen:
        benchmark(options.data, options.repeats)
