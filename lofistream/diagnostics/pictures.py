"""Pictures of what a model finds in images: patch filters, activation maps and pixel importance."""

import math
from dataclasses import dataclass

import numpy as np

from lofistream.data.selection import Subset
from lofistream.data.source import Source
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import run_once
from lofistream.errors import InputError
from lofistream.features.affine import Project, Standardize
from lofistream.features.convolution import ConvLift, Patches
from lofistream.features.lift import RandomLift
from lofistream.features.positions import Pool
from lofistream.features.weights import Weigh
from lofistream.linalg.orthogonal import fix_signs
from lofistream.lofi.layers.describing import shape_text
from lofistream.lofi.layers.routes import quadratics
from lofistream.lofi.models.model import Model
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.positions import OverSlabs, Positions
from lofistream.sums.rows import Collect
from lofistream.sums.sensitivity import Sensitivity

MOST_COLOURS = 4
_FILTERS, _EXAMPLES, _WEIGHED_DIRECTIONS = 9, 6, 32
_SMOOTH_FREQUENCY = 0.15  # in cycles a pixel


@dataclass(frozen=True)
class PatchFilters:
    filters: np.ndarray  # [colour, direction, height, width], each of unit norm
    eigenvalues: np.ndarray  # [colour, direction]; for vector labels, the roots of M's
    patches: int  # that were summed


@dataclass(frozen=True)
class ActivationMaps:
    images: np.ndarray  # [example, height, width, colour], as stored
    labels: tuple[str, ...]
    layers: tuple[int, ...]
    features: tuple[int, ...]  # the column of V that each layer shows
    maps: tuple[np.ndarray, ...]  # for each layer, [example, height, width]


@dataclass(frozen=True)
class Importance:
    layers: tuple[int, ...]
    maps: np.ndarray  # [layer, *the shape of x]: Σ_j |λ_j| Ê|∂g_j/∂x| / Σ_j |λ_j|
    rows: int

    def smoothed(self) -> np.ndarray:
        """For images: the mean of the colours, without high frequencies, stretched to [0, 1]."""
        down, across = map(np.fft.fftfreq, self.maps.shape[1:3])
        mask = (1 + np.hypot(down[:, None], across) / _SMOOTH_FREQUENCY) ** -3
        maps = np.fft.ifft2(np.fft.fft2(self.maps.mean(axis=-1)) * mask).real
        maps -= maps.min(axis=(1, 2), keepdims=True)
        return maps / maps.max(axis=(1, 2), keepdims=True).clip(np.finfo(float).tiny)


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and min(shape[:2]) > 1 and shape[2] <= MOST_COLOURS


def patch_filters(
    model: Model,
    train: Source,
    weighing: tuple[Weigh, Contrasts | None],
    runner: Runner,
    most_patches: int = 2**20,
) -> PatchFilters:
    """The leading eigenvectors of C over the standardised patches of each colour on its own.

    Patches have the size of the first convolution's, or else 3 × 3. Past `most_patches`, each
    image gives a random few.
    """
    (*sides, colours), (weigh, contrasts) = _image_shape(model), weighing
    features = Features(train, (weigh, model.intake.first_map))
    lifts = [layer.lift for layer in model.layers if isinstance(layer.lift, ConvLift)]
    sizes = lifts[0].patches.kernel if lifts and lifts[0].patches.taps > 1 else (3, 3)
    kernel = tuple(map(min, sizes, sides, (11, 11)))
    patches = Patches(tuple(sides), kernel, (1, 1), "valid")
    # A convolution with the identity for weights leaves each patch as it is.
    width, dtype = patches.taps * colours, features.fields["x"].dtype
    copy = RandomLift(np.eye(width, dtype=dtype), None, "identity", 1.0)
    features = features.then(ConvLift(copy, patches, Pool((1, 1), "max")))
    features, positions = Positions.of(features, math.ceil(most_patches / train.rows), seed=0)
    work = positions.over(Pass(quadratics(contrasts, width)))
    (sums,) = run_once(features, work, runner, "summing the patches")
    moments = np.array([*contrasts.matrices(sums)] if contrasts else sums)
    filters, eigenvalues = [], []
    for colour in range(colours):
        own = moments[:, colour::colours, colour::colours]
        values, vectors = np.linalg.eigh((own @ own).sum(axis=0) if contrasts else own[0])
        values = np.sqrt(values.clip(0)) if contrasts else values
        leading = np.argsort(-abs(values), kind="stable")[:_FILTERS]
        filters.append(fix_signs(vectors[:, leading]).T.reshape(-1, *kernel))
        eigenvalues.append(values[leading])
    return PatchFilters(np.array(filters), np.array(eigenvalues), train.rows * positions.count)


