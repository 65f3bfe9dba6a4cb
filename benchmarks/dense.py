"""The targets of kernel lifts, structured lifts and backward correction."""

import operator
import sys

from measure import ROOT, pipeline, program, report, warm


def cifar10_error(data, name, target, holds):
    """One run, since its error is the same every time."""
    stores = {role: data / f"cifar10/{role}.zarr" for role in ("train", "test")}
    if not all(store.exists() for store in stores.values()):
        print(f"Skipping {name}: ingest CIFAR-10 to {data / 'cifar10'} first.", file=sys.stderr)
        return
    options = [f"--set=data.{role}={warm(store)}" for role, store in stores.items()]
    run = pipeline(ROOT / f"pipelines/{name}.toml", *options, "--memory=6GB")()
    error = run.output["test"]["error"]
    report(f"`{name}.toml`", f"{error:.2%} in {run}", f"{target:.1%}", holds(error, target))


def kernel(data, repeats):
    cifar10_error(data, "cifar10-kernel", 0.126, operator.le)


def nystrom(data, repeats):
    cifar10_error(data, "cifar10-nystrom", 0.118, operator.lt)


def corrected(data, repeats):
    cifar10_error(data, "cifar10-corrected", 0.11, operator.lt)


def structured(data, repeats):
    """Near the crossing either form will do."""
    for inputs, (gain, chosen) in program("structured", repeats)().output.items():
        form, loss = ("transform", 1 / gain) if chosen else ("dense product", gain)
        measured = f"the transform is {gain:.2f}x as fast; takes the {form}"
        report(f"Structured lift of {inputs} inputs", measured, "1.2x the faster", loss <= 1.2)
