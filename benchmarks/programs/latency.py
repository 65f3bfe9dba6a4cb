"""Median times of a default fit on 1,000 x 20, and of one prediction from a loaded model."""

import json
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np

import lofistream

started = time.perf_counter()
classifier, regressor = lofistream.LoFiClassifier, lofistream.LoFiRegressor
importing = time.perf_counter() - started
warnings.simplefilter("ignore", lofistream.LofiWarning)


def median_seconds(repeats, call, *arguments):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


rng = np.random.default_rng(0)
x = rng.standard_normal((1000, 20))
y = x[:, 0] + x[:, 1] ** 2 - x[:, 2] ** 2 / 2 + 0.3 * rng.standard_normal(1000)
fits = {"regression": median_seconds(int(sys.argv[1]), regressor().fit, x, y)}
for count in (2, 3, 10):
    classes = np.digitize(y, np.quantile(y, np.arange(1, count) / count))
    fits[f"{count} classes"] = median_seconds(int(sys.argv[1]), classifier().fit, x, classes)

predictions = {}
for name, features, layers in (
    ("20 features, one layer of width 500", 20, [{"rank": 4, "width": 500}]),
    ("784 features, three of width 2,000", 784, [{"rank": 64, "width": 2000}] * 3),
):
    recipe = {"generator": "planted", "dimension": features, "rows": 3000, "strengths": [1, -1]}
    pipeline = lofistream.Pipeline(data={"train": recipe, "standardize": True}, layers=layers)
    with tempfile.TemporaryDirectory() as out:
        lofistream.run(pipeline, out)
        model = lofistream.load(out)
    predictions[name] = median_seconds(1000, model.predict, rng.standard_normal((1, features)))
print(json.dumps({"import": importing, "fit": fits, "predict": predictions}))
