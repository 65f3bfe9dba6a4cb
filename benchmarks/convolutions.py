"""The targets of convolutional networks."""

import tomllib
from pathlib import Path

from measure import ROOT, compare, ingested, measure, on_stores, pipeline, program, report, setting

PIPELINES = ROOT / "pipelines"
FILTER_KEYS = ("rank", "linear", "positions", "whiten")
MADE_UP_FACES = """
import sys, numpy, zarr
rng, y = numpy.random.default_rng(0), numpy.arange(600) % 2
x = rng.normal(128, 30, (len(y), 64, 64, 3))
x[y == 1] += 10 * numpy.sin(numpy.arange(64))[:, None]
store = zarr.open_group(sys.argv[1], mode="w")
store["x"], store["y"] = x.clip(0, 255).astype("u1"), y
print("saved")
"""


def job(name, paths, *options):
    return pipeline(PIPELINES / f"{name}.toml", *on_stores(paths), "--memory=4GB", *options)


def without_filters(name):
    """The option that turns a pipeline into random features of the same widths."""
    layers = tomllib.loads((PIPELINES / f"{name}.toml").read_text())["layers"]
    lifts = [{k: v for k, v in layer.items() if k not in FILTER_KEYS} for layer in layers]
    return setting("layers", [lift for lift in lifts if lift])


def error_of(measured):
    return measured.output["test"]["error"]


def conv(data, repeats):
    if not (paths := ingested(data, "cifar10")):
        return
    baseline, ours = compare(
        repeats, program("cifar10_conv_numpy", *paths), job("cifar10-conv", paths)
    )
    gain, errors = baseline.seconds / ours.seconds, (error_of(ours), baseline.output["error"])
    report(
        "Convolutional CIFAR-10",
        f"{ours}; NumPy {baseline}: {gain:.2f}x",
        "2x, 4,000 MB",
        gain >= 2 and ours.peak <= 4e9,
    )
    report("Its test error", "{:.2%}; NumPy {:.2%}".format(*errors), "8.7%", errors[0] <= 0.087)


def conv_best(data, repeats):
    if paths := ingested(data, "cifar10"):
        ours = job("cifar10-conv-best", paths)()
        met = error_of(ours) < 0.075 and ours.seconds <= 1800
        report("Best convolutional CIFAR-10", f"{error_of(ours):.2%}, {ours}", "7.5%, 1,800 s", met)


def fashion_error(data, name, target):
    if paths := ingested(data, "fashion-mnist"):
        ours = job(name, paths)()
        measured = f"{error_of(ours):.2%}, {ours}"
        report(f"`{name}.toml`", measured, f"{target:.1%}", error_of(ours) <= target)


def fashion(data, repeats):
    """The dense network that convolutions are compared with."""
    fashion_error(data, "fashion-mnist", 0.115)


def conv_fashion(data, repeats):
    fashion_error(data, "fashion-mnist-conv", 0.085)


def conv_classes(data, repeats):
    name = "cifar10-conv-classes"
    if paths := ingested(data, "cifar10"):
        ours, random = job(name, paths)(), job(name, paths, without_filters(name))()
        measured = f"{error_of(ours):.2%}, {ours}; random features {error_of(random):.2%}, {random}"
        print(f"| CIFAR-10, all 10 classes | {measured} | none | |", flush=True)


def celeba(data, repeats):
    """Only that it runs: the images are noise, with stripes in one class."""
    measure("-c", MADE_UP_FACES, store := data / "made-up-faces.zarr")
    ours = job("celeba", (store, ""), "--set=data.test_fraction=0.2")()
    print(f"| The CelebA network on made-up images | {error_of(ours):.2%}, {ours} | none | |")


def grammar(data, repeats):
    """The sweep is kept in `data`, beside its plot."""
    out, plot = data / "random-hierarchy", data / "random-hierarchy.png"
    took = measure("-m", "lofistream", "sweep", PIPELINES / "random-hierarchy.toml", "--out", out)
    measure(Path(__file__).with_name("grammar_plot.py"), out, plot)
    print(f"| Random Hierarchy Model | {took}; see {plot} | none | |", flush=True)
