"""Every interface on inputs that nothing was tuned to, beside its floor and its plan."""

import json
import tomllib
from functools import cache
from pathlib import Path

from measure import ROOT, choose, compare, gaussian, measure, pipeline, program, report, setting

NETWORK = Path(__file__).with_suffix(".toml")
LAYERS = tomllib.loads(NETWORK.read_text())["layers"]
SMALL_SECONDS = 10
INPUTS = {  # rows, width, kind
    "tiny": (500, 20, "float32"),
    "usual": (100_000, 600, "float32"),
    "tenfold": (1_000_000, 600, "float32"),
    "tall": (2_000_000, 24, "float32"),
    "wide": (2000, 50_000, "float32"),
    "float64": (100_000, 600, "float64"),
    "uint8": (100_000, 600, "uint8"),
    "10-row chunks": (100_000, 600, "crumbs"),
    "4-column chunks": (100_000, 600, "columns"),
    "100 classes": (100_000, 600, "classes"),
    "2 classes": (100_000, 600, "binary"),
    "images": (20_000, 24 * 24 * 3, "images"),
}
FILTER = {"rank": 12}
CONVOLUTIONS = [{"lift": "conv", "width": 48, "pool": 2}, {"rank": 20, "lift": "conv", "width": 96}]
FEATURES = {  # the input, and the settings that change
    "Hermite lift": ("usual", {"layers": [{"rank": 60, "lift": "hermite"}, LAYERS[1]]}),
    "Structured lift": ("usual", {"layers": [{"lift": "sorf", "width": 4096}, LAYERS[1]]}),
    "Kernel lift": ("usual", {"layers": [FILTER | {"lift": "kernel", "width": 2500}]}),
    "Convolutions": ("images", {"layers": [CONVOLUTIONS[0], CONVOLUTIONS[1] | {"pool": 4}]}),
    "Noise edge": ("usual", {"layers.0.null_draws": 19}),
    "Automatic rank": ("usual", {"layers.0.rank": "auto"}),
    "Refinement": ("usual", {"layers.0.refine": 30}),
    "Correction": ("usual", {"correction.rounds": 2}),
    "Logistic readout": ("2 classes", {"readout.kind": "logistic"}),
    "Softmax readout": ("100 classes", {"readout.kind": "logistic"}),
    "Matrix-free ridge": ("usual", {"readout.route": "matrix-free"}),
    "Polynomial readout": (
        "usual",
        {"layers": [FILTER], "readout": {"kind": "polynomial", "degree": 4}},
    ),
    "SIR": ("tenfold", {"layers": [], "estimator": {"kind": "sir", "rank": 2}}),
    "SAVE": ("tenfold", {"layers": [], "estimator": {"kind": "save", "rank": 2}}),
    "pHd": ("tenfold", {"layers": [], "estimator": {"kind": "phd", "rank": 2}}),
    "Learned weights": ("usual", {"layers": [], "estimator": {"kind": "learned", "rank": 2}}),
}
# What a job would pay to start even if lofistream took no time.
STARTS = {
    "threads": "import numpy, scipy.linalg, zarr",
    "Dataset": "import numpy, scipy.linalg, zarr, xarray",
    "estimator": "import numpy, zarr, sklearn.base",
    "workers": "import zarr, distributed as d\n"
    "with d.LocalCluster(dashboard_address='127.0.0.1:0') as c, d.Client(c) as client:\n"
    "    client.run(lambda: __import__('zarr') and __import__('scipy.linalg') and None)",
}


@cache
def start_seconds(start):
    return compare(3, lambda: measure("-c", f"{STARTS[start]}\nprint('started')"))[0].seconds


@cache
def rates(data):
    """Float32 operations a second, and bytes a second."""
    store = gaussian(data, *INPUTS["usual"])
    return program("gemm")().output["rate"], program("read", store)().output["rate"]


def judge(name, input_name, start, job, options, planned=None):
    (took,) = compare(options.repeats, job)
    (rows, width, kind), (gemm, reading) = INPUTS[input_name], rates(options.data)
    size = rows * width * {"float64": 8, "uint8": 1, "images": 1}.get(kind, 4)
    floor = max(took.output["work"] / gemm, size / reading)
    told = f"floor {floor:.1f} s"
    if took.seconds <= SMALL_SECONDS:
        told, floor = f"{told} + start {start_seconds(start):.1f} s", floor + start_seconds(start)
    told, met = f"{took}; {told}: {took.seconds / floor:.1f}x", took.seconds <= 2 * floor
    report(f"{name}, {input_name}", told, "2x", met)
    if planned:
        time, memory = planned["seconds"] / took.seconds, planned["memory"] / took.peak
        told = f"{time:.2f}x the time, {memory:.2f}x the memory"
        report("Its plan", told, "within 1.5x; at least 1x", 1 / 1.5 <= time <= 1.5 and memory >= 1)


def command(name, input_name, options, changes, workers=False):
    changes = changes | {"data.train": str(gaussian(options.data, *INPUTS[input_name]))}
    flags = [setting(*change) for change in changes.items()] + ["--cluster=local"] * workers
    planned = measure("-m", "lofistream", "plan", NETWORK, "--json", *flags).output["total"]
    start, job = "workers" if workers else "threads", pipeline(NETWORK, *flags)
    judge(f"{name} on workers" if workers else name, input_name, start, job, options, planned)


def call(name, function, start, input_name, options, **keywords):
    store = gaussian(options.data, *INPUTS[input_name])
    if function == "run":
        keywords = {"pipeline": str(NETWORK), "set": {"data.train": str(store)}}
    job = program("call", function, store, json.dumps(keywords))
    judge(name, input_name, start, job, options)


def inputs(options, *left_out):
    left_out = (*left_out, "2 classes", "images")  # these are for single features
    return [name for name in INPUTS if name not in left_out and options.only in name]


def threads(options):
    for name in inputs(options):
        command("`run`", name, options, {})


def workers(options):
    for name in inputs(options):
        command("`run`", name, options, {}, workers=True)


def python(options):
    for name in inputs(options, "tenfold", "tall"):
        call("`lofistream.run`", "run", "threads", name, options)


def estimators(options):
    for name in inputs(options, "10-row chunks", "4-column chunks"):
        call("An estimator", "estimator", "estimator", name, options, layers=LAYERS)


def moments(options):
    for name in inputs(options, "wide", "100 classes"):  # a 50,000² matrix does not fit
        call("`moments`", "moments", "Dataset", name, options)


def directions(options):
    for name in inputs(options, "100 classes"):
        call("`directions`", "directions", "Dataset", name, options)


def features(options):
    for name, (input_name, changes) in FEATURES.items():
        if options.only in name:
            command(name, input_name, options, changes)


def features_on_workers(options):
    for name, (input_name, changes) in FEATURES.items():
        if options.only in name:
            command(name, input_name, options, changes, workers=True)


if __name__ == "__main__":
    groups = [threads, workers, python, estimators, moments, directions]
    groups += [features, features_on_workers]
    chosen, options = choose(__doc__, groups, data=ROOT / "data", repeats=1, only="")
    for group in chosen:
        group(options)
