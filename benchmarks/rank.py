"""The figures of docs/methods/rank.md.

On one core `noise` takes 2 minutes, `tails` and `planted` 1 each, `estimators` a half,
and `auto` 20 (2 with --rows 1000).
"""

import tempfile
import time
import warnings
from unittest import mock

import numpy as np
from measure import ROOT, choose, report
from sklearn import datasets
from sklearn.model_selection import KFold, cross_val_score

import lofistream
from lofistream.estimators.choosing import suited_width
from lofistream.lofi.rank import vetting

GRID = (16, 32, 64, 128, 256, 512, 1024)


def gaussian(rng, rows, width):
    return rng.standard_normal((rows, width), np.float32)


def uneven(rng, rows, width):
    """As images are: variances that fall as a power, a mean, and rows of unequal size."""
    sizes = rng.lognormal(0, 0.3, (rows, 1)) / np.sqrt(np.arange(1, width + 1))
    return ((gaussian(rng, rows, width) + 0.5) * sizes).astype(np.float32)


def images(rng):
    """The positions of an image are much alike, so they must not count as examples."""
    x = uneven(rng, 200, 12)[:, None, None] + 0.1 * gaussian(rng, 1800, 12).reshape(200, 3, 3, 12)
    return x, rng.integers(3, size=200)


def filters(x, y, layers, seed):
    fitted = lofistream.LoFiTransformer(layers=layers, standardize=False, random_state=seed)
    return [layer.filter for layer in fitted.fit(x, y).model_.layers]


def noise(options):
    """Labels that are independent of the rows, under two filters."""
    dense = {"rank": 16, "null_draws": 19, "width": 200}
    conv = {"rank": "auto", "solve_rank": 4, "lift": "conv", "width": 8}
    cases = {
        "Gaussian rows and labels": (dense, lambda r: (gaussian(r, 600, 200), r.normal(size=600))),
        "uneven rows, a class of 20%": (
            dense,
            lambda r: (uneven(r, 600, 200), r.random(600) < 0.2),
        ),
        'images, 3 classes, "auto"': (conv, images),
    }
    for name, (first, data) in cases.items():
        called, leaked = np.zeros(2), 0
        for seed in range(options.first, options.first + options.trials):
            layers = [first, {"rank": 2, "null_draws": 19}]
            found = filters(*data(np.random.default_rng(seed)), layers, seed)
            called += [each.significant > 0 for each in found]
            leaked += found[1].significance.strengths[0] > found[1].significance.edges[0]
        for index, share in enumerate(called / options.trials):
            alone = f" ({leaked / options.trials:.1%} by the edge alone)" * index
            report(f"Noise, {name}, layer {index + 1}", f"{share:.1%}{alone}", "8%", share <= 0.08)


def tails(options):
    """The same under a quick test, whose sample misses most of the huge rows."""
    called = 0
    for seed in range(options.first, options.first + options.trials):
        rng = np.random.default_rng(seed)
        rows = rng.standard_t(3, (4000, 30)).astype(np.float32), rng.standard_normal(4000)
        fitted = lofistream.LoFiTransformer(layers=[{"rank": 6}], random_state=seed).fit(*rows)
        with mock.patch.object(vetting, "_QUICK_SECONDS", 0):  # or so small a job takes every row
            called += lofistream.diagnostics.significance(fitted, rows, quick=True).significant > 0
    share = called / options.trials
    report("Noise, heavy-tailed rows, a quick test", f"{share:.1%}", "8%", share <= 0.08)


def spikes(rng):
    x = gaussian(rng, 4000, 200)
    return x, (x[:, :3] ** 2 - 1) @ [1, -0.8, 0.7] + 0.5 * rng.standard_normal(len(x)), 3


def strong_and_weak(rng):
    """The weak eigenvalues are far inside the noise along the strong direction."""
    x = gaussian(rng, 4000, 50)
    y = (x[:, :3] ** 2 - 1) @ [1, -0.7, 0.6] + 0.5 * rng.standard_normal(len(x))
    x[:, 0] *= 10
    return x, y, 3


