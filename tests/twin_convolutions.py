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


def through(z, layer, basis, matrix, gain, nudge=0):
    """A filter and a lift without bias: the pre-activations, plus `nudge`, and the output."""
    get = layer.get
    g = (z.reshape(len(z), -1) if get("flatten") else z) @ basis
    g = pool(g, layer["filter_pool"], "max") if "filter_pool" in layer else g
    g = normalize(g) if get("normalize") else g
    if get("lift") == "conv":
        h = patches(g, get("kernel_size", 3), get("stride", 1)) @ matrix + nudge
    else:
        h = g.reshape(len(g), -1) @ matrix + nudge
    z = gain * twin.ACTIVATIONS[get("activation", "relu")](h)
    return h, pool(z, layer["pool"], get("pooling", "max")) if "pool" in layer else z


def centre_tap(layer):
    size = layer.get("kernel_size", 3)
    return (size + 1) * ((size - 1) // 2)


def read(z, layer):
    """What a paired column sees of a layer's input, at each position of its pre-activations."""
    if layer.get("lift") != "conv":
        return z.reshape(len(z), -1) if layer.get("flatten") else z.mean((1, 2))
    z = pool(z, layer.get("filter_pool", 1), "mean")
    taps = patches(z, layer.get("kernel_size", 3), layer.get("stride", 1))
    return taps.reshape(*taps.shape[:-1], -1, z.shape[-1])[..., centre_tap(layer), :]


def swap_round(x, w, layers, weights, coefficients, step, rngs, lowest):
    """One round of correction that swaps a column at a time, with every gradient a finite
    difference. `weights` are each layer's [V, lift's matrix, gain, c], and are changed."""

    def score(index, z, basis, nudge=0):
        z = through(z, layers[index], basis, *weights[index][1:3], nudge)[1]
        for layer, own in zip(layers[index + 1 :], weights[index + 1 :], strict=True):
            z = through(z, layer, *own[:3])[1]
        return (z.reshape(len(z), -1) @ coefficients * w).sum(1) / 2e-6

    def rows(z):
        return z.reshape(-1, z.shape[-1])

    def size(z, basis):
        return np.sqrt(((z.reshape(-1, len(basis)) @ basis) ** 2).mean(0))

    inputs, deltas, importance, sizes = [x], [], [], []
    for i, (layer, (basis, *lift, _)) in enumerate(zip(layers, weights, strict=True)):
        z = inputs[i]
        h, output = through(z, layer, basis, *lift)
        nudges = 1e-6 * np.eye(h[0].size).reshape(-1, *h.shape[1:])
        slopes = [score(i, z, basis, n) - score(i, z, basis, -n) for n in nudges]
        deltas.append(np.transpose(slopes).reshape(-1, h.shape[-1]))
        changes = basis * 1e-6 * np.eye(basis.shape[1])[:, None]
        effects = [score(i, z, basis + c) - score(i, z, basis - c) for c in changes]
        importance.append(np.square(effects).mean(1))
        sizes.append(size(z, basis))
        inputs.append(output)
    norms = [np.linalg.norm(each) for each in sizes]

    def swap(i, z, vector, entries):
        (basis, matrix, gain, scale), gone = weights[i], importance[i].argmin()
        importance[i][gone] = np.inf
        sizes[i][gone] = step * sizes[i][np.isfinite(importance[i])].mean()
        basis[:, gone] = sizes[i][gone] * vector / size(z, vector)
        matrix[gone :: basis.shape[1]] = entries / (scale * gain * np.sqrt(matrix.shape[1]))

    for i in reversed(range(lowest, len(layers))):
        upper, z = layers[i], inputs[max(i - 1, 0)]
        if i and upper.get("lift") == "conv":
            seen = read(pool(read(z, layers[i - 1]), layers[i - 1].get("pool", 1), "mean"), upper)
        else:
            seen = z.mean((1, 2)) if i else read(z, upper)
        gradient = deltas[i].T @ rows(seen)
        right = twin.top_pairs(gradient.T @ gradient, 1)[1][:, 0]
        left = gradient @ right / np.linalg.norm(gradient @ right)
        taps = [len(matrix) // basis.shape[1] for basis, matrix, *_ in weights]
        if i:
            shape = (taps[i - 1], weights[i - 1][1].shape[1])
            swap(i - 1, z, right, rngs[i - 1].standard_normal(shape, np.float32))
            z = through(z, layers[i - 1], *weights[i - 1][:3])[1]
        shares = np.full(taps[i], taps[i] ** -0.5)
        if upper.get("lift") == "conv":
            shares = np.sqrt(taps[i]) * np.eye(taps[i])[centre_tap(upper)]
        paired = rows(read(z, upper)).T @ deltas[i] @ left
        swap(i, z, paired, np.outer(shares, np.sqrt(len(left)) * left))
    for layer, own, old, new in zip(layers, weights, norms, sizes, strict=True):
        own[1] *= 1 if layer.get("normalize") else old / np.linalg.norm(new)
