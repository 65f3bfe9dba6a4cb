"""Any link with a likelihood, on an even grid in the prior's own coordinates."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lofistream.arrays.device import Array, Device, beside, device_of, namespace, to_device
from lofistream.data.generators.link import Link
from lofistream.multiindex.denoisers.curves import rounding
from lofistream.multiindex.denoisers.posterior import (
    LOG_ROOT_TWO_PI,
    NEVER,
    Posterior,
    log_normal,
    normalized,
)
from lofistream.multiindex.denoisers.rules import trapezoid


@dataclass(frozen=True)
class _Cube:
    nodes: Array  # [rank, node], in [−1, 1]
    halved_squares: Array  # ‖node‖²/2
    rim: Array  # 1 on the cube's faces
    waves: Array  # [count, 2]: the rule's probes of roughness along one axis


def on_grid(
    link: Link, y: Array, omega: Array, covariance: np.ndarray, count: int, reach: Array
) -> Posterior:
    xp, rank, rows = namespace(y), link.rank, len(y)
    cube = _cube(rank, count, device_of(y))
    # A slanted grid meets kinks and jumps at every phase, so that their errors mostly cancel.
    slant = np.linalg.qr(np.cos(np.arange(1.0, rank**2 + 1) ** 2).reshape(rank, rank))[0]
    shape = beside(y, np.linalg.cholesky(covariance) @ slant)
    z = (shape @ cube.nodes)[:, None] * reach[:, None]
    z += omega[:, :, None]
    log_weights = _log_likelihood(link, y, z.reshape(rank, -1).T)
    log_weights -= reach[:, None] ** 2 * cube.halved_squares
    log_mass, weights = normalized(log_weights)

    moved = cube.nodes[:, None] * weights
    mean = shape @ moved.sum(axis=2) * reach
    square = (moved.reshape(rank * rows, -1) @ cube.nodes.T).reshape(rank, rows, rank) @ shape.T
    square = shape @ square.transpose(2, 0, 1) * reach**2
    rough = xp.zeros(rows)
    for axis in range(rank):  # line by line, since a thin ridge can hide from any one plane wave
        lines = xp.moveaxis(weights.reshape(rows, *[count] * rank), axis + 1, -1)
        waves = lines.reshape(rows, -1, count) @ cube.waves
        rough = xp.maximum(rough, xp.hypot(waves[..., 0], waves[..., 1]).sum(axis=1))
    log_mass += rank * (xp.log(2 * reach / (count - 1)) - LOG_ROOT_TWO_PI)
    return Posterior(log_mass, mean, square, xp.stack([rough, weights @ cube.rim]))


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


@lru_cache(maxsize=12)
def _cube(rank: int, count: int, device: Device) -> _Cube:
    rule = trapezoid(count)
    nodes = np.stack(np.meshgrid(*[2 * rule.nodes - 1] * rank, indexing="ij")).reshape(rank, -1)
    rim = (abs(nodes).max(axis=0) == 1).astype(float)
    return to_device(
        _Cube(nodes, (nodes**2).sum(axis=0) / 2, rim, rule.probes[:, :2].copy()), device
    )
