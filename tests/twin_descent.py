"""Gradient descent in plain NumPy, on a dense network, with slopes by a complex step."""

import numpy as np

ACTIVATIONS = {
    "identity": lambda t: t,
    "relu": lambda t: t * (t.real > 0),
    "tanh": np.tanh,
    "softplus": lambda t: np.log((1 + np.exp(t)) / 2),
}


def gradient(layers, x, y, loss="squared"):
    """`layers` are [matrix, bias or None, activation, gain]. Returns the mean loss too."""
    inputs, slopes = [], []
    for matrix, bias, name, gain in layers:
        inputs.append(x)
        z = gain * ACTIVATIONS[name](x @ matrix + (0 if bias is None else bias) + 1e-30j)
        x = z.real
        slopes.append(z.imag * 1e30)
    value, signal = {
        "squared": lambda: ((x - y) ** 2 / 2, x - y),
        "correlation": lambda: (-x * y, -y),
        "logistic": lambda: (np.log1p(np.exp(-y * x)), -y / (1 + np.exp(y * x))),
    }[loss]()
    gradients = []
    for (matrix, *_), z, slope in zip(layers[::-1], inputs[::-1], slopes[::-1], strict=True):
        signal = signal * slope
        gradients.insert(0, (z.T @ signal / len(z), signal.mean(axis=0)))
        signal = signal @ matrix.T
    return value.sum() / len(y), gradients


def descend(layers, batches, rates, loss, frozen=(), momentum=0, decay=0, sphere=False):
    """One step for each (x, y) in `batches`. Returns the layers and each step's loss."""
    layers, losses = [list(layer) for layer in layers], []
    trained = [i for i in range(len(layers)) if i not in frozen]
    spherical = [i for i in trained if sphere and i < len(layers) - 1]
    velocities = {(i, part): 0 for i in trained for part in (0, 1) if layers[i][part] is not None}
    for i in spherical:
        layers[i][0] = layers[i][0] / np.linalg.norm(layers[i][0], axis=0)
    for (x, y), rate in zip(batches, rates, strict=True):
        value, gradients = gradient(layers, x, y, loss)
        losses.append(value)
        for i, part in velocities:
            w, g = layers[i][part], gradients[i][part]
            if part == 0:
                g = g - (g * w).sum(axis=0) * w if i in spherical else g + decay * w
            velocities[i, part] = momentum * velocities[i, part] - rate * g
            w = w + velocities[i, part]
            layers[i][part] = w / np.linalg.norm(w, axis=0) if not part and i in spherical else w
    return layers, np.array(losses)


def named_forward(weights, x, activations):
    """The scores of `Model.weights()`, by way of sliding windows."""
    x = (x - weights["input.mean"]) * weights["input.gain"]
    for index, kind in enumerate(weights["steps"]):
        own = {k.split(".")[1]: v for k, v in weights.items() if k.startswith(f"{index}.")}
        axes = tuple(range(1, x.ndim - 1))
        if kind == "normalize":
            x = x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-8)
        elif kind in ("max", "mean"):
            windows = _windows(x, own["window"], own["window"], axes)
            x = getattr(np, kind)(windows, axis=tuple(range(x.ndim, windows.ndim)))
        else:
            if kind == "conv":
                x = np.pad(x, [(0, 0), *own["padding"], (0, 0)])
                x = _windows(x, own["weight"].shape[2:], own["stride"], axes)
            rows = x.reshape(*x.shape[: 1 + len(axes) * (kind == "conv")], -1)
            h = rows @ own["weight"].reshape(len(own["bias"]), -1).T + own["bias"]
            x = own["gain"] * activations[str(own["activation"])](h)
    return x


def _windows(x, sizes, strides, axes):
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(sizes), axes)
    return windows[:, *(slice(None, None, stride) for stride in strides)]
