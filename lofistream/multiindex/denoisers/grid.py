"""Any link with a likelihood, on an even grid in the prior's own coordinates."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from lofistream.arrays.device import Array, Device, beside, device_of, namespace, to_device
from lofistream.data.generators.catalogue import ACTIVATIONS
from lofistream.data.generators.link import Link
from lofistream.multiindex.denoisers.curves import rounding
from lofistream.multiindex.denoisers.posterior import (
    LOG_ROOT_TWO_PI,
    NEVER,
    Posterior,
    exponentiated,
    log_normal,
)
from lofistream.multiindex.denoisers.rules import trapezoid


@dataclass(frozen=True)
class _Cube:
    axis: Array  # [count], from −1 to 1
    powers: Array  # [term, node]: a node in [−1, 1]ʳ, 1, its products, and 1 if it is on a face
    halved_squares: Array  # ‖node‖²/2
    waves: Array  # [2, count]: the rule's probes of roughness along one axis


def on_grid(
    link: Link, y: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    xp, rank, rows = namespace(y), link.rank, len(y)
    cube = _cube(rank, count, device_of(y))
    deviations = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(deviations, deviations)
    if link.activation == "tanh" and link.noise and np.linalg.cond(correlation) < 4:
        # On a grid along the axes, each hidden unit is needed only along its own.
        shape = beside(y, np.diag(deviations))
        squares = beside(y, np.linalg.inv(correlation).ravel() / 2) @ cube.powers[rank + 1 : -1]
        log_weights = _of_units(link, y, omega, deviations, cube.axis * reach[:, None])
        log_weights -= reach[:, None] ** 2 * squares + math.log(np.linalg.det(correlation)) / 2
    else:
        shape = beside(y, np.linalg.cholesky(covariance) @ _slant(rank))
        placing = xp.concatenate([shape[:, None] * reach[:, None], omega[:, :, None]], axis=2)
        z = placing.reshape(-1, rank + 1) @ cube.powers[: rank + 1]
        log_weights = _log_likelihood(link, y, z.reshape(rank, -1).T)
        log_weights -= reach[:, None] ** 2 * cube.halved_squares
    peak, weights = exponentiated(log_weights)

    sums = cube.powers @ weights.T
    total, rough = sums[rank], xp.zeros(rows)
    mean = shape @ sums[:rank] * (reach / total)
    square = shape @ sums[rank + 1 : -1].reshape(rank, rank, rows)
    square = shape @ square.transpose(1, 0, 2) * (reach**2 / total)
    for axis in range(rank):  # line by line, since a thin ridge can hide from any one plane wave
        lines = weights.reshape(rows * count**axis, count, -1)
        waves = cube.waves @ (lines if axis < rank - 1 else lines[..., 0].T)
        sizes = xp.sqrt((waves * waves).sum(axis=-2))
        rough = xp.maximum(rough, sizes.reshape(rows, -1).sum(axis=1))
    log_mass = peak + xp.log(total) + rank * (xp.log(2 * reach / (count - 1)) - LOG_ROOT_TWO_PI)
    return Posterior(log_mass, mean, square, xp.stack([rough, sums[-1]]) / total)


def _log_likelihood(link: Link, y: Array, z: Array) -> Array:
    """[row, node], for z [row·node, rank]."""
    xp = namespace(y)
    if link.sampler:
        table = link.log_density(y.repeat(len(z) // len(y)), z).reshape(len(y), -1)
        return xp.maximum(table, NEVER)
    misses = y[:, None] - link(z).reshape(len(y), -1)
    if link.noise:
        return log_normal(misses, link.noise**2)
    return xp.where(abs(misses) <= rounding(y)[:, None], 0.0, NEVER)


def _of_units(link: Link, y: Array, omega: Array, deviations: np.ndarray, axis: Array) -> Array:
    """The same for a two-layer link, where each coordinate is ω + deviation·`axis` [row, count]."""
    misses = y[:, None]
    for k, (a, deviation) in enumerate(zip(link.coefficients, deviations, strict=True)):
        unit = a * ACTIVATIONS[link.activation](omega[k][:, None] + deviation * axis)
        misses = (misses[:, :, None] - unit[:, None]).reshape(len(y), -1)
    return log_normal(misses, link.noise**2)


@cache
def _slant(rank: int) -> np.ndarray:
    """A turned grid meets kinks and jumps at every phase, so that their errors mostly cancel."""
    return np.linalg.qr(np.cos(np.arange(1.0, rank**2 + 1) ** 2).reshape(rank, rank))[0]


@lru_cache(maxsize=8)
def _cube(rank: int, count: int, device: Device) -> _Cube:
    rule = trapezoid(count)
    axis = 2 * rule.nodes - 1
    nodes = np.stack(np.meshgrid(*[axis] * rank, indexing="ij")).reshape(rank, -1)
    products = (nodes[:, None] * nodes).reshape(rank**2, -1)
    powers = np.vstack([nodes, np.ones(count**rank), products, abs(nodes).max(axis=0) == 1])
    cube = _Cube(axis, powers, (nodes**2).sum(axis=0) / 2, rule.probes[:, :2].T.copy())
    return to_device(cube, device)
