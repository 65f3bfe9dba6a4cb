"""AMP and the spectral estimator judge themselves by laws that hold for white rows, and AMP also
by its link. Where the data breaks those, a second fit is tested on rows that it has not seen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile, placeholder
from lofistream.data.generators.link import Link
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.multiindex.assumed_link import NOT_RECOVERED, decoding, is_true_link
from lofistream.multiindex.estimator import Recovery, Setup, Steps
from lofistream.multiindex.picking import Picking
from lofistream.multiindex.verdict import MOST_ROWS, plan_verdict, relevant_directions
from lofistream.sums.rows import Collect

_SURE = 4.0  # standard errors
_LEAST_HELD = 16  # rows
_SHARED = 0.25  # the squared cosine from which a direction of the second fit is one of the first
_GROSS = 1.5  # a factor on a variance
_WHITENED = "whitened rows need not be Gaussian"
_NOT_WHITE = "x is not quite white with mean 0"
_FAR_FROM_WHITE = "x is far from white with mean 0"
_FIXES = dict.fromkeys([_NOT_WHITE, _FAR_FROM_WHITE], "Set whiten = true") | {_WHITENED: "Add rows"}


@dataclass(frozen=True)
class Squares(FeatureMap):
    """x becomes its mean square, and then its squared score along each column of `basis`."""

    basis: Array

    def __call__(self, tile: Tile) -> Tile:
        x = tile.flat()
        parts = [(x * x).mean(axis=1, keepdims=True), matmul(x, self.basis) ** 2]
        return tile.updated(x=namespace(x).concatenate(parts, axis=1))

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field((1 + self.basis.shape[1],), before["x"].dtype)}

    def cost(self, before: Fields) -> Cost:
        size, rank = before["x"].nbytes, self.basis.shape[1]
        own = Cost(traffic=3 * size, scratch=size + 16 * (1 + rank))
        return View().product_cost(before["x"], rank) + own


@dataclass(frozen=True)
class SecondFit:
    link: Link
    setup: Setup
    whitened: bool
    uses_likelihood: bool  # whether the estimator's own verdict needs the right law of y

    def plan(
        self, features: Features, resources: Resources, plan_fit: Callable[[Features], Steps]
    ) -> Steps:
        """The most that it can take: rows that turn out to be white need no second fit."""
        if self._trusted:
            return {}
        x, sample = features.fields["x"], self._picking.sample(features, MOST_ROWS)
        work = self._sampling(placeholder(x.width, self.link.rank, dtype=x.dtype))
        client = Client(held=32 * MOST_ROWS * (8 + self.link.rank))
        steps = {"estimator check": ("", plan_passes(sample, [(work, 1)], resources, client))}
        if parts := self._split(features):
            steps |= {f"second {name}": step for name, step in plan_fit(parts[1]).items()}
            steps["verdict"] = "", plan_verdict(parts[0], self.link.rank, resources)
        return steps

    def confirmed(
        self,
        found: Recovery,
        features: Features,
        runner: Runner,
        fit: Callable[[Features], Recovery],
    ) -> Recovery:
        """`found`, with the verdict of held-out rows if its own does not hold."""
        assert found.basis is not None
        if self._trusted or not (fault := self._fault(found.basis, features, runner)):
            return found
        count, reason = 0, "there are too few rows to hold some out and test on them"
        if fault == _FAR_FROM_WHITE:  # where a direction can predict y and yet be far from U
            reason = "no test holds on such rows"
        elif parts := self._split(features):
            runner.progress.step("estimator: fitting again, to test on held-out rows")
            with runner.checkpoints.within("second"):
                basis = fit(parts[1]).basis
            assert basis is not None
            seed = self.setup.seed("solver", "verdict")
            passed = basis[:, relevant_directions(parts[0], basis, seed, runner)]
            count = int((np.linalg.svd(found.basis.T @ passed)[1] ** 2 > _SHARED).sum())
            reason = f"no direction held on {parts[0].rows:,} rows that a second fit had not seen"
        doubts = tuple(each for each in found.doubts if not each.startswith(NOT_RECOVERED))
        fix = _FIXES.get(fault, "Check the link and its noise")
        if not count:
            doubts += (
                f"{NOT_RECOVERED}: {fault}, and {reason}. The directions may be noise. {fix}, or "
                'use "learned".',
            )
        elif fault == _NOT_WHITE:
            doubts += (f"{fault}, so its directions can be tilted from the true ones. {fix}.",)
        facts = {key: value for key, value in found.facts.items() if key != "estimated_overlap"}
        facts |= {"recovered": count > 0, "recovered_rank": count, "broken_assumption": fault}
        return replace(found, facts=facts, doubts=doubts)

    @property
    def _trusted(self) -> bool:
        right = not self.uses_likelihood or is_true_link(self.link, self.setup)
        return self.setup.gaussian and right and not self.whitened

    @property
    def _picking(self) -> Picking:
        return Picking(self.setup.seed("rows", "verdict"), self.setup.copies)

    def _split(self, features: Features) -> tuple[Features, Features] | None:
        """The held-out rows, and the others."""
        needed = features.fields["x"].width if self.whitened else self.link.rank
        count = min(features.rows // 4, MOST_ROWS, (features.rows - needed) // 2)
        if count < _LEAST_HELD:
            return None
        held, others = self._picking.split(features, count)
        return (held, others) if others else None

    def _sampling(self, basis: np.ndarray) -> Pass:
        return Pass((Collect("x"), Collect("y")), (*decoding(self.setup.labels), Squares(basis)))

    def _fault(self, basis: np.ndarray, features: Features, runner: Runner) -> str:
        """Why the estimator's own verdict does not hold, if it does not."""
        if self.whitened:
            return _WHITENED
        x, sample = features.fields["x"], self._picking.sample(features, MOST_ROWS)
        squares, y = run_once(sample, self._sampling(basis.astype(x.dtype, "C")), runner)
        if fault := _colour(squares.astype(np.float64), x.width, features.rows):
            return fault
        if self.uses_likelihood and self.link.denoiser:
            return "your denoiser gives no likelihood to judge by"
        if self.uses_likelihood and not _follows(self.link, y.ravel()):
            return "the labels are not distributed as the link's are"
        return ""


