"""Convolutional networks by explicit loops over positions, and the dense twin's filter."""

import numpy as np
import twin


def each_axis(value, x):
    return np.broadcast_to(value, x.ndim - 2)


def windows(x, size, stride, reduce):
    """`reduce` of each whole window [row, *size, channel] of x [row, *position, channel]."""
    size, stride = each_axis(size, x), each_axis(stride, x)
    counts = (x.shape[1:-1] - size) // stride + 1
    found = [
        reduce(x[:, *map(slice, place * stride, place * stride + size)])
        for place in map(np.array, np.ndindex(*counts))
    ]
    return np.stack(found, axis=1).reshape(len(x), *counts, -1)


def patches(x, size=3, stride=1, padding="same"):
    if padding == "same":
        sides, stride = np.array(x.shape[1:-1]), each_axis(stride, x)
        missing = np.maximum((-(-sides // stride) - 1) * stride + size - sides, 0)
        x = np.pad(x, [(0, 0), *((m // 2, m - m // 2) for m in missing), (0, 0)])
    return windows(x, size, stride, lambda window: window.reshape(len(x), -1))


def pool(x, size, kind):
    axes = tuple(range(1, x.ndim - 1))
    return windows(x, size, size, lambda window: getattr(np, kind)(window, axis=axes))


def normalize(x):
    return x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-8)


def basis_of(z, labels, layer):
    """Each position is a row with its image's label; `labels` are [row, label]."""
    rows = z.reshape(-1, z.shape[-1])
    labels = np.repeat(labels, len(rows) // len(labels), axis=0)
    if labels.shape[1] == 1:
        keys = {key: layer[key] for key in ("linear", "deflate") if key in layer}
        return twin.filter_basis(rows, labels[:, 0] - labels.mean(), layer["rank"], **keys)
    linear, values, vectors = twin.vector_filter(rows, labels, layer["rank"])
    linear *= np.sign(linear[abs(linear).argmax(0), np.arange(linear.shape[1])])
    basis, triangle = np.linalg.qr(np.column_stack([linear, vectors]))
    return values, basis * np.sign(np.diag(triangle))


def network(x, targets, x_test, layers, lift_seeds):
    """On standardised channels: each layer's eigenvalues and output, and the test rows' scores."""
    n, channels = len(x), x.reshape(-1, x.shape[-1])
    z = (np.concatenate([x, x_test]) - channels.mean(0)) / channels.std(0)
    eigenvalues, outputs = [], []
    for layer, seed in zip(layers, lift_seeds, strict=True):
        values, get, conv = None, layer.get, layer.get("lift") == "conv"
        if get("flatten"):
            z = z.reshape(len(z), -1)
        if "rank" in layer:
            values, basis = basis_of(z[:n], targets, layer)
            z = z @ basis
        if "filter_pool" in layer:
            z = pool(z, layer["filter_pool"], get("filter_pooling", "max"))
        z = normalize(z) if get("normalize") else z
        z = twin.whitener(z[:n].reshape(-1, z.shape[-1]), get("whiten", "none"))(z)
        if width := get("width"):
            square, channels = (z[:n] ** 2).sum(-1).mean(), z.shape[-1]
            if conv:
                z = patches(z, get("kernel_size", 3), get("stride", 1), get("padding", "same"))
            else:
                z = z.reshape(len(z), -1)
            name, rng = get("activation", "relu"), np.random.default_rng(seed)
            scale = np.sqrt(square * z.shape[-1] / channels)
            scale = 1 if conv and name == "relu" and not get("bias") else scale
            lift = rng.standard_normal((z.shape[-1], width), np.float32).astype(float)
            bias = get("bias", 0) * rng.standard_normal(width)
            z = twin.ACTIVATIONS[name](z @ lift / scale + bias) / np.sqrt(width)
            z = pool(z, layer["pool"], get("pooling", "max")) if "pool" in layer else z
        eigenvalues.append(values)
        outputs.append(z[n:])
    z = z.reshape(len(z), -1)
    return eigenvalues, outputs, twin.ridge(z[:n], targets, 0.01)[0](z[n:])
