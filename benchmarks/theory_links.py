"""Links as a user would write them, with thresholds worked out here by other means."""

import math

import numpy as np
from scipy import integrate, special, stats

from lofistream.multiindex import Link

PRODUCT, PARITY = 0.59375, math.pi**2 / 4
TURN = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]


def mean(function, low, high, density):
    return integrate.quad(lambda t: function(t) * density(t), low, high, limit=200)[0]


def of_shells(rank, edges):
    """y tells which interval ‖z‖² is in."""
    shares, sums = (np.diff(stats.chi2.cdf([0, *edges, np.inf], k)) for k in (rank, rank + 2))
    return 1 / np.sum((sums - shares) ** 2 / shares)


def of_extreme(rank, largest):
    """y is the largest, or the smallest, of the |z_k|."""

    def share(y):
        return special.erf(y / 2**0.5) if largest else special.erfc(y / 2**0.5)

    def excess(y):
        others = 1 + (-1 if largest else 1) * 2 * y * stats.norm.pdf(y) / share(y)
        return (y * y + (rank - 1) * others) / rank - 1

    def density(y):
        return 2 * rank * stats.norm.pdf(y) * share(y) ** (rank - 1)

    return 1 / mean(lambda y: excess(y) ** 2, 0, 8, density)


def of_roots(roots, slope):
    """An even link of rank 1, from all z ≥ 0 that share a label with a given one."""

    def excess(z):
        same = roots(z)
        weights = np.exp(-(same**2) / 2) / np.maximum(abs(slope(same)), 1e-300)
        return weights @ same**2 / weights.sum() - 1

    z = np.arange(0.0005, 8, 0.001)
    return 1 / (np.array([excess(t) ** 2 for t in z]) @ stats.norm.pdf(z) * 0.002)


def of_cosine(frequency):
    period = 2 * math.pi / frequency
    return of_roots(lambda z: abs(z + period * np.arange(-30, 31)), np.ones_like)


def of_quartic(centre):
    """y = (z² − centre)²."""

    def roots(z):
        return np.sqrt([z * z, 2 * centre - z * z]) if z * z < 2 * centre else np.array([z])

    return of_roots(roots, np.positive)


def of_noisy_parity(noise):
    return PARITY / mean(lambda y: math.tanh(y / noise**2) ** 2, -50, 50, stats.norm(1, noise).pdf)


def of_noisy_norm(noise):
    """At rank 2, ‖z‖² is exponential, so given y it is a truncated Gaussian."""
    y = np.linspace(-8 * noise, 80, 20_001)
    centres = y - noise**2 / 2
    squares = centres + noise * np.exp(
        stats.norm.logpdf(centres / noise) - stats.norm.logcdf(centres / noise)
    )
    density = stats.exponnorm.pdf(y, 2 / noise, scale=noise)
    return 1 / np.trapezoid(density * (squares / 2 - 1) ** 2, y)


def squares(z):
    return (z**2).sum(axis=1)


def flipped(z, u):
    return np.sign(z[:, 0] * z[:, 1]) * np.where(u < 0.2, -1, 1)


