"""The optimal spectral estimator: eigenvectors of Ê[T(y) ⊗ x xᵀ], T = I − E[z zᵀ | y]⁻¹."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field as Setting

from lofistream.arrays.tile import Field
from lofistream.data.generators.link import Link
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.features.base import FeatureMap
from lofistream.multiindex.assumed_link import (
    NOT_RECOVERED,
    AssumedLinkSettings,
    is_true_link,
    link_functions,
    too_few_rows,
)
from lofistream.multiindex.eigenvectors.bulk import leading_span
from lofistream.multiindex.eigenvectors.outliers import OptimalSearch
from lofistream.multiindex.eigenvectors.search import unconverged
from lofistream.multiindex.estimator import EstimatorTask, Recovery, Setup, Steps, check_sizes
from lofistream.multiindex.second_fit import SecondFit
from lofistream.multiindex.theory.preprocessing import CLIP, optimal_weights
from lofistream.multiindex.theory.recovery import threshold
from lofistream.multiindex.theory.spectrum import spectral_limit
from lofistream.multiindex.whitening import find_whitening, plan_whitening, planned_output
from lofistream.user_code import UserFunction


class SpectralSettings(AssumedLinkSettings):
    form: Literal["matrix", "scalar"] = "matrix"
    """`"scalar"` uses one weight a row. That is the same if the optimal matrix is a multiple of I,
    and otherwise needs more rows."""
    clip: float = Setting(CLIP, lt=0)
    """The lowest weight. One nearer 0 takes fewer passes, and loses overlap."""

    def task(self, setup: Setup) -> "SpectralTask":
        link = self.assumed_link(setup)
        return SpectralTask(OptimalSearch(link, setup, self.form, self.clip, self.whiten))


@dataclass(frozen=True)
class SpectralTask(EstimatorTask):
    search: OptimalSearch

    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        return planned_output(x, self.search.link.rank, centred=self.search.whitened)

    def plan(self, features: Features, resources: Resources) -> Steps:
        plan_fit = partial(self._plan_fit, resources=resources)
        return plan_fit(features) | self._second_fit.plan(features, resources, plan_fit)

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        fit = partial(self._fit, runner=runner)
        return self._second_fit.confirmed(fit(features), features, runner, fit)

    @property
    def _second_fit(self) -> SecondFit:
        search = self.search
        return SecondFit(search.link, search.setup, search.whitened, uses_likelihood=False)

    def _plan_fit(self, features: Features, resources: Resources) -> Steps:
        search = self.search
        check_sizes(features, search.setup, search.link.rank, whiten=search.whitened)
        steps, whitening = plan_whitening(features, resources, whiten=search.whitened)
        chosen, plan = search.choose(features, whitening, resources)
        return steps | {"estimator": (chosen.name, plan)}

    def _fit(self, features: Features, runner: Runner) -> Recovery:
        search, dtype, rank = self.search, features.fields["x"].dtype, self.search.link.rank
        whitening = find_whitening(features, runner, rank, whiten=search.whitened)
        found = search.fit(features, whitening, runner)
        width = whitening.width(features.fields["x"].width)
        sizes = np.pad(np.sqrt(found.overlaps), (0, len(found.separations) - len(found.overlaps)))
        directions, sizes = leading_span(found.pairs.vectors, sizes, width, rank)
        count = found.directions
        doubts = unconverged(found.pairs)
        alpha, least = features.rows / width, threshold(search.link)
        reason = "the leading eigenvalue is inside the noise bulk. More rows may reveal some"
        if alpha <= least:
            reason = too_few_rows(alpha, least)
        elif found.separations[0]:
            reason = (
                "the leading eigenvalue is beyond the bulk, but no further than noise can reach "
                f"in {width:,} dimensions. It can still be real, and more rows would tell"
            )
        if not count:
            doubts += (f"{NOT_RECOVERED}: {reason}. The spectral directions may be noise.",)
        facts = {
            "route": found.route,
            "passes": found.passes,
            "converged": found.pairs.converged,
            "recovered": count > 0,
            "recovered_rank": count,
            "eigenvalues": found.pairs.values,
            "separations": found.separations,
        } | ({"estimated_overlap": float((sizes**2).clip(0, 1).mean())} if count else {})
        maps = whitening.maps(dtype, directions)
        return Recovery("spectral", maps, whitening.basis(directions), facts, doubts=doubts)

    def theory(self, dimension: int, rows: int) -> dict[str, Any]:
        search = self.search
        if search.whitened or not is_true_link(search.link, search.setup):
            return {}
        return _limits(search.link, rows / dimension, search.form, search.clip)

    def functions(self) -> list[UserFunction]:
        return link_functions(self.search.link)


@lru_cache(maxsize=256)  # a sweep asks again for each seed
def _limits(link: Link, alpha: float, form: str, clip: float) -> dict[str, Any]:
    weights = optimal_weights(link, clip) if form == "scalar" else None
    limit = spectral_limit(link, alpha, weights, clip)
    return {
        "estimator.overlap": limit.overlap,
        "estimator.overlaps": limit.matrix.diagonal(),
        "estimator.eigenvalues": limit.eigenvalues,
        "bulk_edge": limit.edge,
        "threshold": threshold(link),
    }
