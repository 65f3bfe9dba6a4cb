"""Predicted sample sizes against refits, and the information exponent's error rates."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from measure import ROOT, choose, report
from scipy.special import eval_hermitenorm

import lofistream
from lofistream import diagnostics

# Four classes against six. Fashion-MNIST's are its tops, by name or by number.
POSITIVE = {
    "cifar10": ["airplane", "automobile", "ship", "truck"],
    "fashion-mnist": ["T-shirt/top", "Pullover", "Coat", "Shirt", 0, 2, 4, 6],
}
QUIET = {"progress": False}


def network(name, width):
    """Its settings, and the two layers that filter. The paper's lifts first, with raw labels."""
    if name == "default":
        return {"layers": [{"rank": 32, "width": width}, {"rank": 64}]}, (0, 1)
    first, second = ({"rank": rank, "linear": False} for rank in (32, 64))
    return {"layers": [{"width": width}, first | {"width": width}, second], "preset": name}, (1, 2)


def errors(predicted, measured):
    """As factors. A direction that was not seen to emerge counts as infinitely far off."""
    factors = np.nan_to_num(np.maximum(predicted / measured, measured / predicted), nan=np.inf)
    return np.median(factors), factors.max()


def emergence_errors(options, data_set, name, earlier="fixed"):
    """Where earlier layers are refitted coordinates change, so features are compared instead."""
    if not (store := options.data / data_set / "train.zarr").exists():
        print(f"Skipping {data_set}: ingest it to {store} first.", file=sys.stderr)
        return
    classes = np.unique(zarr.open_group(store, mode="r")["y"][:]).tolist()
    data = {"train": str(store), "positive": [c for c in POSITIVE[data_set] if c in classes]}
    settings, layers = network(name, options.width)
    pipeline = lofistream.Pipeline(data=data, readout={"kind": "none"}, **settings)
    keys = ["published_rows", "predicted_rows", "overlap_rows"]
    if earlier == "refit":
        keys[1:], layers = ["correlation_rows"] * 2, layers[1:]
    found, started = [], time.process_time()
    with tempfile.TemporaryDirectory() as out:
        lofistream.run(pipeline, out, **QUIET)
        for layer in layers:
            predicted = diagnostics.emergence(out, layer=layer, **QUIET)
            how = {"layer": layer, "draws": options.draws, "earlier": earlier}
            measured = diagnostics.measured_emergence(out, **how, **QUIET)
            found.append([predicted[keys[0]], predicted[keys[1]], measured[keys[2]]])
    published, ours, measured = rows = np.hstack(found)
    for kind, each in zip(("published", "ours", "measured"), rows, strict=True):
        print(f"{kind:>10}", *(f"{n:6.0f}" for n in each), file=sys.stderr)
    (median, worst), theirs = errors(ours, measured), errors(published, measured)
    report(
        f"Emergence, {data_set}, {name} network, earlier layers {earlier}",
        f"median {median:.2f}x, worst {worst:.2f}x; published {theirs[0]:.2f}x, {theirs[1]:.1f}x; "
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
    defaults = {"data": Path(ROOT / "data"), "width": 2048, "draws": 48}
    chosen, asked = choose(__doc__, [*every, exponent], **defaults)
    for benchmark in chosen:
        benchmark(asked)
