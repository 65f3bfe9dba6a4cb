"""Thresholds and the denoiser, against their targets. Times are those of one core."""

import math
import time

import numpy as np
from measure import choose, measure, report
from scipy import integrate
from theory_links import user_links
from threadpoolctl import threadpool_limits

from lofistream.multiindex import Link, denoise, threshold

TABLE = [
    (Link("phase-retrieval"), 0.5),
    (Link("abs"), 0.5),
    *(
        (Link("phase-retrieval", noise=s), a)
        for s, a in ((0.1, 0.5021), (0.5, 0.5416), (1, 0.6466))
    ),
    *((Link("norm", rank), rank / 2) for rank in (2, 3, 5)),
    *((Link("monomial", r), a) for r, a in enumerate((0.59375, 2.5652, 3.7251, 4.9119, 6.1135), 2)),
    (Link("parity"), math.pi**2 / 4),
    (Link("grand-staircase"), 0.57517),
    (Link("parity", 3), math.inf),
]
FRESH = """
import json
from lofistream.multiindex import Link, threshold
print(json.dumps({"threshold": threshold(Link(lambda z: z.prod(1), rank=3))}))
"""
NOISE, VARIANCE, TOLERANCE = 0.3, 0.5, 1e-4
SCALARS = {
    "phase-retrieval": lambda z: z * z,
    "hermite-3": lambda z: (z * z - 3) * z / 6**0.5,
    "sine": math.sin,
    "bump": lambda z: z * z * math.exp(-z * z),
}


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def catalogue():
    worst = max(0 if (found := threshold(link)) == a else abs(found - a) for link, a in TABLE)
    report(f"{len(TABLE)} catalogue thresholds", f"off by {worst:.0e}", "1e-4", worst < 1e-4)


def users():
    for name, (link, known) in user_links().items():
        found, seconds = timed(threshold, link)
        error = 0 if found == known else abs(found / known - 1) if 0 < known < math.inf else 1
        measured = f"{found:.5g} for {known:.5g} ({error:.2%}), {seconds:.1f} s"
        report(f"Threshold of {name}", measured, "2%, 5 s", error < 0.02 and seconds < 5)
    fresh = measure("-c", FRESH)
    report("The same for z1 z2 z3, in a new process", fresh, "5 s", fresh.seconds < 5)


def by_quad(link, y, omega, covariance):
    """Rank 1: three integrals, of a function written for single floats."""
    f, centre, variance = SCALARS[link.name], float(omega[0]), float(covariance[0, 0])
    reach, y = 7 * variance**0.5, float(y)

    def term(t, power):
        return t**power * math.exp(-t * t / (2 * variance) - ((y - f(centre + t)) / NOISE) ** 2 / 2)

    mass = integrate.quad(term, -reach, reach, (0,), epsabs=0, epsrel=TOLERANCE)[0]
    rest = [integrate.quad(term, -reach, reach, (k,), epsabs=TOLERANCE * mass)[0] for k in (1, 2)]
    return np.array([rest[0] / mass / variance])


def by_reduced_quad(link, y, omega, covariance):
    """z1 z2 and its sign: z2 is integrated on paper, which leaves six integrals over z1."""
    (v, shared), (_, other) = covariance.tolist()
    (first, second), slope, left = omega.tolist(), shared / v, other - shared**2 / v
    reach, y, deviation = 7 * v**0.5, float(y), left**0.5

    def term(t, i, j):
        z, centre = first + t, second + slope * t
        if link.name == "parity":
            side = math.copysign(1, y * z)
            a = side * centre / deviation
            height = math.exp(-a * a / 2) / math.sqrt(2 * math.pi)
            mass = math.erfc(-a / math.sqrt(2)) / 2
            moved, square = side * deviation * height, left * (mass - a * height)
        else:
            total, miss = z * z * left + link.noise**2, y - z * centre
            mass = math.exp(-miss * miss / (2 * total)) / math.sqrt(total)
            shift = z * left * miss / total
            moved, square = mass * shift, mass * (shift * shift + left * link.noise**2 / total)
        return math.exp(-t * t / (2 * v)) * t**i * (mass, moved, square)[j]

    # Without noise the integrand has a hole of width about y around z1 = 0.
    hole = 0 if link.noise or link.levels else y
    breaks = sorted({-first - hole, -first, -first + hole})

    def integral(powers, **tolerance):
        options = {"points": breaks, "limit": 200, "full_output": True}  # no warnings
        return integrate.quad(term, -reach, reach, powers, **options, **tolerance)[0]

    mass = integral((0, 0), epsabs=0, epsrel=TOLERANCE)
    powers = (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)
    moved, own, *_ = [integral(p, epsabs=TOLERANCE * mass) / mass for p in powers]
    return np.linalg.solve(covariance, [moved, slope * moved + own])