def classes(rng):
    """Each of four classes has a wider spread along two directions of its own."""
    x, y = gaussian(rng, 3000, 30), rng.integers(4, size=3000)
    x[:, :8] *= np.where(np.arange(8) // 2 == y[:, None], np.sqrt(3), 1)
    return x, y, 8


def planted(options):
    for case in (spikes, strong_and_weak, classes):
        exact = 0
        for seed in range(options.first, options.first + options.trials):
            x, y, rank = case(np.random.default_rng(seed))
            layer = {"rank": rank + 4, "linear": False, "null_draws": 19}
            exact += filters(x, y, [layer], seed)[0].significant == rank
        share, name = exact / options.trials, case.__name__.replace("_", " ")
        report(f"Planted rank {rank}, {name}", f"exact in {share:.1%}", "92%", share >= 0.92)


def estimators(_):
    """The estimators' own choice of one layer, against a pipeline's "auto" at the same width."""
    tables = {
        datasets.load_digits: lofistream.LoFiClassifier,
        datasets.load_breast_cancer: lofistream.LoFiClassifier,
        datasets.load_diabetes: lofistream.LoFiRegressor,
    }
    for load, kind in tables.items():
        x, y = load(return_X_y=True)
        layer = {"rank": "auto", "width": suited_width(len(x) * 4 // 5), "bias": 0.5}
        for name, estimator in {"default": kind(), '"auto" layer': kind(layers=[layer])}.items():
            started, folds = time.process_time(), KFold(5, shuffle=True, random_state=0)
            score = cross_val_score(estimator, x, y, cv=folds).mean()
            seconds = (time.process_time() - started) / 5
            print(f"| {load.__name__[5:]}, {name} | {score:.3f} in {seconds:.2f} s | | |")


def cifar10(options, rows, ranks):
    """The result, and the processor time that it took."""
    data = {
        f"data.{role}": str(options.data / f"cifar10/{role}.zarr") for role in ("train", "test")
    }
    settings = {**data, "data.rows": rows, **{f"layers.{i}.rank": k for i, k in enumerate(ranks)}}
    settings["seed"] = options.first
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        result = lofistream.run(ROOT / "pipelines/cifar10.toml", out, set=settings).result
        return result, time.process_time() - started


def auto(options):
    for rows in map(int, options.rows.split(",")):
        grid = {rank: cifar10(options, rows, [min(rank, rows)] * 3) for rank in GRID}
        errors = {rank: 100 * result["test"]["error"] for rank, (result, _) in grid.items()}
        best, whole = min(errors, key=errors.get), sum(seconds for _, seconds in grid.values())
        result, seconds = cifar10(options, rows, ["auto"] * 3)
        error, name = 100 * result["test"]["error"], f'"auto" on CIFAR-10, n = {rows:,}'
        ranks, counts = ([a[key] for a in result["layers"]] for key in ("rank", "significant"))
        measured = f"{error:.2f}% at ranks {ranks}, of which {counts} are significant"
        target = f"{errors[best]:.2f}% (rank {best}) + 0.5"
        report(name, measured, target, error <= errors[best] + 0.5)
        report("Its processor time", f"{seconds:.0f} s", f"{whole:.0f} s / 3", 3 * seconds <= whole)
        counted = 100 * cifar10(options, rows, counts)[0]["test"]["error"]
        print(f"With the significant counts as ranks: {counted:.2f}%")
        print("Errors of the grid:", {rank: round(each, 2) for rank, each in errors.items()})


if __name__ == "__main__":
    defaults = {"trials": 200, "first": 0, "rows": "1000,10000,50000"}
    chosen, options = choose(
        __doc__,
        [noise, tails, planted, estimators, auto],
        data=ROOT / "data",
        **defaults,
    )
    warnings.simplefilter("ignore", lofistream.LofiWarning)
    for benchmark in chosen:
        benchmark(options)
