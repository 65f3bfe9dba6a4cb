"""Where AMP starts, and what it is told of W besides the rows."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.data.generators.link import Link
from lofistream.engine.passes import Features
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.base import FeatureMap
from lofistream.multiindex.eigenvectors.outliers import OptimalSearch
from lofistream.multiindex.estimator import Setup, Steps, as_columns, nearest_basis
from lofistream.multiindex.message_passing.iteration import Update
from lofistream.multiindex.whitening import Whitening

_RANDOM_OVERLAP = 0.01  # that a random start claims


@dataclass(frozen=True)
class Start:
    estimate: np.ndarray
    variance: np.ndarray
    prior: tuple[np.ndarray, float]  # its field and precision
    # An eigenvector has seen the rows, so its scores need a correction: see `CavityScores`.
    weighing: tuple[FeatureMap, ...] = ()
    units: np.ndarray | None = None


@dataclass(frozen=True)
class Starting:
    kind: str
    overlap: float  # of an informed start
    share: float  # λ, of the side information
    whitened: bool
    link: Link
    setup: Setup
    guess: np.ndarray | None
    side: np.ndarray | None

    def plan(self, features: Features, whitening: Whitening, resources: Resources) -> Steps:
        """Also refuses what needs a truth that is not known."""
        shape = (features.fields["x"].width, self.link.rank)
        if self.side is not None and not self.share:
            raise InputError("side needs side_information: the share λ of it that is signal.")
        for asked, given, name in (
            (self.kind == "informed", self.guess, "An informed start"),
            (self.share, self.side, "Side information"),
        ):
            if not asked:
                continue
            known = self.setup.teacher() if given is None else as_columns(given, shape[0], name)
            if known is None:
                raise InputError(
                    f"{name} is made from the hidden directions, which only generated data has. "
                    "In Python, pass your own array as start= or side=."
                )
            if known.shape != shape:
                raise InputError(
                    f"{name} needs directions of shape {shape}, for this data and link, but they "
                    f"are {known.shape}."
                )
        if self.kind != "spectral":
            return {}
        search, plan = self._spectral.choose(features, whitening, resources)
        return {"estimator start": (search.name, plan)}

    def point(self, features: Features, whitening: Whitening, runner: Runner) -> Start:
        width = features.fields["x"].width
        shape = (whitening.width(width), self.link.rank)
        root, identity = math.sqrt(shape[0]), np.eye(shape[1])

        def noise(name: str) -> np.ndarray:
            return np.random.default_rng(self.setup.seed("solver", name)).standard_normal(shape)

        def hidden(directions: np.ndarray | None, share: float, name: str) -> np.ndarray:
            """√share·W + √(1 − share)·noise, at the size of W."""
            own = directions is not None
            given = as_columns(directions if own else self.setup.teacher(), width, name)
            exact = root * nearest_basis(whitening.inward(given))
            return exact if own else math.sqrt(share) * exact + math.sqrt(1 - share) * noise(name)

        side = hidden(self.side, self.share, "side") if self.share else None
        prior = Update.prior(side, self.share, noise("field"))
        found = self._spectral.fit(features, whitening, runner) if self.kind == "spectral" else None
        if found and found.count:
            estimate = root * found.posterior_mean()
            variance = identity - estimate.T @ estimate / shape[0]
            units = found.reaction @ found.problem.units
            return Start(estimate, variance, prior, found.problem.weighing, units)
        point, claimed = noise("start"), _RANDOM_OVERLAP
        if self.kind == "informed":
            point, claimed = hidden(self.guess, self.overlap, "start"), self.overlap
        elif side is not None:
            point, claimed = side, self.share
        return Start(math.sqrt(claimed) * point, (1 - claimed) * identity, prior)

    @property
    def _spectral(self) -> OptimalSearch:
        return OptimalSearch(self.link, self.setup, whitened=self.whitened)
