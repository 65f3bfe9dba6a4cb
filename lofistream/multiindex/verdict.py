"""Whether the label depends on a trained direction more than on a random one, on fresh rows.

Nothing in the weights can tell: the noise of a batch is shared by all neurons, and so makes a spike
of its own.
"""

import math
from collections import Counter
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import ndtri

from lofistream.arrays.tile import placeholder
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.affine import Project
from lofistream.sums.rows import Collect

LEAST_ROWS, MOST_ROWS = 200, 2**14
_NULL_DIRECTIONS, _LABEL_DEGREE = 24, 2
_LEVEL = 1e-3  # how often labels that are unrelated to x pass
_MARGIN = 3  # over the largest squared score of a random direction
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
    weights = _label_functions(y.ravel())
    parts = np.split(z, 1 + len(nulls), axis=1)
    scores, shares = np.stack([_scores(part, weights) for part in parts], axis=1)
    tests = len(_terms(rank)) * _LABEL_DEGREE
    sure, best = -ndtri(_LEVEL / (2 * tests)), scores[1:].max()
    # What random directions show beyond sampling: the label can depend on the rows' norms.
    common = max(best + ndtri(0.5 / (tests * len(nulls))), 0)
    # In few dimensions, the best of the random directions is itself close to the true ones.
    margin = math.sqrt(min(_MARGIN, width / (10 * rank)))
    # Where the columns are correlated, as pixels are, so are random directions with the label.
    plenty = shares[0] > max(shares[1:].max(), _PLENTY)
    return scores[0] > sure + np.where(plenty, 0, margin * common)


def _scores(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each column of z, the most standard errors by which a low Legendre term that has it goes
    with a column of `weights`; and the share of the first of those that all such terms explain.
    The terms are of ranks, so that no few rows can decide."""
    table = [legvander(_places(column), _degree(z.shape[1])).T.copy() for column in z.T]
    (scores, shares), squares = np.zeros((2, len(table))), weights**2
    for powers in _terms(len(table)):
        term = math.prod(table[column][power] for column, power in powers.items())
        term = term - np.mean(term)
        score = (abs(term @ weights) / np.sqrt(term**2 @ squares).clip(1e-9)).max()
        scores[[*powers]] = scores[[*powers]].clip(score)
        shares[[*powers]] += (term @ weights[:, 0]) ** 2 / max(term @ term, 1e-9)
    return np.stack([scores, shares])


def _label_functions(y: np.ndarray) -> np.ndarray:
    """Orthonormal and centred; those that few classes leave no room for are zero."""
    functions, triangle = np.linalg.qr(legvander(_places(y), _LABEL_DEGREE))
    return (functions * (abs(triangle.diagonal()) > 1e-6))[:, 1:]


def _places(values: np.ndarray) -> np.ndarray:
    """Ranks, between −1 and 1. Equal values share one."""
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((2 * counts.cumsum() - counts) / len(values) - 1)[numbers]


def _degree(rank: int) -> int:
    return 4 if rank <= 4 else 2


def _terms(rank: int) -> list[Counter[int]]:
    """The power of each column that is in a term."""
    degrees = range(1, _degree(rank) + 1)
    return [Counter(c) for k in degrees for c in combinations_with_replacement(range(rank), k)]


def _null_bases(rank: int) -> int:
    return -(-_NULL_DIRECTIONS // rank)


def _projecting(columns: np.ndarray) -> Pass:
    return Pass((Collect("x"), Collect("y")), (Project(columns),))
