"""Two-layer networks: experiments beside their theory, and speed beside plain NumPy.

python benchmarks/networks.py [NAME ...]
"""

import math
import sys
import time
import warnings
from functools import partial

import numpy as np
from measure import ROOT, choose, report

from lofistream import multiindex as mi
from lofistream.multiindex.theory.activation import smoothed

sys.path.append(str(ROOT / "tests"))
import twin_networks as twin

NOISY = mi.Link("linear", noise=0.5)
PENALTIES = np.logspace(-4, 2, 13)  # on the mean error of unscaled features
QUIET = {"readout": "none", "progress": False}


def agree(work, runs, expected, within):
    mean, error = np.mean(runs), np.std(runs, ddof=1) / math.sqrt(len(runs))
    target = f"{expected:.4f} ± {within:.3f}"
    report(work, f"{mean:.4f} (s.e. {error:.4f})", target, abs(mean - expected) <= within)


def fresh_error(model, link, d, seed):
    x, y = mi.synthetic(link, d, 10_000, seed=seed, test=True).arrays()
    return np.mean((model.predict(x, progress=False) - y) ** 2)


def ridge_errors(d=300):
    for activation, link, alpha, gamma, mean_penalty in [
        ("relu", NOISY, 4, 2, 0.01),
        ("relu", NOISY, 2, 2, 0.01),
        ("relu", NOISY, 2, 4, 0.1),
        ("tanh", mi.Link("perceptron"), 4, 0.5, 0.01),
        ("relu", mi.Link("hermite-2"), 4, 2, 0.1),
    ]:
        how, errors = {"activation": activation, "penalty": mean_penalty * alpha / gamma}, []
        for seed in range(8):
            rows = mi.synthetic(link, d, alpha * d, seed=seed)
            model = mi.random_features(rows, int(gamma * d), seed=seed, task="regression", **how)
            errors.append(fresh_error(model, link, d, seed))
        limit = mi.random_features_error(link, rows=alpha, width=gamma, **how).test
        work = f"Random features, {activation}, {link.name}, n = {alpha}d, p = {gamma}d"
        agree(work, errors, limit, 0.08 * limit)


def spike(d=400):
    runs = [
        mi.giant_step(
            mi.synthetic("sine", d, 4 * d, seed=s), d, 3, activation="tanh", seed=s, **QUIET
        )
        for s in range(8)
    ]
    limit = mi.giant_step_spike("sine", alpha=4, rate=3)
    for key, expected in (("spike", limit.overlap), ("alignment", limit.alignment)):
        agree(f"Giant step, {key}", [run.facts[key] for run in runs], expected, 0.02)


def bounds(d=200):
    """The real step with a penalty from cross-validation, and the two models behind the bounds."""
    for strength, spiked, equivalent in ((1, 0.019, 0.020), (3, 0.012, 0.014)):
        rate, errors = strength / mi.giant_step_spike("sine", alpha=1, rate=1).strength, []
        for seed in range(5):
            rows, how = mi.synthetic("sine", d, 208 * d, seed=seed), {"activation": "tanh"}
            model = mi.giant_step(rows, 2 * d, rate, rows=200 * d, seed=seed, **how)
            errors.append(fresh_error(model, "sine", d, seed))
        upper, error = mi.giant_step_bounds("sine", rate=rate).upper, np.mean(errors)
        report(f"Giant step, u = {strength}", f"{error:.4f}", f"≤ {upper:.4f}", error <= upper)
        models = np.array([list(spiked_errors(strength, seed)) for seed in range(2)]).T
        agree(f"Spiked features, u = {strength}", models[0], spiked, 0.004)
        agree(f"Their Gaussian equivalent, u = {strength}", models[1], equivalent, 0.004)


def spiked_errors(strength, seed, d=800):
    """The least over the penalties, which is what the bounds are about."""
    rng, n = np.random.default_rng(seed), 8 * d
    x = rng.standard_normal((n + 10_000, d), np.float32)
    t, y = x @ rng.standard_normal((d, 2 * d), np.float32) / d**0.5, np.sin(x[:, 0])
    shifts = strength * x[:, :1]
    mean, slope, square = (
        smoothed(function, 1, 6 * strength, power)(shifts).astype(np.float32)
        for function, power in ((np.tanh, 0), (np.tanh, 1), (lambda s: np.tanh(s) ** 2, 0))
    )
    rest = np.sqrt((square - mean**2 - slope**2).clip(0)) * rng.standard_normal(t.shape, np.float32)
    for z in (np.tanh(t + shifts), mean + slope * t + rest):
        z -= z[:n].mean(axis=0)
        values, vectors = np.linalg.eigh(z[:n].T @ z[:n] / n)
        fits = (z[:n].T @ y[:n] / n @ vectors)[:, None] / (values[:, None] + PENALTIES)
        yield np.mean((z[n:] @ (vectors @ fits) + y[:n].mean() - y[n:, None]) ** 2, axis=0).min()


