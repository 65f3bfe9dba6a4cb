"""Plain float64 NumPy versions of what lofistream computes. They share no code with it."""

import itertools

import numpy as np
from scipy import special

ACTIVATIONS = {
    "relu": lambda t: np.maximum(t, 0),
    "relu01": lambda t: np.maximum(t, 0) - t / 2 - 1 / np.sqrt(2 * np.pi),
    "tanh": np.tanh,
    "erf": special.erf,
    "sigmoid": lambda t: 1 / (1 + np.exp(-t)),
    "gelu": lambda t: t * (1 + special.erf(t / np.sqrt(2))) / 2,
    "step": lambda t: (t > 0) * 1.0,
    "square": np.square,
    "identity": lambda t: t,
    "sine": lambda t: np.sqrt(2) * np.sin(np.sqrt(2) * t + np.pi / 4),
    "softplus": lambda t: np.logaddexp(t, 0) - np.log(2),
    "hermite2": lambda t: special.eval_hermitenorm(2, t) / np.sqrt(2),
    "hermite3": lambda t: special.eval_hermitenorm(3, t) / np.sqrt(6),
    "hermite4": lambda t: special.eval_hermitenorm(4, t) / np.sqrt(24),
}


def moments(x, y):
    x, y = np.asarray(x, float).reshape(len(x), -1), np.asarray(y, float)
    return y @ x / len(x), (x.T * y) @ x / len(x)


def top_pairs(matrix, rank, order="magnitude"):
    values, vectors = np.linalg.eigh(matrix)
    chosen = np.argsort(-abs(values) if order == "magnitude" else -values)[:rank]
    vectors = vectors[:, chosen]
    return values[chosen], vectors * np.sign(vectors[abs(vectors).argmax(0), np.arange(rank)])


def overlap(first, second):
    """Of two orthonormal bases: 1 if the second lies in the span of the first."""
    return np.linalg.norm(np.asarray(first).T @ np.asarray(second)) ** 2 / np.shape(second)[1]


def filter_basis(z, w, rank, linear=True, deflate=False, order="magnitude"):
    u, matrix = moments(z, w)
    u /= np.linalg.norm(u)
    if deflate:
        away = np.eye(len(u)) - np.outer(u, u)
        matrix = away @ matrix @ away
    values, vectors = top_pairs(matrix, rank, order)
    basis, triangle = np.linalg.qr(np.column_stack([u, vectors]) if linear else vectors)
    return values, basis * np.sign(np.diag(triangle))


def vector_filter(z, labels, rank, center=True, deflate=False):
    """For labels [row, label]: the first-order span, and the top roots and vectors of Σ C_a²."""
    left, sizes, _ = np.linalg.svd(labels - center * labels.mean(0), full_matrices=False)
    white = left[:, sizes > 1e-9 * sizes[0]] * np.sqrt(len(z))
    linear = np.linalg.svd(white.T @ z, full_matrices=False)[2].T
    away = np.eye(z.shape[1]) - deflate * linear @ linear.T
    matrices = [away @ moments(z, w)[1] @ away for w in white.T]
    values, vectors = top_pairs(sum(matrix @ matrix for matrix in matrices), rank)
    return linear, np.sqrt(values), vectors


def whitener(g, mode):
    mean, covariance = g.mean(0), np.atleast_2d(np.cov(g.T, bias=True))
    values, vectors = np.linalg.eigh(covariance)
    return {
        "none": lambda a: a,
        "std": lambda a: a / g.std(0),
        "rms": lambda a: a / np.sqrt((g**2).mean(0)),
        "centred": lambda a: (a - mean) / g.std(0),
        "full": lambda a: (a - mean) @ (vectors / np.sqrt(values)) @ vectors.T,
    }[mode]


