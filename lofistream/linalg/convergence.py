"""When block Lanczos may stop. Everything here is a short vector on the host."""

from dataclasses import dataclass

import numpy as np

_BLUR = 10  # a Ritz value is trusted to within this many residuals


@dataclass(frozen=True)
class Ritz:
    """Ritz values in ascending order, their residual norms, and their values one step ago."""

    values: np.ndarray
    residuals: np.ndarray
    earlier: np.ndarray

    def gains(self, upper: np.ndarray) -> np.ndarray:
        """How far each value has moved outward, counting from the top where `upper` is true."""
        # By interlacing, the i-th value from either end only ever moves outward.
        unknown = np.full(len(self.values) - len(self.earlier), np.inf)
        rise = self.values - np.concatenate([-unknown, self.earlier])
        fall = np.concatenate([self.earlier, unknown]) - self.values
        return np.where(upper, rise, fall)

    def gaps(self, upper: np.ndarray) -> np.ndarray:
        """The distance to the next value inward."""
        steps = np.diff(self.values)
        return np.where(upper, np.append(np.inf, steps), np.append(steps, np.inf))


@dataclass(frozen=True)
class Verdict:
    resolved: int  # wanted directions that meet the tolerance
    complete: bool  # all do, and no other value could still overtake them
    calm: bool  # those that do not are in the bulk, and gained next to nothing in this step
    cluster: int  # the most wanted values that are equal as far as the residuals can tell


@dataclass(frozen=True)
class Goal:
    """The `rank` leading eigenpairs, by "magnitude", the "largest" algebraic value, or both "ends".

    A direction is resolved when its residual is under `tolerance` times its eigenvalue, or down
    at `rounding` times the operator's norm. With a `patience`, directions in the bulk need not
    be resolved once a step improves them by less than that share.
    """

    rank: int
    order: str
    tolerance: float
    patience: float | None
    rounding: float

    def leading(self, values: np.ndarray) -> np.ndarray:
        """Indexes into the ascending `values`, strongest first."""
        if self.order == "ends":
            index = np.arange(len(values))
            return np.argsort(np.minimum(2 * index + 1, 2 * index[::-1]))
        return np.argsort(self._strength(values), kind="stable")[::-1]

    def noise(self, values: np.ndarray) -> float:
        return self.rounding * float(np.abs(values).max())

    def limits(self, values: np.ndarray) -> np.ndarray:
        """The residual under which each of the Ritz `values` is resolved."""
        return np.maximum(self.tolerance * _scales(values), self.noise(values))

    def judge(self, ritz: Ritz) -> Verdict:
        values, residuals = ritz.values, ritz.residuals
        strength, wanted = self._strength(values), self.leading(values)[: self.rank]
        upper = strength == values
        scale, limit = _scales(values), self.limits(values)
        resolved = residuals <= limit
        if len(wanted) < self.rank:
            return Verdict(int(resolved.sum()), complete=False, calm=False, cluster=0)

        # The next value at either end is watched too, while its residual leaves it a chance.
        rest = np.setdiff1d(np.arange(len(values)), wanted)
        rivals = np.union1d(rest[-1:], rest[:1] if self.order != "largest" else rest[:0])
        bar = strength[wanted[-1]] + limit[wanted[-1]]
        watched = np.union1d(wanted, rivals[strength[rivals] + residuals[rivals] > bar])
        pending = watched[~resolved[watched]]

        calm = False
        if self.patience is not None:
            in_bulk = ritz.gaps(upper) < 2 * residuals
            calm = bool((in_bulk & (ritz.gains(upper) <= self.patience * scale))[pending].all())
        # More copies of an eigenvalue matter only if they would displace a weaker one. Equal values
        # pass for a bulk, so those that are nearly resolved must count too.
        least = np.where(resolved, strength, strength - _BLUR * residuals)
        ahead = np.sort(wanted[least[wanted] > bar])
        cluster = _largest_cluster(values[ahead], residuals[ahead], self.noise(values))
        # Just outside the bulk, values meet long before their residuals fall.
        above = np.sort(wanted[strength[wanted] > bar])
        met = np.searchsorted(values[above], (values + limit)[above]) - np.arange(len(above))
        cluster = max(cluster, int(met.max(initial=0)))
        return Verdict(int(resolved[wanted].sum()), not len(pending), calm, cluster)

    def _strength(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values) if self.order != "largest" else values


def _scales(values: np.ndarray) -> np.ndarray:
    """An operator near a multiple of the identity has residuals that are small beside its
    eigenvalues from the start, so measure from the middle of the spectrum where it is nearer."""
    offset = np.abs(values - np.median(values))
    return np.minimum(np.abs(values), offset + np.median(offset))


def _largest_cluster(values: np.ndarray, residuals: np.ndarray, noise: float) -> int:
    """The longest run of ascending `values` whose spread their residuals could account for."""
    squares = np.append(0, np.cumsum(residuals**2))
    longest = 0
    for first in range(len(values)):
        blur = _BLUR * np.sqrt(squares[first + 1 :] - squares[first]) + noise
        inside = np.flatnonzero(values[first:] - values[first] <= blur)
        longest = max(longest, int(inside[-1]) + 1)
    return longest
