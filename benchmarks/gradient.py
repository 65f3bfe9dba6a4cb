"""Gradient descent: its speed, LoFi beside the baselines on CIFAR-10, and their alignment."""

import json

from measure import ROOT, choose, ingested, program

VEHICLES = ["airplane", "automobile", "ship", "truck"]
DENSE = [{"rank": 32, "width": 256}] * 3
CONVOLUTIONAL = [
    {"lift": "conv", "width": 32, "pool": 2},
    {"rank": 15, "whiten": "full", "lift": "conv", "width": 64, "pool": 4, "pooling": "mean"},
]
SGD_CASES = (  # batch, steps, widths
    (1, 10_000, (100, 20)),
    (1, 10_000, (1000, 100)),
    (1, 3000, (1000, 1000)),
    (16, 1000, (1000, 500)),
    (512, 20, (3072, 1000, 1000)),
)


def cifar(data, task, layers, subset=None, **options):
    if not (paths := ingested(data, "cifar10")):
        return None
    places = {"train": str(paths[0]), "test": str(paths[1]), "positive": VEHICLES, "rows": subset}
    options["pipeline"] = {"data": places, "layers": layers}
    return program("descent", task, json.dumps(options))().output


def show_baselines(name, table):
    for place, rows in enumerate(table["rows"] if table else ()):
        for index, method in enumerate(table["learner"]):
            error, seconds = (table[key][index][place] for key in ("error", "seconds"))
            print(f"| {name}, n = {rows:,}: {method} | {error:.2%} in {seconds:.1f} s | none | |")
        curve = zip(table["curve_seconds"][place], table["curve_error"][place], strict=True)
        points = ", ".join(f"{error:.1%} at {seconds:.1f} s" for seconds, error in curve)
        print(f"| {name}, n = {rows:,}: SGD on the way | {points} | none | |", flush=True)


def throughput(data):
    """Half a minute. The plain loop holds all its rows in memory and checks nothing."""
    for batch, steps, widths in SGD_CASES:
        found = program("sgd", batch, steps, *widths)().output
        assert found["gap"] < 0.01, "the two did not take the same steps"
        (ours, ours_cpu), (plain, plain_cpu) = found["ours"], found["plain"]
        measured = (
            f"{1e6 * ours / steps:,.0f} µs a step, {found['operations'] / ours / 1e9:.1f} GFLOP/s; "
            f"{plain / ours:.2f}× a NumPy loop ({plain_cpu / ours_cpu:.2f}× in CPU time)"
        )
        print(f"| SGD, batch {batch}, widths {widths} | {measured} | none | |", flush=True)


def dense(data):
    """About three minutes of CPU time."""
    show_baselines("Dense", cifar(data, "baselines", DENSE, rows=[1000, 10_000]))


def convolutional(data):
    """About three minutes of CPU time."""
    options = {"sgd": {"batch": 64, "steps": 600}, "layerwise": {"batch": 256}}
    show_baselines("Convolutional", cifar(data, "baselines", CONVOLUTIONAL, rows=[5000], **options))


def staircase(data):
    """Half a minute of CPU time."""
    layers = [{"rank": 7, "width": 256}] * 3
    if not (found := cifar(data, "layer-wise GD", layers, 10_000, batch=1024, rate=1)):
        return
    for layer in found["layer"]:
        ends = {key: found[key][layer][::5] for key in ("overlap", "canonical", "gain")}
        measured = "; ".join(f"{k} " + " ".join(f"{v:.2f}" for v in vs) for k, vs in ends.items())
        work = f"Layer {layer}, at the start and after each layer's turn"
        print(f"| {work} | {measured} | none | |", flush=True)


def gain(data):
    """Half a minute of CPU time."""
    if found := cifar(data, "SGD", DENSE, 10_000, steps=200, rate=0.06, schedule="constant"):
        for layer, gains in zip(found["layer"], found["gain"], strict=True):
            peak, step = max(zip(gains, found["step"], strict=True))
            measured = f"{peak:.2f} at step {step}, {gains[-1]:.2f} at the end"
            print(f"| Layer {layer}: the largest gain under SGD | {measured} | none | |")


if __name__ == "__main__":
    benchmarks = [throughput, dense, convolutional, staircase, gain]
    chosen, options = choose(__doc__, benchmarks, data=ROOT / "data")
    for benchmark in chosen:
        benchmark(options.data)