def user_links():
    """Name: (link, threshold)."""
    plain = {
        "z1 z2": (lambda z: z[:, 0] * z[:, 1], 2, PRODUCT),
        "z1² − z2²": (lambda z: z[:, 0] ** 2 - z[:, 1] ** 2, 2, PRODUCT),
        "exp(5 z1 z2)": (lambda z: np.exp(5 * z[:, 0] * z[:, 1]), 2, PRODUCT),
        "1e6 + z1 z2, turned in rank 3": (lambda z: 1e6 + (z @ TURN)[:, :2].prod(1), 3, PRODUCT),
        "|z1 z2|": (lambda z: abs(z[:, 0] * z[:, 1]), 2, 1.4615),
        "z1 z2 z3, turned": (lambda z: (z @ TURN).prod(1), 3, 2.5652),
        "|z1| > |z2|": (lambda z: abs(z[:, 0]) > abs(z[:, 1]), 2, PARITY),
        "z1² + sign(z1 z2 z3)": (lambda z: z[:, 0] ** 2 + np.sign(z.prod(1)), 3, 0.57517),
        "z1 / z2": (lambda z: z[:, 0] / z[:, 1], 2, 1.0),
        "z1 z2 / ‖z‖²": (lambda z: z[:, 0] * z[:, 1] / squares(z), 2, 2.0),
        "1e-9 z²": (lambda z: 1e-9 * z[:, 0] ** 2, 1, 0.5),
        "log ‖z‖²": (lambda z: np.log(squares(z)), 3, 1.5),
        "|z| > 0.67": (lambda z: abs(z[:, 0]) > 0.67, 1, of_shells(1, [0.67**2])),
        "|z| > 3.5": (lambda z: abs(z[:, 0]) > 3.5, 1, of_shells(1, [3.5**2])),
        "‖z‖² > 3": (lambda z: squares(z) > 3, 3, of_shells(3, [3])),
        "‖z‖² < 0.1": (lambda z: squares(z) < 0.1, 3, of_shells(3, [0.1])),
        "floor ‖z‖²": (lambda z: np.floor(squares(z)), 2, of_shells(2, range(1, 50))),
        "relu(z² − 2)": (
            lambda z: (z[:, 0] ** 2 - 2).clip(0),
            1,
            of_shells(1, np.arange(2, 50, 0.01)),
        ),
        "min(‖z‖², 2)": (
            lambda z: squares(z).clip(0, 2),
            3,
            of_shells(3, np.linspace(0.01, 2, 200)),
        ),
        "max |z_k|": (lambda z: abs(z).max(1), 3, of_extreme(3, True)),
        "min |z_k|": (lambda z: abs(z).min(1), 3, of_extreme(3, False)),
        "|z1| + |z2|": (lambda z: abs(z).sum(1), 2, of_extreme(2, True)),
        "cos z": (lambda z: np.cos(z[:, 0]), 1, of_cosine(1)),
        "cos 3z, turned in rank 3": (lambda z: np.cos(3 * z @ TURN[0]), 3, of_cosine(3)),
        "h4(z)": (lambda z: z[:, 0] ** 4 - 6 * z[:, 0] ** 2, 1, of_quartic(3)),
        "(z1² − 1)², in rank 2": (lambda z: (z[:, 0] ** 2 - 1) ** 2, 2, of_quartic(1)),
        "floor(20 |z1|) + tanh(z2 z3)/3": (
            lambda z: np.floor(20 * abs(z[:, 0])) + np.tanh(z[:, 1] * z[:, 2]) / 3,
            3,
            of_shells(1, (np.arange(1, 140) / 20) ** 2),
        ),
        "floor(20 |z1 z2|) + tanh(z3²)/3": (
            lambda z: np.floor(20 * abs(z[:, 0] * z[:, 1])) + np.tanh(z[:, 2] ** 2) / 3,
            3,
            0.5,
        ),
        "z1 + z2 z3": (lambda z: z[:, 0] + z[:, 1] * z[:, 2], 3, 0.0),
        "z1 z2 + z3/10": (lambda z: z[:, 0] * z[:, 1] + z[:, 2] / 10, 3, 0.0),
        "h3(z)": (lambda z: z[:, 0] ** 3 - 3 * z[:, 0], 1, 0.0),
        "sign(z1 z2 z3), turned": (lambda z: np.sign((z @ TURN).prod(1)), 3, math.inf),
        "z² exp(−z²), in rank 2": (lambda z: z[:, 0] ** 2 * np.exp(-(z[:, 0] ** 2)), 2, math.inf),
        "cos 4θ": (lambda z: np.cos(4 * np.arctan2(z[:, 0], z[:, 1])), 2, math.inf),
    }
    return {name: (Link(f, rank), known) for name, (f, rank, known) in plain.items()} | {
        "z², noise 1": (Link(squares, 1, 1.0), 0.6466),
        "‖z‖², noise 0.01": (Link(squares, 2, 0.01), 1.0),
        "‖z‖², noise 5": (Link(squares, 2, 5.0), of_noisy_norm(5.0)),
        "sign(z1 z2), noise 3": (Link(lambda z: np.sign(z.prod(1)), 2, 3.0), of_noisy_parity(3.0)),
        "sign(z1 z2), a fifth flipped": (Link(sampler=flipped, rank=2), PARITY / 0.6**2),
    }
