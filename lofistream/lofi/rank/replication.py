"""Whether directions carry the label on rows that had no part in finding them.

Past the first filter the features were fitted to the training labels, so even noise has large
eigenvalues there. On other rows a direction is fixed, and a permutation test is exact.
"""

import numpy as np

from lofistream.arrays.tile import even_ranges, placeholder
from lofistream.data.selection import Subset
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.energy import Energy
from lofistream.features.positions import PerPosition
from lofistream.features.weights import Weigh
from lofistream.lofi.labelling import fit_contrasts
from lofistream.lofi.layers.task import LayerTask
from lofistream.naming import split_seed
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.rows import Collect

MOST_HELD = 10_000  # examples
_MOST_VALUES = 2**21  # of their weights
_PERMUTATIONS = (999, 199)  # of one label, and of several
_BATCH_VALUES = 2**18
_GATHERING = Pass((Collect("x"), Collect("w")))


def most_held(labels: int) -> int:
    return min(MOST_HELD, _MOST_VALUES // labels)


def plan_replication(task: LayerTask, unseen: Features, rank: int, resources: Resources) -> Plan:
    x = unseen.fields["x"]
    vectors = placeholder(x.shape[-1] if task.geometry(x) else x.width, rank, dtype=x.dtype)
    return _plan(weighted_squares(task, unseen, vectors, Weigh(), task.contrasts), resources)


def replication(
    task: LayerTask, unseen: Features, vectors: np.ndarray, runner: Runner, copies: int
) -> np.ndarray:
    """For each direction v, the p-value of "(vᵀz)² is independent of the label" on `unseen`."""
    examples, seed = unseen.rows // copies, split_seed(task.solver_seed, "replication")
    if examples > (most := most_held(task.labels.outputs)):
        unseen = Features(Subset(unseen.source, most * copies, seed, copies=copies), unseen.maps)
    weighing = fit_contrasts(unseen.source, task.labels, task.weights, True, runner)
    squares = weighted_squares(task, unseen, vectors, *weighing)
    with Stream(squares, _plan(squares, runner.resources), runner) as stream:
        gathered = stream.run(_GATHERING)
    q, w = (a.reshape(len(a) // copies, copies, -1).mean(1, np.float64) for a in gathered)
    return permutation_test(q, w, seed)


def permutation_test(values: np.ndarray, weights: np.ndarray, seed: int) -> np.ndarray:
    """For each column of `values`, how often its covariance with the `weights` [row, label] is as
    long once their rows are shuffled."""
    rng, values = np.random.default_rng(seed), values - values.mean(axis=0)

    def lengths(orders: list[np.ndarray]) -> np.ndarray:
        shuffled = weights[np.stack(orders, axis=1)].reshape(len(weights), -1)
        covariances = (shuffled.T @ values).reshape(len(orders), weights.shape[1], -1)
        return np.linalg.norm(covariances, axis=1)

    real = lengths([np.arange(len(weights))]) * (1 - 1e-9)  # rounding must not break a tie
    count, reached = _PERMUTATIONS[weights.shape[1] > 1], np.zeros(values.shape[1])
    with client_threads(4 * count * weights.size * values.shape[1]):
        for start, stop in even_ranges(count, max(_BATCH_VALUES // weights.size, 1)):
            orders = [rng.permutation(len(weights)) for _ in range(start, stop)]
            reached += (lengths(orders) >= real).sum(axis=0)
    return (1 + reached) / (1 + count)


def weighted_squares(
    task: LayerTask,
    features: Features,
    vectors: np.ndarray,
    weigh: Weigh,
    contrasts: Contrasts | None,
) -> Features:
    """(vᵀz)² for each direction v, averaged over any positions, beside the weights."""
    x = features.fields["x"]
    projection: FeatureMap = Project(vectors.astype(x.dtype, copy=False))
    if task.geometry(x):
        projection = PerPosition(projection)
    return features.then(projection, Energy(), weigh, *(contrasts.maps if contrasts else ()))


def _plan(squares: Features, resources: Resources) -> Plan:
    gathered = 32 * squares.rows * (squares.fields["x"].width + squares.fields["w"].width)
    client = Client(held=gathered, between=32 * _BATCH_VALUES)
    return plan_passes(squares, [(_GATHERING, 1)], resources, client)