def activation_maps(
    model: Model, rows: Source, runner: Runner, feature: int | None = None
) -> ActivationMaps:
    """One channel of each filtered map, before pooling, for a few `rows` with labels as stored.

    `feature` is a column of V, or the last where there are fewer; by default the first eigenvector.
    """
    _image_shape(model)
    layers = [
        (index, layer.basis.shape[1], layer.filter.linear.shape[1])
        for index, layer in enumerate(model.layers)
        if layer.after_filter is not None and layer.filter and layer.basis is not None
    ]
    if not layers:
        raise InputError("Activation maps need a filter that acts on each position of a map.")
    chosen = Subset(rows, min(_EXAMPLES, rows.rows), seed=0)
    (images,) = run_once(Features(chosen.only("x")), Pass((Collect("x"),)), runner)
    labels = chosen.only("y").reader()(0, chosen.rows)["y"].reshape(chosen.rows, -1)
    examples = open_data(images := images.reshape(-1, *model.intake.shape), y=None)
    columns, maps = [], []
    for index, count, linear in layers:
        columns.append(min(linear if feature is None else feature, count - 1))
        features = Features(examples, model.feature_maps(index, "unpooled"))
        maps.append(run_once(features, Pass((Collect("x"),)), runner)[0][..., columns[-1]])
    names = tuple(", ".join(map(_label_text, row)) for row in labels.tolist())
    indexes = tuple(index for index, *_ in layers)
    return ActivationMaps(images, names, indexes, tuple(columns), tuple(maps))


def input_importance(model: Model, rows: Source, runner: Runner) -> Importance:
    """How much each entry of x, standardised, moves the leading features of each dense filter.

    It covers the filters that follow nothing but filters, whitening and random lifts.
    """
    statistics = {}
    for index, layer in enumerate(model.layers):
        steps = model.maps_before(index)[1:]
        plain = all(isinstance(step, Project | Standardize | RandomLift) for step in steps)
        values, vectors = layer.eigenvalues, layer.vectors
        if not plain or layer.after_filter is not None:
            break
        if values is not None and vectors is not None and values.any():
            weights = abs(values[: min(_WEIGHED_DIRECTIONS, vectors.shape[1])])
            block = (vectors[:, : len(weights)] * (weights / weights.sum())).T
            statistics[index] = Sensitivity(steps, block)
    if not statistics:
        raise InputError("Importance needs a dense filter after nothing but random lifts.")
    features = Features(rows.only("x"), (model.intake.first_map,))
    work = Pass(tuple(OverSlabs((each,), ()) for each in statistics.values()))
    sums = run_once(features, work, runner, "finding the inputs that matter")
    maps = np.reshape(sums, (len(statistics), *model.intake.shape))
    return Importance(tuple(statistics), maps, rows.rows)


def _image_shape(model: Model) -> tuple[int, ...]:
    if not is_image(shape := model.intake.shape):
        raise InputError(
            f"Pictures need rows that are height × width × at most {MOST_COLOURS} colours, "
            f"but these are {shape_text(shape)}."
        )
    return shape


def _label_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value.decode() if isinstance(value, bytes) else str(value)
