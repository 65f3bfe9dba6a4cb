"""The targets of kernel lifts, structured lifts and backward correction."""

import operator

from measure import ROOT, ingested, on_stores, pipeline, program, report


def cifar10_error(data, name, target, holds):
    """One run, since its error is the same every time."""
    if not (paths := ingested(data, "cifar10")):
        return
    run = pipeline(ROOT / f"pipelines/{name}.toml", *on_stores(paths), "--memory=6GB")()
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
