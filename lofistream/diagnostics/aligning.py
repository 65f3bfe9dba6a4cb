"""Whether another network has found a model's features."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

import numpy as np
import scipy.linalg

from lofistream.data.source import Source, Zip
from lofistream.data.wrappers import Renamed
from lofistream.diagnostics.findings import Findings, along
from lofistream.diagnostics.pairing import Agreement, Pairing
from lofistream.diagnostics.samples import some_rows
from lofistream.engine.passes import Features
from lofistream.engine.resources import client_threads
from lofistream.engine.runner import Runner
from lofistream.errors import InputError
from lofistream.features.affine import Cast, Project
from lofistream.features.base import FeatureMap
from lofistream.features.branch import Branch
from lofistream.features.convolution import ConvLift
from lofistream.features.lift import RandomLift
from lofistream.features.positions import PerPosition
from lofistream.features.structured import StructuredLift
from lofistream.features.views import fuse
from lofistream.lofi.layers.layer import Layer, Lift
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.models.model import Model
from lofistream.lofi.settings import LayerSettings, SolverSettings
from lofistream.lofi.training.task import TrainingTask
from lofistream.naming import split_seed

MOST_COLUMNS = 8192  # of an outside network's features
_SAMPLE_ROWS = 5000  # on which a twin is compared while it trains


@dataclass(frozen=True)
class Seen:
    """One state of the other network, at each layer."""

    agreements: list[Agreement]
    subspaces: dict[int, np.ndarray]  # of its weights, by the number of our layer


@dataclass(frozen=True)
class _Level:
    """One nonlinear lift, with the names in a tile of what enters it and what leaves it."""

    index: int
    entering: str
    leaving: str
    filtering: Layer | None  # the last to filter what enters
    lift: Lift | None
    before: tuple[FeatureMap, ...]  # from x to what enters


class Aligner:
    """Compares other features with those of `model`, at each of its layers that lifts.

    Pearson correlations are with its features at `stage`, and canonical ones with the filtered g.
    """

    def __init__(self, model: Model, source: Source, runner: Runner, stage: str = "lifted") -> None:
        self._model, self._source, self._runner, self._stage = model, source, runner, stage
        self._maps, self._levels = _branches(model, "own")
        self._known: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        if not self._levels:
            raise InputError("This model has no layer to compare. Give one a rank or a width.")

    def with_model(self, other: Model) -> Seen:
        """Its nonlinear layers are paired with ours in order. g is compared with such a layer's
        input, on as many of its weights' leading singular vectors as g has columns."""
        maps, pairs = self._paired(other)
        pairing, subspaces = Pairing(self._source.only("x"), [*self._maps, *maps]), {}
        for own, their in pairs:
            canonical = None
            if (vectors := self._subspace(own, their, pairing)) is not None:
                subspaces[own.index], project = vectors, Project(vectors)
                whole = len(vectors) == pairing.field(their.entering).width
                leading = pairing.branch(their.entering, project if whole else PerPosition(project))
                canonical = own.entering, leading
            pairing.add((self._compared(own), their.leaving), canonical)
        unpaired = [Agreement()] * (len(self._levels) - len(pairs))  # a last filter with no lift
        return Seen(pairing.measure(self._runner) + unpaired, subspaces)

    def with_features(self, outside: Source) -> Seen:
        """The same features are compared with every layer."""
        x = outside.fields["x"]
        if outside.rows != self._source.rows:
            raise InputError(
                f"The outside features have {outside.rows:,} rows, but the data has "
                f"{self._source.rows:,}. Give one row for each, in the same order."
            )
        if not x.shape or x.shape[-1] > MOST_COLUMNS:
            raise InputError(
                f"The outside features have rows of shape {x.shape}. Give [row, feature] or [row, "
                f"*position, channel], with at most {MOST_COLUMNS:,} on the last axis."
            )
        source = Zip(self._source.only("x"), Renamed(outside, "outside"))
        pairing = Pairing(source, [*self._maps, Branch("outside", (Cast("float64"),), "other")])
        for own in self._levels:
            canonical = (own.entering, "other") if own.filtering else None
            pairing.add((self._compared(own), "other"), canonical)
        return Seen(pairing.measure(self._runner), {})

    def filters_on(self, other: Model, source: Source) -> dict[int, np.ndarray]:
        """What each of our filters would keep of the other network's own input to that layer, from
        the centred labels that its gradient sees."""
        bases, labels = {}, self._model.intake.labels
        for own, their in self._paired(other)[1]:
            if not (own.filtering and (found := own.filtering.filter) and _plain(their.lift)):
                continue
            features, spatial = Features(source, their.before), _by_channel(own, their)
            x = features.fields["x"]
            rank = min(len(found.pairs.values), x.shape[-1] if spatial else x.width, source.rows)
            asked = {"rank": rank, "linear": bool(found.linear.size), "flatten": not spatial}
            settings = LayerSettings.parse(asked, "")
            task = LayerTask(own.index or 1, settings, SolverSettings(), "raw", "relu", 0, 0)
            with self._runner.checkpoints.within(f"filter{own.index}"):
                bases[own.index] = replace(task, labels=labels).fit(features, self._runner).basis
        return bases  # type: ignore[return-value]

    def findings(self, steps: Mapping[int, Seen], filters: Mapping[int, np.ndarray]) -> Findings:
        layers, seen = [level.index for level in self._levels], [steps[s] for s in sorted(steps)]
        frobenius, canonical, chance = np.array([list(map(astuple, s.agreements)) for s in seen]).T
        with np.errstate(invalid="ignore", divide="ignore"):
            gain = frobenius / frobenius[:, :1] - 1
        overlap = [[_overlap(s.subspaces.get(i), filters.get(i)) for s in seen] for i in layers]
        measures = {"frobenius": frobenius, "gain": gain, "canonical": canonical, "chance": chance}
        variables = along("layer", layer=layers) | along("step", step=sorted(steps))
        variables |= along("layer", "step", **measures, overlap=overlap)
        return Findings(variables, {"rows": self._source.rows, "stage": self._stage})

    def _paired(self, other: Model) -> tuple[list[FeatureMap], list[tuple[_Level, _Level]]]:
        if math.prod(other.intake.shape) != math.prod(self._model.intake.shape):
            raise InputError("The two models take rows of different shapes. Give two that agree.")
        maps, theirs = _branches(other, "other")
        ours, theirs = ([level for level in each if level.lift] for each in (self._levels, theirs))
        if len(ours) != len(theirs) or not ours:
            raise InputError(
                f"The model has {len(ours)} nonlinear layer(s), and the other has {len(theirs)}. "
                "To compare one of its layers, give that layer's features."
            )
        return maps, list(zip(ours, theirs, strict=True))

    def _compared(self, level: _Level) -> str:
        return level.entering if self._stage == "filtered" and level.filtering else level.leaving

    def _subspace(self, own: _Level, their: _Level, pairing: Pairing) -> np.ndarray | None:
        if not (own.filtering and (lift := _plain(their.lift))):
            return None
        x, count = pairing.field(their.entering), pairing.field(own.entering).shape[-1]
        known = self._known.get(own.index)
        if not (known and np.array_equal(known[0], lift.matrix)):  # a frozen layer's are the same
            channels = x.shape[-1] if _by_channel(own, their) else x.width
            self._known[own.index] = lift.matrix, leading_vectors(lift.matrix, channels, count)
        return self._known[own.index][1]


