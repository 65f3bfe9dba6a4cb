"""The coordinates in which an estimator works: x as it is, or centred and whitened."""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.features.affine import Project, Standardize
from lofistream.features.base import FeatureMap
from lofistream.lofi.layers.routes import check_rank
from lofistream.multiindex.estimator import Setup, Steps
from lofistream.sums.spread import Covariance


@dataclass(frozen=True)
class Frame:
    """x becomes (x − mean) @ root. Either may be absent."""

    mean: np.ndarray | None = None
    root: np.ndarray | None = None  # [feature, coordinate], without what x does not span

    @classmethod
    def planned(cls, x: Field, *, whiten: bool) -> "Frame":
        return cls(placeholder(x.width), placeholder(x.width, x.width)) if whiten else cls()

    @classmethod
    def whitening(cls, mean: np.ndarray, covariance: np.ndarray, dtype: np.dtype) -> "Frame":
        """For sums whose products were in `dtype`. The units of the columns do not matter."""
        eps, variances = float(np.finfo(dtype).eps), covariance.diagonal()
        varying = variances > (8 * eps * mean) ** 2
        if not varying.any():
            raise InputError("Every column of x is constant, so it has no direction to find.")
        gains = varying / np.sqrt(np.where(varying, variances, 1))
        with client_threads(20 * len(mean) ** 3):
            values, vectors = np.linalg.eigh(covariance * np.outer(gains, gains))
        kept = values > 32 * eps * values[-1]
        return cls(mean, gains[:, None] * vectors[:, kept] / np.sqrt(values[kept]))

    def maps(self, dtype: np.dtype, matrix: np.ndarray | None = None) -> tuple[FeatureMap, ...]:
        """From x to the frame's coordinates, times any `matrix`."""
        matrix = self.root if matrix is None else self.outward(matrix)
        maps: tuple[FeatureMap, ...] = ()
        if self.mean is not None:
            maps = (Standardize(self.mean, np.ones(len(self.mean)), dtype.name),)
        if matrix is None:
            return maps
        real = any(matrix.strides)  # a placeholder must go on taking no memory
        matrix = matrix.astype(dtype, "C") if real else placeholder(*matrix.shape, dtype=dtype)
        return *maps, Project(matrix)

    def outward(self, directions: np.ndarray) -> np.ndarray:
        """The frame's directions, among the columns of x."""
        return directions if self.root is None else self.root @ directions

    def inward(self, directions: np.ndarray) -> np.ndarray:
        if self.root is None:
            return directions
        return np.linalg.lstsq(self.root, directions)[0]

    def basis(self, directions: np.ndarray) -> np.ndarray:
        """Orthonormal among the columns of x, in the order of the frame's `directions`."""
        basis, triangle = np.linalg.qr(self.outward(directions))
        return basis * np.where(triangle.diagonal() < 0, -1, 1)


def planned_output(x: Field, rank: int, *, centred: bool) -> tuple[FeatureMap, ...]:
    frame = Frame(placeholder(x.width) if centred else None)
    return frame.maps(x.dtype, placeholder(x.width, rank))


def check_sizes(features: Features, setup: Setup, rank: int, *, whiten: bool) -> None:
    width, rows = features.fields["x"].width, features.rows
    if (labels := setup.labels.encoded.width) > 1:
        raise InputError(
            f"A multi-index estimator needs one label a row, but y has {labels}. Choose one."
        )
    check_rank(rank, width, rows, "estimator.rank")
    if whiten and rows <= width + 1:
        raise InputError(
            f"Whitening {width:,} features needs more rows than that, but there are {rows:,}. "
            "Set whiten = false, which takes x to be white already."
        )


def plan_frame(features: Features, resources: Resources, *, whiten: bool) -> tuple[Steps, Features]:
    """The step that whitens, if any, and features with the costs of those after it."""
    if not whiten:
        return {}, features
    x = features.fields["x"]
    work, client = Pass((Covariance(("x",), x.dtype.name),)), Client(between=40 * x.width**2)
    plan = plan_passes(features, [(work, 1)], resources, client)
    planned = Frame.planned(x, whiten=True).maps(x.dtype)
    return {"estimator whitening": ("", plan)}, features.then(*planned)


def fit_frame(features: Features, runner: Runner, rank: int, *, whiten: bool) -> Frame:
    if not whiten:
        return Frame()
    dtype = features.fields["x"].dtype
    ((_, plan),) = plan_frame(features, runner.resources, whiten=True)[0].values()
    runner.progress.step("estimator: whitening")
    with Stream(features, plan, runner) as stream:

        def compute() -> Frame:
            scatter = stream.sum(Covariance(("x",), dtype.name))
            return Frame.whitening(scatter.mean, scatter.matrix / scatter.rows, dtype)

        return spanning(stream.once("frame", compute), rank)


def spanning(frame: Frame, rank: int) -> Frame:
    if frame.root is not None and rank > (spanned := frame.root.shape[1]):
        raise InputError(
            f"estimator.rank is {rank}, but the columns of x span only {spanned} direction(s). "
            "Lower it."
        )
    return frame
