"""The same steps of SGD by lofistream and by a plain NumPy loop: batch, steps, then the widths."""

import json
import sys
import time

import numpy as np

from lofistream import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features
from lofistream.features.lift import RandomLift
from lofistream.features.network import Network
from lofistream.lofi.training.descending import train_network
from lofistream.lofi.training.settings import TrainingSettings

batch, steps, *widths = map(int, sys.argv[1:])
rng, rate = np.random.default_rng(0), 0.1 * min(batch, 100) / widths[0]
x = rng.standard_normal((batch * steps, widths[0]), np.float32)
y = np.tanh(x[:, :1])
start = [
    rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
    for shape in zip(widths, [*widths[1:], 1], strict=True)
]


def plain():
    weights = [matrix.copy() for matrix in start]
    for first in range(0, len(x), batch):
        z = [x[first : first + batch]]
        for matrix in weights[:-1]:
            z.append(np.maximum(z[-1].dot(matrix), 0))
        signal = (z[-1].dot(weights[-1]) - y[first : first + batch]) * (rate / batch)
        for index in reversed(range(len(weights))):
            move = z[index].T.dot(signal)
            if index:
                signal = signal.dot(weights[index].T) * (z[index] > 0)
            weights[index] -= move
    return weights[0]


def ours():
    hidden = [RandomLift(matrix, None, "relu", 1.0) for matrix in start[:-1]]
    network = Network((*hidden, RandomLift(start[-1], None, "identity", 1.0)))
    settings = TrainingSettings(steps=steps, rate=rate, batch=batch, shuffle=False)
    with Execution().runner() as runner:
        trained = train_network(network, Features(open_data((x, y))), settings, runner)
    return trained.network.layers[0].matrix


found, seconds = {}, {"plain": [], "ours": []}
for contender in (plain, ours) * 2:
    began = time.perf_counter(), time.process_time()
    found[contender] = contender()
    seconds[contender.__name__].append(
        [time.perf_counter() - began[0], time.process_time() - began[1]]
    )
gap = np.linalg.norm(found[ours] - found[plain]) / np.linalg.norm(found[plain] - start[0])
sizes = [matrix.size for matrix in start]
facts = {"gap": float(gap), "operations": batch * steps * (6 * sum(sizes) - 2 * sizes[0])}
print(json.dumps({name: np.min(times, axis=0).tolist() for name, times in seconds.items()} | facts))
