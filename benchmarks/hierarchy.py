"""The targets on the planted hierarchy."""

import numpy as np
from measure import ROOT, compare, measure, pipeline, program, report, warm

PIPELINE = ROOT / "pipelines/hierarchy.toml"
SEEDS = range(3)
# Read from the authors' plot, as overlap and MSE at d = 80.
PUBLISHED = {2.5: (0.18, 0.97), 3: (0.43, 0.73)}
SAVE_TRUTH = """
import sys, numpy, lofistream
recipe = {"generator": "hierarchy", "dimension": 128, "rows_exponent": 2.5}
lofistream.generate(recipe, sys.argv[1], seed=int(sys.argv[3]))
numpy.save(sys.argv[2], lofistream.truth(sys.argv[1]).levels[0].directions)
print("saved")
"""


def sized(dimension, exponent, seed=0):
    train = {"dimension": dimension, "rows_exponent": exponent}
    return [f"--set=seed={seed}", *(f"--set=data.train.{k}={v}" for k, v in train.items())]


def listed(values, digits=3):
    return f"{np.mean(values):.{digits}f} ({', '.join(f'{v:.{digits}f}' for v in values)})"


def spectral(data, repeats):
    """ARPACK's passes vary a lot with the teacher, so three are used."""
    for seed in SEEDS:
        store, truth = data / f"hierarchy-128-{seed}.zarr", data / f"hierarchy-128-{seed}.npy"
        if not truth.exists():
            measure("-c", SAVE_TRUTH, store, truth, seed)
        names = ("hierarchy_eigsh", "hierarchy_directions")
        baseline, ours = compare(repeats, *(program(n, warm(store), 11, truth) for n in names))
        gain, theirs, found = baseline.seconds / ours.seconds, baseline.output, ours.output
        report(
            f"Spectral filter, d = 128, seed {seed}",
            f"{ours.seconds:.1f} s, {found['passes']} passes, overlap {found['overlap']:.3f}; "
            f"`eigsh` {baseline.seconds:.1f} s, {theirs['passes']}, "
            f"{theirs['overlap']:.3f}: {gain:.2f}x",
            "2x, 20 passes, within 0.01",
            gain >= 2 and found["passes"] <= 20 and found["overlap"] >= theirs["overlap"] - 0.01,
        )


def large(data, repeats):
    layers = '--set=layers=[{lift="hermite"}, {rank=16, linear=false}]'
    job = pipeline(PIPELINE, *sized(256, 2.5), layers, "--set=readout.kind=none", "--memory=2GB")
    gemm, ours = compare(1, program("gemm"), job)
    allowed, layer = 80e12 / gemm.output["rate"], ours.output["layers"][1]
    overlap = layer["overlap"]["canonical"]
    report(
        "Spectral filter, d = 256, generated",
        f"{ours}, {layer['passes']} passes, overlap {overlap:.3f}",
        f"80 TFLOP of gemm ({allowed:.0f} s), 2,000 MB, 0.33",
        ours.seconds <= allowed and ours.peak <= 2e9 and overlap >= 0.33,
    )


def recovery(data, repeats):
    for dimension, exponent, least, most in ((100, 2.5, 0.75, 0.12), (64, 2.75, 0.99, 0.01)):
        runs = [pipeline(PIPELINE, *sized(dimension, exponent, seed))() for seed in SEEDS]
        before, after = (
            [run.output["layers"][1][kind]["canonical"] for run in runs]
            for kind in ("spectral_overlap", "overlap")
        )
        errors = [run.output["test"]["mse"] for run in runs]
        report(
            f"Whole pipeline, d = {dimension}, α = {exponent}",
            f"overlap {listed(after)}, spectral {np.mean(before):.3f}; MSE {listed(errors, 4)}; "
            f"{np.mean([run.seconds for run in runs]):.0f} s each",
            f"{least}, {most}",
            np.mean(after) >= least and np.mean(errors) <= most,
        )
    runs = [pipeline(PIPELINE, *sized(100, 2, seed))().output for seed in SEEDS]
    counts = [run["layers"][1]["significant"] for run in runs]
    report("The same, d = 100, α = 2", f"significant directions {counts}", "none", not any(counts))


def authors(data, repeats):
    file = ROOT / "pipelines/hierarchy-authors.toml"
    for exponent, (overlap, error) in PUBLISHED.items():
        runs = [pipeline(file, *sized(80, exponent, seed))() for seed in SEEDS]
        overlaps = [run.output["layers"][1]["overlap"]["pearson"] for run in runs]
        errors = [run.output["test"]["mse"] for run in runs]
        # Their means for d = 80 to 140 scatter by about this much.
        agrees = abs(np.mean(overlaps) - overlap) <= 0.05 and abs(np.mean(errors) - error) <= 0.07
        report(
            f"The authors' recipe, d = 80, α = {exponent}",
            f"overlap {listed(overlaps, 2)}; MSE {listed(errors, 2)}; "
            f"{np.mean([run.seconds for run in runs]):.0f} s each",
            f"{overlap} ± 0.05, {error} ± 0.07",
            agrees,
        )


def planning(data, repeats):
    planned = measure("-m", "lofistream", "plan", PIPELINE, *sized(1024, 2.5), "--memory=16GB")
    report("`plan`, d = 1024", planned, "10 s", planned.seconds <= 10)
