"""Whether the label depends on a trained direction more than on a random one, on fresh rows.

Nothing in the weights can tell: the noise of a batch is shared by all neurons, and so makes a spike
of its own.
"""

from itertools import combinations_with_replacement

import numpy as np

from lofistream.arrays.tile import placeholder
from lofistream.data.generators.catalogue import hermite
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.affine import Project
from lofistream.sums.rows import Collect

LEAST_ROWS, MOST_ROWS = 200, 2**14
_NULL_DIRECTIONS = 24
_MARGIN = 3  # over the largest score of a random direction
_PLENTY = 0.25  # of the label's variance: a direction that explains this much needs no margin


def plan_verdict(fresh: Features, rank: int, resources: Resources) -> Plan:
    x = fresh.fields["x"]
    columns = placeholder(x.width, rank * (1 + _null_bases(rank)), dtype=x.dtype)
    held = 8 * fresh.rows * (2 * columns.shape[1] + 6 * rank + 8)
    return plan_passes(fresh, [(_projecting(columns), 1)], resources, Client(held=held))


def relevant_directions(
    fresh: Features, basis: np.ndarray, seed: int, runner: Runner
) -> np.ndarray:
    """For each column of `basis`, whether it passes."""
    (width, rank), rng = basis.shape, np.random.default_rng(seed)
    nulls = [np.linalg.qr(rng.standard_normal(basis.shape))[0] for _ in range(_null_bases(rank))]
    columns = np.hstack([basis, *nulls]).astype(fresh.fields["x"].dtype)
    z, y = run_once(fresh, _projecting(columns), runner, "testing the directions")
    # A bounded function of the label keeps a few large ones from deciding.
    y = y.ravel().astype(np.float64)
    weights = np.tanh((y - y.mean()) / (y.std() or 1))
    weights -= weights.mean()
    found, *chance = (_scores(part, weights) for part in np.split(z, 1 + len(nulls), axis=1))
    noise = [_scores(z[:, :rank], rng.permutation(weights)) for _ in nulls]
    # In few dimensions, the best of the random directions is itself close to the true ones.
    margin = min(_MARGIN, width / (10 * rank))
    # Where the columns are correlated, as pixels are, so are random directions with the label.
    plenty = max(np.max(chance), _PLENTY * weights.var())
    return found > max(min(margin * np.max(chance), plenty), _MARGIN * np.max(noise))


def _scores(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each column of z, Σ Ê[weights·h_J(z)]² over the low Hermite terms that have it."""
    rank = z.shape[1]
    degree, z = 4 if rank <= 4 else 2, z.T.astype(np.float64)
    z = (z - z.mean(axis=1, keepdims=True)) / z.std(axis=1, keepdims=True).clip(1e-30)
    table, scores = [hermite(k, z) for k in range(degree + 1)], np.zeros(rank)
    # The index `rank` stands for no factor, so the terms have every degree from 1 up.
    for factors in list(combinations_with_replacement(range(rank + 1), degree))[:-1]:
        own, term = sorted(set(factors) - {rank}), weights
        for column in own:
            term = term * table[factors.count(column)][column]
        scores[own] += term.mean() ** 2
    return scores


def _null_bases(rank: int) -> int:
    return -(-_NULL_DIRECTIONS // rank)


def _projecting(columns: np.ndarray) -> Pass:
    return Pass((Collect("x"), Collect("y")), (Project(columns),))
