"""Every interface on inputs that nothing was tuned to, beside its floor and its plan."""

import json
import tempfile
import tomllib
from functools import cache
from pathlib import Path

from measure import ROOT, choose, compare, gaussian, measure, pipeline, program, setting

NETWORK = Path(__file__).with_suffix(".toml")
SWEEP = NETWORK.with_name("small-sweep.toml")
LAYERS = tomllib.loads(NETWORK.read_text())["layers"]
SMALL_SECONDS = 10
PLAIN_INPUTS = {  # rows, width, kind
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
}
INPUTS = PLAIN_INPUTS | {
    "2 classes": (100_000, 600, "binary"),
    "product": (15_000, 5000, "product"),
    "images": (20_000, 24 * 24 * 3, "images"),
}
FILTER = {"rank": 12}
CONVOLUTIONS = [{"lift": "conv", "width": 48, "pool": 2}, {"rank": 20, "lift": "conv", "width": 96}]
PRODUCT = {"link": "monomial", "rank": 2, "noise": 0.3}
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
    "AMP": ("product", {"layers": [], "estimator": {"kind": "amp", **PRODUCT}}),
    "Optimal weights": ("product", {"layers": [], "estimator": {"kind": "spectral", **PRODUCT}}),
    "Learned weights": ("usual", {"layers": [], "estimator": {"kind": "learned", "rank": 2}}),
}
PLACES = {"threads": [], "workers": ["--cluster=local"]}
CALLS = {  # the start, the keywords, and the inputs that do not apply
    "run": ("threads", {"pipeline": str(NETWORK)}, ()),
    "fit": ("estimator", {"layers": LAYERS}, ("10-row chunks", "4-column chunks")),
    "moments": ("Dataset", {}, ("wide", "100 classes")),
    "directions": ("Dataset", {"rank": 8}, ("100 classes",)),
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


def store_of(name, options):
    return gaussian(options.data, *INPUTS[name])


def marked(text, met):
    return text if met else f"**{text}**"


def bytes_of(input_name):
    rows, width, kind = INPUTS[input_name]
    return rows * width * {"float64": 8, "uint8": 1, "images": 1}.get(kind, 4)


def beside_floor(took, size, start, options):
    gemm, reading = rates(options.data)
    floor = max(took.output["work"] / gemm, size / reading)
    if took.seconds <= SMALL_SECONDS:
        floor += start_seconds(start)
    return marked(f"{took.seconds:.1f} s, {took.seconds / floor:.1f}×", took.seconds <= 2 * floor)


def command(input_name, changes, place, options):
    """Two cells: the command `run`, and its plan against what it took."""
    changes = changes | {"data.train": str(store_of(input_name, options))}
    flags = [setting(*change) for change in changes.items()] + PLACES[place]
    planned = measure("-m", "lofistream", "plan", NETWORK, "--json", *flags).output["total"]
    (took,) = compare(options.repeats, pipeline(NETWORK, *flags))
    time, memory = planned["seconds"] / took.seconds, planned["memory"] / took.peak
    plan = marked(f"{time:.2f}×", 1 / 1.5 <= time <= 1.5), marked(f"{memory:.2f}×", memory >= 1)
    return beside_floor(took, bytes_of(input_name), place, options), ", ".join(plan)


def call(function, input_name, options):
    start, keywords, left_out = CALLS[function]
    if input_name in left_out:
        return "–"
    job = program("call", function, store_of(input_name, options), json.dumps(keywords))
    return beside_floor(compare(options.repeats, job)[0], bytes_of(input_name), start, options)


def table(head, rows, cells, options):
    print("\n| " + " | ".join(head) + " |\n" + "|---" * len(head) + "|")
    for name in rows:
        if options.only in name:
            print("| " + " | ".join([name, *cells(name)]) + " |", flush=True)


def on_each_place(input_name, changes, options):
    return [cell for place in PLACES for cell in command(input_name, changes, place, options)]


def inputs(options):
    head = ["Input", "Threads", "Its plan", "Workers", "Its plan"]
    table(head, PLAIN_INPUTS, lambda name: on_each_place(name, {}, options), options)


def calls(options):
    head = ["Input", *(f"`{function}`" for function in CALLS)]
    table(head, PLAIN_INPUTS, lambda name: [call(f, name, options) for f in CALLS], options)


def features(options):
    head = ["Feature", "Threads", "Its plan", "Workers", "Its plan"]
    table(head, FEATURES, lambda name: on_each_place(*FEATURES[name], options), options)


def other_command(name, place, options):
    """`predict` applies the network to the tenfold input, and `generate` writes as many bytes."""
    rows, width, _ = INPUTS["tenfold"]

    def job():
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            out, model = Path(folder, "out.zarr"), Path(folder, "model")
            if name == "`predict`":
                train = setting("data.train", str(store_of("usual", options)))
                measure("-m", "lofistream", "run", NETWORK, "--out", model, train)
                arguments = ("predict", model, store_of("tenfold", options), "--out", out)
                kept, lifted = LAYERS[0]["rank"] + 1, LAYERS[0]["width"]
                work = 2 * rows * (width * kept + (3 * kept + 1) * lifted)
            elif name == "`generate`":
                sizes = (setting("rows", rows), setting("dimension", width))
                arguments, work = ("generate", ROOT / "datasets/planted.toml", out, *sizes), 0
            else:
                arguments, work = ("sweep", SWEEP, "--out", out), 0
            took = measure("-m", "lofistream", *arguments, *PLACES[place])
            points = out.glob("points/*/result.json")
            took.output["work"] = work + sum(json.loads(p.read_text())["work"] for p in points)
        return took

    size = 0 if name == "`sweep`" else bytes_of("tenfold")
    return beside_floor(compare(options.repeats, job)[0], size, place, options)


def commands(options):
    head, names = ["Command", "Threads", "Workers"], ["`predict`", "`generate`", "`sweep`"]
    table(head, names, lambda name: [other_command(name, p, options) for p in PLACES], options)


if __name__ == "__main__":
    defaults = {"data": ROOT / "data", "repeats": 1, "only": ""}
    chosen, options = choose(__doc__, [inputs, calls, features, commands], head=False, **defaults)
    for group in chosen:
        group(options)
    gemm, reading = rates(options.data)
    starts = ", ".join(f"{start} {start_seconds(start):.1f} s" for start in STARTS)
    print(f"\ngemm {gemm / 1e9:.0f} GFLOP/s, reading {reading / 1e6:,.0f} MB/s; starts: {starts}")