def by_cubature(link, y, omega, covariance):
    """Any rank: SciPy's vectorised adaptive rule, with all moments at once, cut at the axes."""
    precision, reach = np.linalg.inv(covariance), 7 * np.sqrt(np.diag(covariance))
    first, second = np.triu_indices(link.rank + 1)

    def terms(z):
        offsets, misses = z - omega, y - link(z)
        weights = np.exp(-((offsets @ precision) * offsets).sum(1) / 2)
        weights *= np.exp(-((misses / link.noise) ** 2) / 2) if link.noise else abs(misses) < 1e-6
        # Moments about a far point are all of one size, so one relative tolerance suits them.
        both = np.column_stack([np.ones(len(z)), offsets + reach])
        return weights[:, None] * both[:, first] * both[:, second]

    jumps = [np.zeros(link.rank)] if link.levels or link.name == "grand-staircase" else None
    found = integrate.cubature(terms, omega - reach, omega + reach, rtol=TOLERANCE, points=jumps)
    return precision @ (found.estimate[1 : link.rank + 1] / found.estimate[0] - reach)


def against_quadrature(link, baseline, rows, few, target):
    rng, rank = np.random.default_rng(1), link.rank
    covariance = VARIANCE * (0.8 * np.eye(rank) + 0.2)
    omega = rng.standard_normal((rows, rank)) * (1 - VARIANCE) ** 0.5
    z = omega + rng.standard_normal((rows, rank)) @ np.linalg.cholesky(covariance).T
    y = link.labels(z, rng.standard_normal(rows))
    denoise(link, y[:2], omega[:2], covariance)
    ours, seconds = timed(denoise, link, y, omega, covariance)
    theirs, slow = timed(lambda: [baseline(link, y[i], omega[i], covariance) for i in range(few)])
    gain, gap = slow / few / (seconds / rows), abs(ours.g[:few] - theirs).max()
    times = f"{1e6 * seconds / rows:.3g} µs against {1e3 * slow / few:.3g} ms a row"
    report(
        f"Denoiser of {link.name}, rank {rank}, noise {link.noise:g}, {baseline.__name__}",
        f"{gain:,.0f}×: {times}; g differs by {gap:.0e}",
        f"{target}×",
        gain >= target and gap < 10 * TOLERANCE,
    )


def denoisers():
    for name in SCALARS:
        against_quadrature(Link(name, noise=NOISE), by_quad, 50_000, 200, 100)
    for link in (Link("monomial", noise=NOISE), Link("monomial"), Link("parity")):
        against_quadrature(link, by_reduced_quad, 50_000, 100, 100)
    for link in (Link("norm", noise=NOISE), Link("two-layer", noise=NOISE)):
        against_quadrature(link, by_cubature, 2000, 20, 100)
    for function in (
        lambda z: z[:, 0] * z[:, 1],
        lambda z: np.sin(z[:, 0]) + z[:, 0] * z[:, 1] ** 2,
    ):
        against_quadrature(Link(function, 2, NOISE), by_cubature, 1000, 20, 10)


def denoisers_of_rank_3():
    for name in ("monomial", "staircase", "grand-staircase", "parity", "committee"):
        noise = 0 if name in ("parity", "committee") else NOISE
        against_quadrature(Link(name, 3, noise), by_cubature, 1000, 3, 100)


if __name__ == "__main__":
    with threadpool_limits(1):
        for benchmark in choose(__doc__, [catalogue, users, denoisers, denoisers_of_rank_3])[0]:
            benchmark()
