"""Predicted sample sizes against refits, and the information exponent's error rates."""

import sys
import tempfile
import time
from argparse import Namespace

import numpy as np
import zarr
from measure import ROOT, choose, ingested, report
from scipy.special import eval_hermitenorm

import lofistream
from lofistream import diagnostics
from lofistream.diagnostics.emerging.spiked import FEWEST_ROWS

# Four classes against six. Fashion-MNIST's are its tops, by name or by number.
POSITIVE = {
    "cifar10": ["airplane", "automobile", "ship", "truck"],
    "fashion-mnist": ["T-shirt/top", "Pullover", "Coat", "Shirt", 0, 2, 4, 6],
}
QUIET = {"progress": False}


def network(name, width):
    """Its settings, and the layers that are scored. The paper's lifts first, with raw labels."""
    first, second = ({"rank": rank, "linear": False} for rank in (32, 64))
    return {
        "paper": ([{"width": width}, first | {"width": width}, second], (1, 2)),
        "default": ([{"rank": 32, "width": width}, {"rank": 64}], (0, 1)),
        "convolutional": ([{"lift": "conv", "width": 96, "stride": 2}, first], (1,)),
        "ten-class": ([{"width": 512}, first], (1,)),
    }[name]


def errors(predicted, measured):
    """As factors. A direction that was not seen to emerge counts as infinitely far off."""
    factors = np.maximum(predicted / measured, measured / predicted)
    factors[np.isnan(factors)] = np.inf
    return np.median(factors), factors.max()


def emergence_errors(options, data_set, name, earlier="fixed"):
    """Where earlier layers are refitted coordinates change, so features are compared instead."""
    if not (paths := ingested(options.data, data_set)):
        return
    store = paths[0]
    classes = np.unique(zarr.open_group(store, mode="r")["y"][:]).tolist()
    positive = [c for c in POSITIVE[data_set] if c in classes and name != "ten-class"]
    layers, scored = network(name, options.width)
    pipeline = lofistream.Pipeline(
        preset="paper" if name == "paper" else "default",
        data={"train": str(store), "positive": positive},
        layers=layers,
        readout={"kind": "none"},
    )
    ours, measure = "predicted_rows", "overlap"
    if earlier == "refit":
        ours, measure, scored = "correlation_rows", "correlation", scored[1:]
    found, started = [], time.process_time()
    with tempfile.TemporaryDirectory() as out:
        lofistream.run(pipeline, out, **QUIET)
        for layer in scored:
            predicted = diagnostics.emergence(out, layer=layer, **QUIET)
            how = {"layer": layer, "draws": options.draws, "earlier": earlier}
            measured = diagnostics.measured_emergence(out, **how, **QUIET)
            # Predictions stop at the smallest subset too.
            at_once = measured[measure][:, 0] > 0.5
            halves = np.where(at_once, measured.subset_rows[0], measured[f"{measure}_rows"])
            found.append([predicted.published_rows, predicted[ours], halves])
    score(f"{data_set}, {name} network, earlier layers {earlier}", np.hstack(found), started)


def score(work, rows, started):
    for kind, each in zip(("published", "ours", "measured"), rows, strict=True):
        print(f"{kind:>10}", *(f"{n:6.0f}" for n in each), file=sys.stderr)
    # Both sides stop at the fewest rows, so agreeing there shows nothing.
    rows = rows[:, (rows[1] != FEWEST_ROWS) | (rows[2] != FEWEST_ROWS)]
    theirs, (median, worst) = (errors(each, rows[2]) for each in rows[:2])
    report(
        f"Emergence, {work}",
        f"{rows.shape[1]} directions, median {median:.2f}x, worst {worst:.2f}x; "
        f"published {theirs[0]:.2f}x, {theirs[1]:.1f}x; "
        f"{time.process_time() - started:.0f} s of CPU",
        "1.5x, 3x",
        median <= 1.5 and worst <= 3,
    )


def cifar10(options):
    emergence_errors(options, "cifar10", "paper")


def fashion(options):
    emergence_errors(options, "fashion-mnist", "paper")


def cifar10_default(options):
    emergence_errors(options, "cifar10", "default")


def fashion_default(options):
    emergence_errors(options, "fashion-mnist", "default")


def cifar10_refit(options):
    emergence_errors(options, "cifar10", "paper", "refit")


def fashion_refit(options):
    emergence_errors(options, "fashion-mnist", "paper", "refit")


def convolution(options):
    emergence_errors(options, "cifar10", "convolutional")


def classes(options):
    """Two of its directions nearly tie, so their curves are flat, and need more draws."""
    options = Namespace(**vars(options) | {"draws": 4 * options.draws})
    emergence_errors(options, "fashion-mnist", "ten-class")


def isotropic(options):
    """One direction among 100 Gaussian inputs, under weights from two-valued to heavy-tailed."""
    x = np.random.default_rng(0).standard_normal((50_000, 100), np.float32)
    square = x[:, 0] ** 2
    labels = {"a sign": (square > 0.455, "raw"), "tanh": (square, "tanh"), "raw": (square, "raw")}
    labels["of eight classes"] = np.argsort(np.argsort(square)) * 8 // len(x), "raw"
    for name, (y, weights) in labels.items():
        layers, started = [{"rank": 3, "weights": weights}], time.process_time()
        model = lofistream.LoFiTransformer(layers=layers).fit(x, y)
        predicted = diagnostics.emergence(model, (x, y), directions=1, **QUIET)
        how = {"directions": 1, "draws": options.draws}
        measured = diagnostics.measured_emergence(model, (x, y), **how, **QUIET)
        rows = predicted.published_rows, predicted.predicted_rows, measured.overlap_rows
        score(f"isotropic rows, weights {name}", np.array(rows), started)


def exponent(options, trials=200):
    """4,000 rows of 8 Gaussian inputs, with y = He_q of one of them, or noise."""
    for degree in (None, 2, 3, 4):
        answers = []
        for trial in range(trials):
            h = np.random.default_rng([degree or 0, trial]).standard_normal((4000, 9))
            y = eval_hermitenorm(degree, h[:, 0]) if degree else h[:, 8]
            found = diagnostics.information_exponent((h[:, :8], y), seed=trial, **QUIET)
            answers.append(found.attrs["exponent"])
        low = np.mean([a is not None and a < (degree or 5) for a in answers])
        measured = f"too low in {low:.1%}, right in {answers.count(degree) / trials:.1%}"
        report(f"Information exponent {degree or 'of noise'}", measured, "8% too low", low <= 0.08)


if __name__ == "__main__":
    every = [cifar10, fashion, cifar10_default, fashion_default, cifar10_refit, fashion_refit]
    defaults = {"data": ROOT / "data", "width": 2048, "draws": 48}
    chosen, asked = choose(__doc__, [*every, convolution, classes, isotropic, exponent], **defaults)
    for benchmark in chosen:
        benchmark(asked)