def sphere(d=1000):
    cases = [(1, 0, 0.2, 10, 0.01), (2, 0.2, 0.1, 10, 0.025), (3, 0.3, 0.05, 20, 0.05)]
    for k, cosine, rate, steps, within in [*cases, (3, 0, 0.05, 20, 0.1)]:
        link, ends = f"hermite-{k}", []
        how = {"batch": d, "activation": f"hermite{k}" if k > 1 else "identity", "center": False}
        for seed in range(8):
            rows = mi.synthetic(link, d, steps * d, seed=seed)
            u, across = rows.basis[:, 0], np.random.default_rng(seed).standard_normal(d)
            across -= u * (u @ across)
            start = cosine * u + (1 - cosine**2) ** 0.5 * across / np.linalg.norm(across)
            model = mi.sgd(rows, 1, rate, sphere=True, start=start, records=1, **how, **QUIET)
            ends.append(cosine + model.facts["move"]["z1"])
        limit = mi.sgd_path(link, steps, dimension=d, rate=rate, start=cosine, **how).cosines[-1, 0]
        agree(f"One neuron, h{k}, from m = {cosine}", ends, limit, within)


def two_steps(d=1000):
    leap = mi.Link(lambda z: z[:, 0] + (z[:, 1] ** 2 - 1) / 2**0.5, rank=2)
    for name, link, repeats, runs, within in [
        ("z₁ + z₁z₂, along z₂", mi.Link("staircase", 2), 1, 10, 0.05),
        ("z₁ + h₂(z₂), along z₂", leap, 1, 10, 0.05),
        ("h₃, fresh", mi.Link("hermite-3"), 1, 40, 0.012),
        ("h₃, reused", mi.Link("hermite-3"), 2, 40, 0.012),
    ]:
        moves, how = [], {"batch": 4 * d, "steps": 2, "repeats": repeats, **QUIET}
        for seed in range(runs):
            model = mi.sgd(
                mi.synthetic(link, d, 8 * d // repeats, seed=seed), 64, 1, seed=seed, **how
            )
            moves.append(np.diff(model.history["move"], axis=0)[1, -1])
        limit = mi.two_steps(link, alpha=4, rate=1, reuse=repeats > 1, activation="relu")
        agree(f"Second step, {name}", moves, limit[1, -1] - limit[0, -1], within)


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def race(work, ours, plain, target):
    """The better of two turns each, after a first that loads the libraries."""
    seconds = np.zeros((3, 2, 2))
    for turn in seconds:
        for index, contender in enumerate((ours, plain)):
            started = clocks()
            contender()
            turn[index] = clocks() - started
    (own, own_work), (other, other_work) = seconds[1:].min(axis=0)
    measured = f"{own:.2f} s against {other:.2f} s: {other / own:.1f}×"
    measured += f" ({own_work:.2f} s against {other_work:.2f} s of processor time)"
    report(work, measured, f"{target}× plain NumPy", other >= target * own)


def speed():
    """Both sides get the same float32 rows in memory."""
    d, rng = 256, np.random.default_rng(0)
    x, y = mi.synthetic("sine", d, 200_000).arrays()

    def layer(width):
        return rng.standard_normal((d, width), np.float32) / d**0.5

    few = x[:40_000], y[:40_000]
    race(
        "Random features, 40,000 × 256, p = 1024",
        lambda: mi.random_features(few, 1024, penalty=1.0, progress=False),
        lambda: twin.ridge(*few, layer(1024), "relu", 1.0),
        1,
    )
    for name, rows, width, rate, how, target in [
        ("Giant step", 200_000, 512, 3, {"batch": 200_000}, 1),
        ("SGD, batch 64", 200_000, 64, 0.05, {"batch": 64}, 1),
        ("Spherical SGD, batch 1", 50_000, 1, 0.3 / d, {"batch": 1, "sphere": True}, 3),
        ("Spherical SGD, batch 1", 50_000, 64, 0.3 / d, {"batch": 1, "sphere": True}, 3),
        (
            "The same, each row twice",
            25_000,
            64,
            0.3 / d,
            {"batch": 1, "sphere": True, "repeats": 2},
            3,
        ),
    ]:
        data, second = (x[:rows], y[:rows]), np.ones(width, np.float32)
        alike = {"activation": "tanh", "rows": rows, "shuffle": False, "records": 1}
        ours = partial(mi.sgd, data, width, rate, **alike, **how, **QUIET)
        plain = partial(twin.descend, *data, layer(width), second, rate, "tanh", **how)
        race(f"{name}, {rows:,} × 256, p = {width}", ours, plain, target)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen, _ = choose(__doc__, [ridge_errors, spike, bounds, sphere, two_steps, speed])
    for benchmark in chosen:
        benchmark()