def gcv_curve(z, targets, penalties):
    z, targets = z - z.mean(0), (targets - targets.mean(0)).reshape(len(z), -1)
    left, singular, _ = np.linalg.svd(z, full_matrices=False)
    n, projected, scores = len(z), left.T @ targets, []
    for alpha in penalties:
        shrink = singular**2 / (singular**2 + alpha)
        residual = ((targets - left @ (shrink[:, None] * projected)) ** 2).sum()
        allowed = n - shrink.sum() >= max(1, 0.05 * n)
        scores.append(n * residual / (n - shrink.sum()) ** 2 if allowed else np.inf)
    return np.array(scores)


def ridge(z, targets, penalty=None):
    """A predictor, and its penalty: the given one, or the best of the default grid."""
    centred = z - z.mean(0)
    if penalty is None:
        grid = np.logspace(-6, 6, 50) * (centred**2).sum() / len(z)
        penalty = grid[gcv_curve(z, targets, grid).argmin()]
    gram = centred.T @ centred + penalty * np.eye(z.shape[1])
    coefficients = np.linalg.solve(gram, centred.T @ (targets - targets.mean(0)))
    return lambda a: (a - z.mean(0)) @ coefficients + targets.mean(0), penalty


def softmax_objective(z, classes, coefficients, intercept, penalty):
    """Σ −log P(class) + ½α‖a‖². A single score is the log odds of class 1."""
    scores = z @ coefficients + intercept
    scores = np.column_stack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    surprise = -special.log_softmax(scores, axis=1)[np.arange(len(z)), classes]
    return surprise.sum() + penalty * (coefficients**2).sum() / 2


def network(x, y, x_test, layers, lift_seeds):
    """Regression on standardised columns: each layer's eigenvalues and output, and predictions."""
    z, z_test = ((a - x.mean(0)) / x.std(0) for a in (x, x_test))
    eigenvalues, outputs = [], []
    for layer, seed in zip(layers, lift_seeds, strict=True):
        values = None
        if "rank" in layer:
            w = y if layer.get("weights") == "raw" else np.tanh((y - y.mean()) / y.std())
            w = w - w.mean() * layer.get("center", True)
            keys = {key: layer[key] for key in ("linear", "deflate", "order") if key in layer}
            values, basis = filter_basis(z, w, layer["rank"], **keys)
            z, z_test = z @ basis, z_test @ basis
        z, z_test = map(whitener(z, layer.get("whiten", "none")), (z, z_test))
        if width := layer.get("width"):
            rng = np.random.default_rng(seed)
            lift = rng.standard_normal((z.shape[1], width), np.float32).astype(float)
            if layer.get("rows") == "sphere":
                lift *= np.sqrt(z.shape[1]) / np.linalg.norm(lift, axis=0)
            bias = layer.get("bias", 0) * rng.standard_normal(width)
            lift /= np.sqrt((z**2).sum(1).mean())
            activation = ACTIVATIONS[layer.get("activation", "relu")]
            z, z_test = (activation(a @ lift + bias) / np.sqrt(width) for a in (z, z_test))
        eigenvalues.append(values)
        outputs.append(z_test)
    return eigenvalues, outputs, ridge(z, y)[0](z_test)


def hermite(x, degree):
    """Products of sorted inputs, ordered by their last input first."""
    x, columns = np.asarray(x, float), []
    tuples = itertools.combinations_with_replacement(range(x.shape[1]), degree)
    for inputs in sorted(tuples, key=lambda t: t[::-1]):
        column = np.ones(len(x))
        for j in set(inputs):
            power = inputs.count(j)
            column *= special.eval_hermitenorm(power, x[:, j]) / np.sqrt(special.factorial(power))
        columns.append(column)
    return np.column_stack(columns)


def canonical_overlap(found, true):
    found, true = (np.linalg.qr(a - a.mean(0))[0] for a in (found.astype(float), true))
    return overlap(found, true)


