"""The Bayes-optimal denoiser g_out, for whole tiles of rows on either device."""

import warnings
from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, Device, beside, namespace, to_host
from lofistream.arrays.tile import even_ranges
from lofistream.data.generators.link import Link, as_link
from lofistream.errors import InputError, LofiWarning
from lofistream.multiindex.denoisers.methods import method_for
from lofistream.multiindex.denoisers.posterior import NEVER
from lofistream.multiindex.theory.nodes import normal_points

_USERS_WORK = 6000  # float32 operations for a row, as a guess
_UNRESOLVED = 0.6  # a roughness at which the nodes are about as far apart as the likelihood is wide
_PREDICTION_POINTS = 1024


@dataclass(frozen=True)
class Denoised:
    g: Array  # [row, rank]
    jacobian: Array  # [row, rank, rank]
    log_evidence: Array  # [row]; NaN from the user's own denoiser


def denoise(link: Link | str, y: Array, omega: Array, covariance: Array) -> Denoised:
    """g = ∇ log Z and ∂g = ∇g, in ω, for Z = ∫ N(z; ω, V) P(y | z) dz.

    y is [row], `omega` is [row, rank] and `covariance` is the V of all rows. The results are
    float64, on the device of y.
    """
    link = as_link(link)
    y, omega, covariance = _checked(link, y, omega, covariance)
    if link.denoiser:
        return _users_own(link, y, omega, covariance)
    xp = namespace(y)
    posterior = method_for(link).posterior(y, xp.ascontiguousarray(omega.T), covariance)
    if not (possible := posterior.log_mass > NEVER / 2).all():
        raise InputError(
            f"The link {link.name!r} cannot give the label {float(y[possible.argmin()]):g}. "
            "Check the link, or assume some noise."
        )
    if int((posterior.doubts[0] > _UNRESOLVED).sum()) > max(len(y) // 10, 3):
        warnings.warn(
            f"The likelihood of {link.name!r} is too sharp for the denoiser's finest grid, so g is "
            "only approximate. Assume more noise.",
            LofiWarning,
            stacklevel=2,
        )
    precision = beside(y, np.linalg.inv(covariance))
    g = precision @ posterior.mean
    curvature = precision @ (precision @ posterior.square).transpose(1, 0, 2)
    jacobian = curvature - g[:, None] * g - precision[..., None]
    return Denoised(g.T, jacobian.transpose(2, 0, 1), posterior.log_mass)


def denoiser_cost(link: Link | str, device: Device = "cpu") -> Cost:
    """For each row. A link that has no denoiser is refused here."""
    link = as_link(link)
    method = None if link.denoiser else method_for(link)
    nodes, held = (method.nodes, method.ladder.most_held(device)) if method else (4, 0)
    values = link.rank * (link.rank + 1)  # of a posterior
    return Cost(
        operations=30 * nodes,
        work=method.node_work * nodes if method else _USERS_WORK,
        scratch=8 * (6 * values + 12),
        accumulator=8 * held * (min(values, 20) + 16),
    )


def best_prediction(link: Link | str, omega: Array, covariance: Array) -> Array:
    """The mean label of z ~ N(ω, V), for each row of `omega`, to about 1% of its deviation."""
    link, xp = as_link(link), namespace(omega)
    omega, covariance = _prior(link, xp.asarray(omega), covariance)
    values, axes = np.linalg.eigh(covariance)
    points = normal_points(_PREDICTION_POINTS // 2, link.rank + 1)
    points = np.concatenate([points, -points])
    # With their second moments made exact, the points get every cubic link right.
    points = points @ np.linalg.inv(np.linalg.cholesky(points.T @ points / len(points))).T
    offsets = beside(omega, (axes * np.sqrt(values.clip(0))) @ points[:, :-1].T)
    extra, means = beside(omega, points[:, -1].copy()), xp.empty(len(omega))
    for low, high in even_ranges(len(omega), 64):
        z = (omega[low:high].T[:, :, None] + offsets[:, None]).reshape(link.rank, -1).T
        labels = link.labels(z, xp.tile(extra, high - low)) if link.sampler else link(z)
        means[low:high] = labels.reshape(high - low, -1).mean(axis=1)
    return means


def _prior(link: Link, omega: Array, covariance: Array) -> tuple[Array, np.ndarray]:
    rank, covariance = link.rank, np.atleast_2d(np.asarray(to_host(covariance), np.float64))
    if omega.shape[1:] != (rank,) or covariance.shape != (rank, rank):
        raise InputError(
            f"The link {link.name!r} takes omega [row, {rank}] and a {rank}×{rank} covariance, "
            f"but got the shapes {omega.shape} and {covariance.shape}."
        )
    if not (namespace(omega).isfinite(omega).all() and np.isfinite(covariance).all()):
        raise InputError("omega or the covariance has NaN or infinity. Give finite ones.")
    return omega.astype(np.float64, copy=False), (covariance + covariance.T) / 2


def _checked(link: Link, y: Array, omega: Array, covariance: Array) -> tuple[Array, Array, Array]:
    xp = namespace(y)
    y = xp.asarray(y).astype(np.float64, copy=False)
    omega, covariance = _prior(link, xp.asarray(omega), covariance)
    if y.shape != omega.shape[:1] or not xp.isfinite(y).all():
        raise InputError("The denoiser needs one label for each row of omega, and no NaN.")
    if np.linalg.eigvalsh(covariance)[0] <= 0:
        raise InputError(
            "The denoiser needs a positive definite covariance. Floor its eigenvalues."
        )
    return y, omega, covariance


def _users_own(link: Link, y: Array, omega: Array, covariance: np.ndarray) -> Denoised:
    returned = link.denoiser.unchecked(*to_host((y, omega)), covariance)
    shapes = [omega.shape, (*omega.shape, link.rank)]
    parts = [np.asarray(part, float) for part in returned] if isinstance(returned, tuple) else []
    if [part.shape for part in parts] != shapes or not all(np.isfinite(p).all() for p in parts):
        raise InputError(
            f"The denoiser {link.denoiser.reference!r} must return (g, ∂g), both finite, of shapes "
            f"{shapes[0]} and {shapes[1]}."
        )
    return Denoised(*beside(y, (*parts, np.full(len(y), np.nan))))
