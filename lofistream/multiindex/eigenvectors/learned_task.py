"""The spectral estimator with weights that are learned from the rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field as Setting
from pydantic import model_validator

from lofistream.arrays.tile import Field
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.multiindex.eigenvectors.search import unconverged
from lofistream.multiindex.eigenvectors.weight_learning import MOST_MATRIX_RANK, ROUNDS, Learning
from lofistream.multiindex.estimator import (
    EstimatorSettings,
    EstimatorTask,
    Recovery,
    Setup,
    Steps,
    check_sizes,
)
from lofistream.multiindex.slices import MOST_SLICES
from lofistream.multiindex.whitening import find_whitening, plan_whitening, planned_output
from lofistream.settings import Count


class LearnedSettings(EstimatorSettings):
    rank: Count = 1
    """Directions to find."""
    form: Literal["auto", "matrix", "scalar"] = "auto"
    """A matrix or one number as each slice's weight. Auto is a matrix up to rank 4."""
    rounds: Annotated[Count, Setting(ge=2, le=20)] = ROUNDS
    """How often the weights are estimated anew."""
    slices: Annotated[Count, Setting(ge=2, le=MOST_SLICES)] | None = None
    """Ranges of the label, by quantile. By default n^⅓, and at most 64. Classes have one each."""
    whiten: bool = True
    """Centre and whiten x first."""

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.form == "matrix" and self.rank > MOST_MATRIX_RANK:
            raise ValueError(
                f'matrix weights are learned up to rank {MOST_MATRIX_RANK}. Use form = "scalar".'
            )
        return self

    def task(self, setup: Setup) -> "LearnedTask":
        scalar = self.form == "scalar" or not 1 < self.rank <= MOST_MATRIX_RANK
        how = (setup.seed("solver"), scalar, self.rounds, self.slices, self.whiten, setup.copies)
        return LearnedTask(Learning(self.rank, setup.labels, setup.solver, *how), setup)


@dataclass(frozen=True)
class LearnedTask(EstimatorTask):
    learning: Learning
    setup: Setup

    def planned(self, x: Field) -> tuple[FeatureMap, ...]:
        return planned_output(x, self.learning.rank, centred=self.learning.whitened)

    def plan(self, features: Features, resources: Resources) -> Steps:
        learning = self.learning
        check_sizes(features, self.setup, learning.rank, whiten=learning.whitened)
        steps, whitening = plan_whitening(features, resources, whiten=learning.whitened)
        search, plan = learning.choose(features, resources, whitening, last=True)
        return steps | {"estimator": (search.name, plan)}

    def fit(self, features: Features, runner: Runner, scratch: Path | None) -> Recovery:
        learning, dtype = self.learning, features.fields["x"].dtype
        whitening = find_whitening(features, runner, learning.rank, whiten=learning.whitened)
        search, plan = learning.choose(features, runner.resources, whitening, last=True)
        with Stream(search.features, plan, runner) as stream:
            learned = learning.learn(stream, search, runner)
            runner.progress.step("estimator: finding eigenvectors on all the rows")
            pairs = search.solve(stream, learning.problem(learned), "whole")
        bulk = learning.bulk(learned, features.rows / search.width, held=False)
        directions = learning.span(pairs, bulk, search.width, learning.rank)
        facts: dict[str, Any] = {
            "route": search.name,
            "passes": stream.passes,
            "converged": pairs.converged,
            "recovered": learned.confirmed > 0,
            "recovered_rank": learned.confirmed,
            "eigenvalues": pairs.values,
            "learned": {"edges": learned.edges, "weights": learned.matrices},
        }
        doubts = unconverged(pairs)
        if not learned.confirmed:
            doubts += (
                "Not recovered: no direction held on rows that it had not seen, so those returned "
                "may be noise. More rows may reveal some; a label that moves only the mean of x "
                'needs "sir".',
            )
        history = {"held_out_overlap": np.array([each.overlap for each in learned.rounds])}
        maps = whitening.maps(dtype, directions)
        return Recovery("learned", maps, whitening.basis(directions), facts, history, doubts)