def kernel(g, other, activation):
    """E σ(rᵀg) σ(rᵀg′) in the textbook's forms, or else by quadrature in two dimensions."""
    q, q2, s = (g**2).sum(1)[:, None], (other**2).sum(1), g @ other.T
    cos = (s / np.sqrt(q * q2).clip(1e-300)).clip(-1, 1)
    angle = np.arccos(cos)
    if activation == "relu":
        return np.sqrt(q * q2) * (np.sin(angle) + (np.pi - angle) * cos) / (2 * np.pi)
    if activation == "sine":
        return np.exp(2 * s - q - q2)
    nodes, weights = special.roots_hermitenorm(60)
    first, second = np.meshgrid(nodes, nodes)
    mixed = cos[..., None, None] * first + np.sin(angle)[..., None, None] * second
    activate = ACTIVATIONS[activation]
    values = activate(np.sqrt(q)[..., None, None] * first)
    values = values * activate(np.sqrt(q2)[:, None, None] * mixed)
    return values @ weights @ weights / (2 * np.pi)


def dual_filter(gram, w, rank):
    """The eigenvalues of G^½ diag(w) G^½/n, and the coefficients α of their features."""
    values, vectors = np.linalg.eigh(gram)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    values, betas = top_pairs((root * w) @ root / len(w), rank)
    return values, w[:, None] * (root @ betas) / (len(w) * values)


def kernel_ridge(gram, y, penalty):
    """Coefficients, and an intercept that is not penalised."""
    ones = np.ones((len(y), 1))
    system = np.block([[gram + penalty * np.eye(len(y)), ones], [ones.T, 0]])
    solution = np.linalg.solve(system, np.append(y, 0))
    return solution[:-1], solution[-1]


def swap_round(x, w, bases, lifts, coefficients, count, step, entries):
    """One round of backward correction of ReLU layers z′ = relu(z @ basis @ lift)/√p, where a lift
    is R/c. `entries` are the new rows of R below each boundary. Gives each V R/c, as it ends."""
    z, g = [x], []
    for basis, lift in zip(bases, lifts, strict=True):
        g.append(z[-1] @ basis)
        z.append(np.maximum(g[-1] @ lift, 0) / np.sqrt(lift.shape[1]))
    signal, deltas, importance = w @ coefficients.T, {}, {}
    for i in reversed(range(len(bases))):
        deltas[i] = signal * (z[i + 1] > 0) / np.sqrt(lifts[i].shape[1])
        importance[i] = ((g[i] * (deltas[i] @ lifts[i].T)) ** 2).mean(0)
        signal = deltas[i] @ (bases[i] @ lifts[i]).T
    sizes = [np.sqrt((each**2).mean(0)) for each in g]
    scales, bases, lifts = [np.linalg.norm(s) for s in sizes], list(bases), list(lifts)

    def swap(i, inputs, vectors, rows):
        gone = np.argsort(importance[i])[:count]
        importance[i][gone], bases[i], lifts[i] = np.inf, bases[i].copy(), lifts[i].copy()
        sizes[i][gone] = size = step * sizes[i][np.isfinite(importance[i])].mean()
        bases[i][:, gone] = size * vectors / np.sqrt(((inputs @ vectors) ** 2).mean(0))
        lifts[i][gone] = rows / scales[i]

    for i in reversed(range(len(bases) - 1)):
        gradient = deltas[i + 1].T @ z[i]
        right = top_pairs(gradient.T @ gradient, count)[1]
        left = gradient @ right / np.linalg.norm(gradient @ right, axis=0)
        swap(i, z[i], right, entries[i])
        reread = np.maximum(z[i] @ bases[i] @ lifts[i], 0) / np.sqrt(lifts[i].shape[1])
        swap(i + 1, reread, reread.T @ deltas[i + 1] @ left, np.sqrt(len(left)) * left.T)
    changes = [old / np.linalg.norm(new) for old, new in zip(scales, sizes, strict=True)]
    return [v @ r * change for v, r, change in zip(bases, lifts, changes, strict=True)]
