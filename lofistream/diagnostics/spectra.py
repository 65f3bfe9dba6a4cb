"""All the eigenvalues of a layer's operator: exactly, or by stochastic Lanczos quadrature."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from lofistream.arrays.device import namespace, to_device, to_host
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.operators import LayerOperator
from lofistream.diagnostics.subject import Subject
from lofistream.engine import rates
from lofistream.engine.choosing import all_fitting
from lofistream.engine.passes import Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import client_threads
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.linalg.operator import Deflated, project_away
from lofistream.linalg.orthogonal import gaussian_like
from lofistream.linalg.quadrature import gauss_rules
from lofistream.lofi.layers.routes import quadratics
from lofistream.naming import split_seed
from lofistream.sums.rows import Collect

MOST_EXACT = 2**14  # side of a matrix whose eigenvalues are all computed
_SMALL = 1024  # side up to which that is done even where quadrature is faster
_OUTLIERS = 8  # the fewest eigenpairs that are set apart from a quadrature
_EIGENVALUE_WORK = 10  # float32 operations, in units of the side cubed
_GATHERING = Pass((Collect("x"), Collect("w")))


@dataclass(frozen=True)
class Nodes:
    """Eigenvalues that are known, and a Gauss rule [probe, step] for the rest from each probe."""

    known: np.ndarray
    nodes: np.ndarray
    counts: np.ndarray

    @classmethod
    def exact(cls, values: np.ndarray) -> "Nodes":
        return cls(values, np.zeros((0, 0)), np.zeros((0, 0)))


@dataclass(frozen=True)
class Way:
    """To a spectrum."""

    method: str
    seconds: float  # as planned
    run: Callable[[], Nodes]


def layer_spectrum(
    subject: Subject,
    layer: int | None = None,
    *,
    rows: int | None = None,
    method: str = "auto",
    steps: int = 64,
    probes: int = 8,
) -> Findings:
    operator = subject.operator(layer, rows)
    return spectrum_by(choose_way(operator, method, steps, probes, subject.seed), operator)


def choose_way(operator: LayerOperator, method: str, steps: int, probes: int, seed: int) -> Way:
    side = min(operator.z.width, operator.terms)
    if method == "exact" and side > MOST_EXACT:
        raise InputError(
            f"An exact spectrum of {operator.z.width:,} features needs a matrix of side {side:,}; "
            f'the limit is {MOST_EXACT:,}. Use method="quadrature", or fewer rows.'
        )
    exact = partial(_by_features if side == operator.z.width else _by_rows, operator)
    ways = [exact] * (method != "quadrature" and side <= MOST_EXACT)
    ways += [partial(_by_quadrature, operator, steps, probes, seed)] * (method != "exact")
    fitting = all_fitting(ways, lambda plan: plan())
    return next(fitting) if side <= _SMALL else min(fitting, key=lambda way: way.seconds)


def spectrum_by(way: Way, operator: LayerOperator) -> Findings:
    index, rows = operator.task.index, operator.features.rows
    operator.runner.progress.step(f"layer {index}: the spectrum on {rows:,} rows")
    found = way.run()
    known, values = found.known, np.append(found.known, found.nodes)
    if operator.contrasts:
        known, values = np.sqrt(known.clip(0)), np.sqrt(values.clip(0))
    strengths = abs(known) if operator.task.settings.order == "magnitude" else known
    leading = known[np.argsort(-strengths, kind="stable")[:_OUTLIERS]]
    probes = np.indices(found.nodes.shape)[0]
    variables = along(
        "node",
        eigenvalue=values,
        count=np.append(np.ones(len(known)), found.counts),
        probe=np.append(np.full(len(known), -1), probes),
    ) | along("direction", direction=1 + np.arange(len(leading)), leading=leading)
    facts = {"layer": index, "rows": rows, "width": operator.z.width, "method": way.method}
    return Findings(variables, facts | {"operator": "M" if operator.contrasts else "C"})


def histogram(spectrum: Any, edges: Any) -> np.ndarray:
    """How many eigenvalues of a `spectrum` lie between each two of the ascending `edges`."""
    values, counts, probes = (np.asarray(spectrum[k]) for k in ("eigenvalue", "count", "probe"))
    edges = np.asarray(edges, float)
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise InputError("edges needs two or more numbers in ascending order.")
    total = np.histogram(values[probes < 0], edges)[0].astype(float)
    for probe in range(probes.max() + 1):
        total += _spread(values[probes == probe], counts[probes == probe], edges)
    return total


def _spread(nodes: np.ndarray, weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The weight between each two `edges`, from one Gauss rule with ascending nodes.

    The true weight below a node is known to within that node's own, so take the middle of it.
    Between nodes its log-odds are linear, so that a heavy node's weight stays near that node.
    """
    total = weights.sum()
    odds = logit(((np.cumsum(weights) - weights / 2) / (total or 1)).clip(1e-12, 1 - 1e-12))
    return total * np.diff(expit(np.interp(edges, nodes, odds, left=-np.inf, right=np.inf)))


