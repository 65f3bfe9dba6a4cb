"""The information exponent of a representation h: the least q for which E[y H_q(h)] is not 0.

H_q lists the orthonormal Hermite products of whitened h. Once all lower degrees vanish it may as
well list the monomials, so h need not be Gaussian. Rows fall into random groups, and ‖Ê[y H_q]‖² is
compared with what it becomes when whole groups change sign. Unlike a permutation, that keeps the
variance that y has from its dependence on h at higher degrees.
"""

import numpy as np

from lofistream.arrays.hermite import monomial_count
from lofistream.data.labels import Labels
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.higher_degrees import whitened_labels
from lofistream.diagnostics.subject import Subject
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.features.fluctuations import GroupWeights
from lofistream.features.hermite import HermiteLift
from lofistream.features.hermite_products import HermiteProducts
from lofistream.features.views import View
from lofistream.lofi.whitening import fit_whitening, whitening_statistic
from lofistream.naming import split_seed
from lofistream.sums.moments import Linear
from lofistream.sums.spread import Spread

MOST_WIDTH, LEAST_ROWS = 4096, 128
MOST_UNFORMED, MOST_FORMED = 2**20, 2**16  # products: up to degree 3, and beyond
_GROUPS, _FLIPS = 32, 9999


def layer_exponent(subject: Subject, layer: int, stage: str, degree: int, level: float) -> Findings:
    model = subject.model
    features = Features(subject.source, model.feature_maps(layer, stage))
    if subject.was_fitted(layer % len(model.layers)):
        raise InputError(
            "These are the rows that the layer was fitted on, where even noise would pass the "
            "test. Give other rows as data."
        )
    return find_exponent(features, model.intake.labels, subject.runner, degree, level, subject.seed)


def find_exponent(
    features: Features, labels: Labels, runner: Runner, degree: int, level: float, seed: int
) -> Findings:
    """Degrees up to `degree` are tested in turn, each at `level`/`degree`, until one passes."""
    x, rows = features.fields["x"], features.rows
    degrees = [q for q in range(1, degree + 1) if monomial_count(x.width, q) <= _limit(q, rows)]
    if rows < LEAST_ROWS:
        raise InputError(f"The test needs at least {LEAST_ROWS} rows, but there are {rows}.")
    if x.width > (most := min(MOST_WIDTH, rows // 2, _limit(1, rows))):
        raise InputError(
            f"The representation has {x.width:,} values a row, but on {rows:,} rows the limit is "
            f"{most:,}. Give a narrower one, such as a layer's filtered features."
        )
    weighing, freedom = whitened_labels(labels, features.source, runner)
    (scatter,) = run_once(features, Pass((whitening_statistic("full"),)), runner, "whitening")
    whitened = features.then(*fit_whitening("full", scatter, x.dtype)[0], *weighing)
    grouping = GroupWeights(split_seed(seed, "groups"), _GROUPS)
    passes = [_summing(q, x.width, grouping) for q in degrees]
    client = Client(between=3 * passes[-1].cost(whitened.fields).result)
    plan = plan_passes(whitened, [(work, 1) for work in passes], runner.resources, client)
    rng = np.random.default_rng(split_seed(seed, "flips"))
    tests: list[tuple[float, float, float]] = []
    with Stream(whitened, plan, runner) as stream:
        for q, work in enumerate(passes, 1):
            runner.progress.step(f"testing degree {q}")
            sums, weights = stream.run(work)
            variance = (weights.variance + weights.mean**2)[:-1].sum() / freedom
            # Centred labels also centre H, in the whole sum; each group needs that done.
            groups = (sums[:-1] - weights.mean[:-1, None] * sums[-1]).reshape(_GROUPS, -1)
            tests.append(_flip_test(groups @ groups.T / variance, rng))
            if found := tests[-1][2] <= level / degree:
                break
    strength, noise, p_value = np.array(tests).T
    tested = degrees[: len(tests)]
    variables = along("degree", degree=tested, strength=strength, noise=noise, p_value=p_value)
    facts = {"exponent": len(tests) if found else None, "rows": rows, "width": x.width}
    return Findings(variables, facts | {"level": level})


def _limit(degree: int, rows: int) -> int:
    """With more than (n/10)² products, centring the labels would itself look like a signal."""
    return min(MOST_UNFORMED if degree <= 3 else MOST_FORMED, rows**2 // 100)


def _summing(degree: int, inputs: int, grouping: GroupWeights) -> Pass:
    view = HermiteLift(inputs, degree) if degree in (2, 3) else View()
    forming: tuple[FeatureMap, ...] = (HermiteProducts(degree),) * (degree > 3)
    return Pass((Linear(view), Spread("w")), (grouping, *forming))


def _flip_test(products: np.ndarray, rng: np.random.Generator) -> tuple[float, float, float]:
    """From the groups' inner products: an unbiased ‖E[y H]‖², its noise, and its p-value."""
    between = (products - np.diag(products.diagonal())) / (1 - 1 / _GROUPS)
    signs = rng.choice([-1.0, 1.0], (_FLIPS, _GROUPS))
    flipped, strength = ((signs @ between) * signs).sum(axis=1), float(between.sum())
    return strength, float(flipped.std()), (1 + int((flipped >= strength).sum())) / (1 + _FLIPS)
