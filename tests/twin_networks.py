"""Two-layer networks and their theory in plain NumPy, sharing no code with lofistream."""

import numpy as np

SIGMA = {"tanh": np.tanh, "relu": lambda t: np.maximum(t, 0)}
SLOPE = {"tanh": lambda t: 1 - np.tanh(t) ** 2, "relu": lambda t: (t > 0).astype(t.dtype)}


def descend(x, y, w, a, rate, activation, batch, repeats=1, sphere=False, squared=False):
    """Steps on each whole batch in turn. The output that the squared loss sees starts at zero."""
    sigma, slope, start, w = SIGMA[activation], SLOPE[activation], w, w.copy()
    for first in range(0, len(x) - batch + 1, batch):
        rows, labels = x[first : first + batch], y[first : first + batch]
        initial = sigma(rows @ start) if squared else None
        for _ in range(repeats):
            t = rows @ w
            residuals = labels - (sigma(t) - initial) @ a / len(a) ** 0.5 if squared else labels
            move = rows.T @ (residuals[:, None] * slope(t) * (a * (rate / batch)))
            if sphere:
                move -= w * np.einsum("ij,ij->j", w, move)
            w += move
            if sphere:
                w /= np.sqrt(np.einsum("ij,ij->j", w, w))
    return w


def ridge(x, y, w, activation, penalty):
    """The predictor that minimises Σ(y − aᵀz − b)² + penalty·‖a‖² for z = σ(x @ w)/√p."""

    def lift(rows):
        return SIGMA[activation](rows @ w) / w.shape[1] ** 0.5

    z = lift(x)
    mean = z.mean(axis=0)
    z -= mean
    a = np.linalg.solve(z.T @ z + penalty * np.eye(len(mean), dtype=z.dtype), z.T @ (y - y.mean()))
    return lambda rows: (lift(rows) - mean) @ a + y.mean()


def proportional_errors(linear, rest, variance, signal, alpha, gamma, penalty):
    """By integrating over the Marchenko–Pastur law, for a penalty on the mean error of σ(Fx)."""
    angles = (np.arange(4000) + 0.5) * np.pi / 4000
    s = 1 + gamma + 2 * np.sqrt(gamma) * np.cos(angles)
    mass = np.append(2 * np.sin(angles) ** 2 / s / 4000, max(1 - 1 / gamma, 0))
    s = np.append(s, 0)
    w, low, high = linear**2 * s + rest**2, penalty, 1e4
    for _ in range(80):
        kappa = (low + high) / 2
        above = kappa - penalty > gamma / alpha * kappa * mass @ (w / (w + kappa))
        low, high = (low, kappa) if above else (kappa, high)
    fitted = gamma * linear**2 * signal * mass @ (s * (w + 2 * kappa) / (w + kappa) ** 2)
    test = (variance - fitted) / (1 - gamma / alpha * mass @ (w / (w + kappa)) ** 2)
    return test, (penalty / kappa) ** 2 * test