def _colour(squares: np.ndarray, width: int, rows: int) -> str:
    """How x is not white, from `Squares` of a sample. Correlated columns and heavy tails spread the
    rows' norms. Along any direction, white rows have a deviation within 1 ± √(d/n)."""
    size, error = max(squares[:, 0].mean(), 1e-30), _SURE * math.sqrt(2 / len(squares))
    spread = squares[:, 0].var() / size**2 * width / 2 / (1 + error * math.sqrt(1 + 6 / width))
    variances, reach = squares[:, 1:].mean(axis=0) / size, math.sqrt(width / rows) + error / 2
    beyond = (
        variances.max() / (1 + reach) ** 2,
        max(1 - reach, 0) ** 2 / (variances.min() + 1e-30),
    )
    if (worst := max(spread, *beyond)) > _GROSS:
        return _FAR_FROM_WHITE
    return _NOT_WHITE if worst > 1 or abs(size - 1) > error / math.sqrt(width) else ""


def _follows(link: Link, y: np.ndarray) -> bool:
    """Kolmogorov and Smirnov's test, which the link's own labels fail once in a thousand."""
    normal = np.random.default_rng(0).standard_normal((4 * MOST_ROWS, link.rank + 1))
    drawn = link.labels(normal[:, 1:], normal[:, 0])
    laws = [np.sort(each.astype(np.float32)) for each in (y, drawn)]
    below = [np.searchsorted(law, np.concatenate(laws), "right") / len(law) for law in laws]
    return bool(abs(below[0] - below[1]).max() <= 1.95 * math.sqrt(1 / len(y) + 1 / len(drawn)))
