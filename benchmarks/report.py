"""The default report's time, against that of the fit. Both are whole processes."""

import shutil
import tempfile
from pathlib import Path

from measure import ROOT, choose, compare, ingested, measure, on_stores, report


def against_fit(name, repeats, *options):
    with tempfile.TemporaryDirectory() as scratch:
        out, file = Path(scratch, "run"), ROOT / "pipelines" / f"{name}.toml"

        def fit():
            shutil.rmtree(out, ignore_errors=True)
            return measure("-m", "lofistream", "run", file, "--out", out, *options)

        def write():
            return measure("-m", "lofistream", "report", out)

        fitted, first, second = compare(repeats, fit, write, write)
    ratio = first.seconds / fitted.seconds
    figures = f"{first}; the fit {fitted}: {ratio:.2f}x; a second report {second.seconds:.1f} s"
    report(f"Report on {name}.toml", figures, "at most the fit's time", ratio <= 1)


def on_cifar10(name, data, repeats):
    if paths := ingested(data, "cifar10"):
        against_fit(name, repeats, *on_stores(paths))


def demo(data, repeats):
    against_fit("demo", repeats)


def cifar10(data, repeats):
    on_cifar10("cifar10", data, repeats)


def conv(data, repeats):
    on_cifar10("cifar10-conv", data, repeats)


if __name__ == "__main__":
    chosen, options = choose(__doc__, [demo, cifar10, conv], data=ROOT / "data", repeats=3)
    for benchmark in chosen:
        benchmark(options.data, options.repeats)
