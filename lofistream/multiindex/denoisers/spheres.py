"""y = ‖z‖² + noise·ε, of any rank, by inverting the Laplace transform of y's density.

Tilted by exp(s·‖z‖²), the prior is Gaussian again. The posterior is a mixture of such Gaussians
over complex s, along a hyperbola through the saddle point. Complex numbers are kept as pairs.
"""

import math

import numpy as np

from lofistream.arrays.device import Array, beside, namespace
from lofistream.multiindex.denoisers.posterior import NEVER, Posterior

NODES = 32
_STEP = 0.16
_BEND = math.tan(math.pi / 8)  # halfway to the diagonal, past which Gaussian factors would grow
_HALVINGS = 32


def sphere(y: Array, noise: float, omega: Array, covariance: np.ndarray) -> Posterior:
    xp = namespace(y)
    variances, axes = beside(y, tuple(np.linalg.eigh(covariance)))
    possible = (y >= 0) | (noise > 0)
    y = y if noise else xp.maximum(y, 1e-12)
    v, centres = variances[:, None], axes.T @ omega  # [rank, row]
    saddle = _saddle(y, noise, v, centres**2)
    stretch = 1 / (1 - 2 * saddle * v)
    width = (2 * (v * stretch) ** 2 + 4 * centres**2 * v * stretch**3).sum(axis=0) + noise**2
    width = width[:, None] ** -0.5

    u = (np.arange(NODES) + 0.5) * _STEP
    along = beside(
        y, np.stack([_BEND * (np.cosh(u) - 1), np.sinh(u), _BEND * np.sinh(u), np.cosh(u)])
    )
    real, imaginary = saddle[:, None] + width * along[0], width * along[1]  # s [row, node]
    a, b = 1 - 2 * v[..., None] * real, 2 * v[..., None] * imaginary
    sizes = a * a + b * b
    a, b = a / sizes, b / sizes  # 1/(1 − 2sv), as [rank, row, node]
    shifts = (centres**2 / (2 * v))[..., None]
    level = (shifts * (a - 1) - xp.log(sizes) / 4).sum(axis=0) - y[:, None] * real
    level += noise**2 / 2 * (real**2 - imaginary**2)
    angle = (shifts * b + xp.arctan2(b, a) / 2).sum(axis=0)
    angle += (noise**2 * real - y[:, None]) * imaginary
    size = xp.exp(xp.maximum(level - level[:, :1], -200))
    cosine, sine = size * xp.cos(angle), size * xp.sin(angle)
    # Times ds/(i·du). The lower half of the path adds the conjugates, so only real parts count.
    p, q = cosine * along[3] + sine * along[2], sine * along[3] - cosine * along[2]
    total = p.sum(axis=1)
    p, q = p / total[:, None], q / total[:, None]

    a -= 1  # a tilted mean is ω/(1 − 2sv), so its offset is ω·(a + ib)
    weighted = p * a - q * b, p * b + q * a
    moved = weighted[0].sum(axis=2)
    square = xp.einsum("irn,jrn->ijr", weighted[0], a) - xp.einsum("irn,jrn->ijr", weighted[1], b)
    square *= centres[:, None] * centres
    square += xp.eye(len(v))[..., None] * (v * (1 + moved))
    log_mass = level[:, 0] + xp.log(total * width[:, 0] * _STEP / math.pi)
    square = axes @ (axes @ square).transpose(1, 0, 2)
    return Posterior.exact(xp.where(possible, log_mass, NEVER), axes @ (centres * moved), square)


def _saddle(y: Array, noise: float, v: Array, squares: Array) -> Array:
    """The tilt under which y is the mean label, by bisection on log(1 − 2s·max v)."""
    xp, place = namespace(y), 0 * y
    for halving in range(_HALVINGS):
        s = -xp.expm1(place) / (2 * v[-1])
        stretch = 1 / (1 - 2 * s * v)
        mean = (stretch * (v + squares * stretch)).sum(axis=0) + noise**2 * s
        place += xp.sign(mean - y) * 2.0 ** (4 - halving)
    return s
