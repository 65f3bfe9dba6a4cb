"""What the rows do on average to a neuron of length 1, as functions of its cosines m = Uᵀw."""

import math
from collections.abc import Callable

import numpy as np

from lofistream.data.generators.link import Link
from lofistream.multiindex.theory.activation import Activation, series
from lofistream.multiindex.theory.hermite import hermite_coefficients
from lofistream.multiindex.theory.nodes import check_rank, joint_nodes, wide_points

_DEGREES = {1: 12, 2: 8, 3: 6, 4: 5}  # kept of the Hermite series, by the link's rank
_NEGLIGIBLE = 2e-3  # of a coefficient, beside the label's size: the error of its quadrature
_POINTS, _COSINES = 2**14, 65


class Forces:
    """What a batch does to a unit neuron. E[y σ′(t) x] = U·pull + w·swell, for t = wᵀx.

    Each is a polynomial in m [neuron, coordinate], as E[h_J(z) h_k(t)] = √(k!/J!)·m^J at |J| = k.
    """

    def __init__(self, link: Link, sigma: Activation, center: bool) -> None:
        check_rank(link, max(_DEGREES), "the theory of gradient steps")
        degree, nodes = _DEGREES[link.rank], joint_nodes(link)
        mean = float(nodes.weights @ nodes.y) * center
        power = nodes.weights * (nodes.y - mean) ** 2
        b = sigma.coefficients(degree + 2)
        label = hermite_coefficients(link, degree, lambda y: y - mean)
        label = {j: c for j, c in label.items() if abs(c) > _NEGLIGIBLE * math.sqrt(power.sum())}
        loss, k = _terms(label, b), np.arange(degree + 1)
        lowered = (
            {(*j[:i], j[i] - 1, *j[i + 1 :]): c * j[i] for j, c in loss.items() if j[i]}
            for i in range(link.rank)
        )
        self._pulls = list(map(_polynomial, lowered))
        self.swell = _polynomial(_terms(label, np.sqrt((k + 1) * (k + 2)) * b[2:]))
        squares = hermite_coefficients(link, degree, lambda y: (y - mean) ** 2)
        self._noise = _polynomial(_terms(squares, series(lambda t: sigma.slope(t) ** 2, degree)))
        self.steepness = sum(abs(c) * sum(j) for j, c in loss.items())
        # The root of one row's covariance along U, where m is small enough for that to matter.
        self.jolt = np.linalg.cholesky((nodes.z.T * power) @ nodes.z * sigma.slope_power).T

    def pull(self, m: np.ndarray) -> np.ndarray:
        return np.stack([pull(m) for pull in self._pulls], axis=1)

    def noise(self, m: np.ndarray) -> np.ndarray:
        """E[y² σ′(t)²]."""
        return self._noise(m).clip(0)


class RepeatedForces:
    """The same for all the steps on one row together, for a link of rank 1.

    Each step moves the row's own t by kick·y·σ′(t), where kick = rate·a·d. So the later ones see a
    non-linear function of the label, which can have a lower degree than the label itself.
    """

    def __init__(
        self, link: Link, sigma: Activation, center: bool, kick: float, repeats: int
    ) -> None:
        check_rank(link, 1, "the theory of repeated rows")
        points, weights = wide_points(_POINTS, 3)
        z, across = points[:, 0], points[:, 1]
        y = link.labels(points[:, :1], points[:, 2])
        y = y - (weights @ y) * center
        self._grid, pulls, noises = np.sin(np.linspace(-1.55, 1.55, _COSINES)), [], []
        for m in self._grid:
            side = math.sqrt(1 - m * m)
            t, total = m * z + side * across, 0 * z
            for _ in range(repeats):
                total = total + y * sigma.slope(t + kick * total)
            pulls.append((weights * total) @ (side * z - m * across) / side)
            noises.append(weights @ total**2)
            if len(pulls) == _COSINES // 2 + 1:  # at m = 0
                self.jolt = np.sqrt([[weights @ (total * z) ** 2]])
        self._pulls, self._noises = np.array(pulls), np.array(noises)
        self.steepness = float(np.abs(self._pulls).max())

    def pull(self, m: np.ndarray) -> np.ndarray:
        return np.interp(m, self._grid, self._pulls)

    def noise(self, m: np.ndarray) -> np.ndarray:
        return np.interp(m[:, 0], self._grid, self._noises)


def _terms(
    coefficients: dict[tuple[int, ...], float], of_t: np.ndarray
) -> dict[tuple[int, ...], float]:
    """E[g(z) s(t)] by the powers of m, from the Hermite coefficients of g and of s."""
    terms = {
        j: c * of_t[sum(j)] * math.sqrt(math.factorial(sum(j)) / math.prod(map(math.factorial, j)))
        for j, c in coefficients.items()
    }
    return {j: c for j, c in terms.items() if abs(c) > 1e-9}


def _polynomial(terms: dict[tuple[int, ...], float]) -> Callable[[np.ndarray], np.ndarray]:
    powers, weights = np.array(list(terms)), np.array(list(terms.values()))

    def evaluate(m: np.ndarray) -> np.ndarray:
        if not terms:
            return np.zeros(len(m))
        table = np.ones((powers.max() + 1, *m.T.shape))  # [power, coordinate, neuron]
        for power in range(1, len(table)):
            table[power] = table[power - 1] * m.T
        return weights @ table[powers, np.arange(m.shape[1])].prod(axis=1)

    return evaluate