def twin_alignment(
    task: TrainingTask, source: Source, runner: Runner, stage: str = "lifted"
) -> Findings:
    """Trains the task's network on `source`, and compares it with the task's model on the way."""
    settings, layerwise = task.settings, task.start.start == "vanishing"
    sample = some_rows(source, _SAMPLE_ROWS, split_seed(settings.seed, "alignment"))
    aligner = Aligner(task.model, sample, runner, stage)
    steps = np.linspace(0, settings.steps, 6) if layerwise else np.geomspace(1, settings.steps, 12)
    trained = task.with_snapshots([0, *steps.round()]).fit(source, runner, aligner.with_model)
    found = aligner.findings(trained.snapshots, aligner.filters_on(trained, source))
    turns = (found["step"] - 1) // settings.steps == np.arange(len(found["layer"]))[:, None]
    training = along("layer", "step", training=turns | (not layerwise))
    return replace(found, variables=found.variables | training)


def leading_vectors(matrix: np.ndarray, channels: int, count: int) -> np.ndarray:
    """The leading singular vectors [channel, vector] of weights [tap × channel, unit]."""
    columns = matrix.reshape(-1, channels, matrix.shape[1]).transpose(1, 0, 2).reshape(channels, -1)
    columns, size = columns.astype(np.float64), min(columns.shape)
    wanted, tall = (max(size - count, 0), size - 1), size < channels
    with client_threads(4 * size * columns.size):
        gram = columns.T @ columns if tall else columns @ columns.T
        vectors = scipy.linalg.eigh(gram, subset_by_index=wanted)[1]
    return (np.linalg.qr(columns @ vectors)[0] if tall else vectors).astype(matrix.dtype)


def _branches(model: Model, name: str) -> tuple[list[FeatureMap], list[_Level]]:
    """A level ends with each nonlinear lift, and with a last filter that has none after it."""
    branches: list[FeatureMap] = []
    levels, start, maps, filtering = [], "x", model.maps_before(0), None
    for index, layer in enumerate(model.layers):
        filtering = layer if layer.projection else filtering
        inner = layer.lift.lift if isinstance(layer.lift, ConvLift) else layer.lift
        lift = None if getattr(inner, "activation", None) == "identity" else layer.lift
        own = layer.maps[:-1] if lift else layer.maps
        maps += own
        if lift or (filtering and index == len(model.layers) - 1):
            entering, leaving = f"{name} input {index}", f"{name} output {index}"
            branches.append(Branch(start, fuse(maps), entering))
            branches.append(Branch(entering, (lift,) if lift else (), leaving))
            before = (*model.maps_before(index), *own)
            levels.append(_Level(index, entering, leaving, filtering, lift, before))
            start, maps, filtering = leaving, (), None
    return branches, levels


def _plain(lift: Lift | None) -> RandomLift | None:
    if isinstance(lift, ConvLift):
        return lift.lift
    if isinstance(lift, StructuredLift):
        return lift.dense()
    return lift if isinstance(lift, RandomLift) else None


def _by_channel(own: _Level, their: _Level) -> bool:
    spatial = own.filtering is not None and own.filtering.after_filter is not None
    return spatial or isinstance(their.lift, ConvLift)


def _overlap(left: np.ndarray | None, right: np.ndarray | None) -> float:
    if left is None or right is None or len(left) != len(right):
        return math.nan
    return float(((left.T @ right) ** 2).sum()) / min(left.shape[1], right.shape[1])
