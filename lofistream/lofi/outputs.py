"""The maps at the end of a network: targets, scores and predictions."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.cost import Cost, product_cost
from lofistream.arrays.device import Array, namespace
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile, placeholder
from lofistream.data.labels import Labels
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.features.affine import Project
from lofistream.features.base import FeatureMap
from lofistream.features.logistic import chances, logistic_loss, target_error
from lofistream.sums.spread import Spread

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Targets(FeatureMap):
    """Adds "target" [row, output], what a readout fits."""

    labels: Labels

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(target=self.labels.targets(tile["y"]))

    def fields(self, before: Fields) -> Fields:
        return {**before, "target": Field((self.labels.outputs,), _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=16 * self.labels.outputs, scratch=17 * self.labels.outputs)


@dataclass(frozen=True)
class Scores(FeatureMap):
    """x becomes (x − origin) @ coefficients + intercept, as float64 [row, output]."""

    origin: Array
    coefficients: Array
    intercept: Array

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(x=matmul(tile.flat() - self.origin, self.coefficients) + self.intercept)

    def projected(self) -> tuple[Project, "Scores"]:
        """The same scores with the product first, for a lift to join."""
        identity = np.eye(len(self.intercept), dtype=self.origin.dtype)
        origin = self.origin @ self.coefficients
        return Project(self.coefficients), Scores(origin, identity, self.intercept)

    def fields(self, before: Fields) -> Fields:
        return {**before, "x": Field(self.intercept.shape, _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        size = self.origin.nbytes + 2 * self.intercept.nbytes
        moved = Cost(traffic=2 * size, scratch=size)
        return product_cost(2 * self.coefficients.size, self.origin.dtype) + moved


@dataclass(frozen=True)
class Predictions(FeatureMap):
    """Adds "prediction", from scores in x, in the caller's own label values and on the host."""

    labels: Labels

    def __call__(self, tile: Tile) -> Tile:
        return tile.updated(prediction=self.labels.decode(tile["x"]))

    def fields(self, before: Fields) -> Fields:
        return {**before, "prediction": self.labels.predicted}

    def cost(self, before: Fields) -> Cost:
        return Cost(traffic=100, scratch=self.labels.predicted.nbytes + 24)


@dataclass(frozen=True)
class Probabilities(FeatureMap):
    """Adds "probability" [row, class], from a logistic readout's scores in x."""

    def __call__(self, tile: Tile) -> Tile:
        scores, xp = tile["x"], namespace(tile["x"])
        if scores.shape[1] == 1:
            scores = xp.concatenate([xp.zeros_like(scores), scores], axis=1)
        return tile.updated(probability=chances(scores))

    def fields(self, before: Fields) -> Fields:
        return {**before, "probability": Field((max(before["x"].width, 2),), _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        size = self.fields(before)["probability"].nbytes
        return Cost(traffic=30 * size, scratch=4 * size)


@dataclass(frozen=True)
class Losses(FeatureMap):
    """Adds "loss", from scores in x: the mean squared error, 1 for a wrong class, and for
    `logistic` scores −log P(the row's class). Their squared error is of the expected target."""

    labels: Labels
    logistic: bool = False

    def __call__(self, tile: Tile) -> Tile:
        scores = tile["x"]
        if self.logistic:
            surprise, slopes = logistic_loss(scores, tile["target"])
            squared, more = target_error(slopes), [surprise]
        else:
            squared, more = ((scores - tile["target"]) ** 2).mean(axis=1), []
        wrong = self.labels.decide(scores) != tile["y"] if self.labels.classes else 0 * squared
        losses = [squared, wrong.astype(_DOUBLE), *more]
        return tile.updated(loss=namespace(scores).stack(losses, axis=1))

    def fields(self, before: Fields) -> Fields:
        return {**before, "loss": Field((2 + self.logistic,), _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        size = self.labels.outputs * (1 + self.logistic)
        return Cost(traffic=32 * size, scratch=16 * size + 64)


@dataclass(frozen=True)
class Pull(FeatureMap):
    """Adds w [row, output]: the target less what the scores of x expect, or less a constant."""

    labels: Labels
    against: Scores | Array
    logistic: bool = False

    def __call__(self, tile: Tile) -> Tile:
        targets = self.labels.targets(tile["y"])
        if not isinstance(self.against, Scores):
            return tile.updated(w=targets - self.against)
        scores = self.against(tile)["x"]
        return tile.updated(
            w=-logistic_loss(scores, targets)[1] if self.logistic else targets - scores
        )

    def fields(self, before: Fields) -> Fields:
        return {**before, "w": Field((self.labels.outputs,), _DOUBLE)}

    def cost(self, before: Fields) -> Cost:
        own = Cost(traffic=300 * self.labels.outputs, scratch=48 * self.labels.outputs)
        return own + self.against.cost(before) if isinstance(self.against, Scores) else own


def scoring(labels: Labels, *maps: FeatureMap, logistic: bool = False) -> Pass:
    """The pass that evaluates scores, which `maps` make."""
    maps = (*maps, Targets(labels), Losses(labels, logistic))
    return Pass((Spread("loss"), Spread("target")), maps)


def evaluate(
    scores: Features, labels: Labels, variance: float, runner: Runner, *, logistic: bool
) -> dict[str, float]:
    """What result.json says of some rows. `variance` stands in if their labels have none."""
    work, rows = scoring(labels, logistic=logistic), scores.rows
    losses, targets = run_once(scores, work, runner, "scoring the test rows")
    squared, wrong, *surprise = losses.mean.tolist()
    variance = float(targets.variance.mean()) or variance
    facts = {"rows": rows, "mse": squared / variance, "mse_raw": squared}
    if logistic:
        facts["log_loss"] = surprise[0]
    if labels.classes:
        facts["error"] = round(wrong * rows) / rows
    return facts


def planned_scores(x: Field, labels: Labels) -> Scores:
    shapes = ((x.width,), (x.width, labels.outputs), (labels.outputs,))
    return Scores(*(placeholder(*shape, dtype=x.dtype) for shape in shapes))