def _by_features(operator: LayerOperator) -> Way:
    """Form the operator, in one pass."""
    width, contrasts = operator.z.width, operator.contrasts
    work = Pass(quadratics(contrasts, width))
    solving = (_EIGENVALUE_WORK + (2 * contrasts.count if contrasts else 0)) * width**3
    seconds = rates.solver_seconds(solving, 1, operator.runner.device)
    client = Client(between=(56 if contrasts else 32) * width**2, seconds=seconds)
    plan = operator.plan([(work, 1)], client, formed=True)

    def run() -> Nodes:
        removed = to_device(operator.removed(), operator.runner.device)
        with operator.stream(plan, formed=True) as stream:
            sums = stream.run_on_device(work)
        with client_threads(solving):
            if contrasts:
                matrix = contrasts.squares(sums, removed)
            else:
                matrix = project_away(project_away(sums.pop(), removed).T, removed)
            return Nodes.exact(to_host(namespace(matrix).linalg.eigvalsh(matrix)))

    return Way("exact", plan.estimate.seconds, run)


def _by_rows(operator: LayerOperator) -> Way:
    """With fewer rows than features: Z Zᵀ = L Lᵀ, and Lᵀ diag(w) L has C's eigenvalues, less 0s."""
    features, terms, width = operator.weighted(), operator.terms, operator.z.width
    solving = 2 * terms**2 * width + 4 * _EIGENVALUE_WORK * terms**3
    client = Client(24 * terms * width, 48 * terms**2, rates.solver_seconds(solving, 1, "cpu"))
    plan = plan_passes(features, [(_GATHERING, 1)], operator.runner.resources, client)

    def run() -> Nodes:
        removed = operator.removed()
        with Stream(features, plan, operator.runner) as stream:
            z, w = stream.run(_GATHERING)
        w = w.repeat(terms // len(w), axis=0) / terms
        with client_threads(solving):
            z = project_away(z.reshape(terms, width).T.astype(np.float64), removed)
            gram = z.T @ z
            sizes, axes = np.linalg.eigh(gram)
            root = axes * np.sqrt(sizes.clip(0))
            weighted = (gram * (w @ w.T)) @ root if operator.contrasts else w * root
            values = np.linalg.eigvalsh(root.T @ weighted)
        return Nodes.exact(np.append(values, np.zeros(width - terms)))

    return Way("exact", plan.estimate.seconds, run)


def _by_quadrature(operator: LayerOperator, steps: int, probes: int, seed: int) -> Way:
    """Random probes would count each outlier as 1 ± √(2/probes), so those are found apart."""
    own, rank = operator.own_filter, min(_OUTLIERS, operator.z.width)
    solving = 0.0 if own else operator.route(rank).plan.estimate.seconds
    plan = operator.plan_products(probes, steps, 3 * (len(own.pairs.values) if own else rank))
    run = partial(_quadrature, operator, plan, steps, probes, seed)
    return Way("quadrature", plan.estimate.seconds + solving, run)


def _quadrature(operator: LayerOperator, plan: Plan, steps: int, probes: int, seed: int) -> Nodes:
    found = operator.own_filter or operator.leading(_OUTLIERS)
    pairs, removed, width = found.pairs, operator.removed(found), operator.z.width
    count = min(len(pairs.values), width - removed.shape[1])
    known = np.append(pairs.values[:count], np.zeros(removed.shape[1]))
    known = known**2 if operator.contrasts else known
    if not (left := width - len(known)):
        return Nodes.exact(known)
    with operator.stream(plan, formed=False) as stream, stream.keeping("spectrum") as keeper:
        apart = to_device(np.hstack([pairs.vectors[:, :count], removed]), stream.device)
        starts = gaussian_like(apart, (width, probes), split_seed(seed, "probes"))
        rest = Deflated(operator.products(stream, removed), apart)
        nodes, weights = gauss_rules(
            rest.__matmul__, project_away(starts, apart), min(steps, left), keeper
        )
    return Nodes(known, nodes, weights * left / weights.sum())
