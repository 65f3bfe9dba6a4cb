"""The coordinates in which an estimator works: x as it is, or centred and whitened.

Rows are only centred. The root goes on the vectors that multiply them, and on their sums.
"""

from dataclasses import dataclass

import numpy as np

from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import InputError
from lofistream.features.affine import Project, Standardize
from lofistream.features.base import FeatureMap
from lofistream.linalg.roots import any_inverse_root
from lofistream.multiindex.estimator import Steps
from lofistream.sums.spread import Covariance

ROOT_WORK = 6  # float32 operations, in units of the width cubed


@dataclass(frozen=True)
class Whitening:
    """x becomes (x − mean) @ root. Either may be absent."""

    mean: np.ndarray | None = None
    root: np.ndarray | None = None  # [feature, white feature], without what x does not span

    @classmethod
    def of(
        cls, mean: np.ndarray, covariance: np.ndarray, dtype: np.dtype, rank: int
    ) -> "Whitening":
        """For sums whose products were in `dtype`. The units of the columns do not matter."""
        eps, variances = float(np.finfo(dtype).eps), covariance.diagonal()
        varying = variances > (8 * eps * mean) ** 2
        if not varying.any():
            raise InputError("Every column of x is constant, so it has no direction to find.")
        gains = varying / np.sqrt(np.where(varying, variances, 1))
        with client_threads(ROOT_WORK * len(mean) ** 3):
            root = any_inverse_root(covariance * np.outer(gains, gains), 32 * eps)
        if rank > root.shape[1]:
            raise InputError(
                f"estimator.rank is {rank}, but the columns of x span only {root.shape[1]} "
                "direction(s). Lower it."
            )
        return cls(mean, gains[:, None] * root)

    @property
    def nbytes(self) -> int:
        return 0 if self.root is None else self.root.nbytes

    def width(self, features: int) -> int:
        """How many white features come of so many."""
        return features if self.root is None else self.root.shape[1]

    def centred(self, features: Features) -> Features:
        return features.then(*self._centring(features.fields["x"].dtype))

    def maps(self, dtype: np.dtype, directions: np.ndarray) -> tuple[FeatureMap, ...]:
        """From x to its scores along white `directions`."""
        return *self._centring(dtype), Project(self.outward(directions).astype(dtype, "C"))

    def outward(self, directions: np.ndarray) -> np.ndarray:
        """White directions, among the columns of x."""
        if self.root is None:
            return directions
        if not any(self.root.strides):  # a placeholder
            return placeholder(len(self.root), directions.shape[1])
        return self.root @ directions

    def inward(self, directions: np.ndarray) -> np.ndarray:
        return directions if self.root is None else np.linalg.lstsq(self.root, directions)[0]

    def whitened(self, rows: np.ndarray) -> np.ndarray:
        """Of centred rows, or sums of them."""
        return rows if self.root is None else rows @ self.root.astype(rows.dtype, copy=False)

    def basis(self, directions: np.ndarray) -> np.ndarray:
        """Orthonormal among the columns of x, in the order of the white `directions`."""
        return ordered_basis(self.outward(directions))

    def _centring(self, dtype: np.dtype) -> tuple[FeatureMap, ...]:
        if self.mean is None:
            return ()
        return (Standardize(self.mean, np.ones(len(self.mean)), dtype.name),)


def ordered_basis(columns: np.ndarray) -> np.ndarray:
    """Gram–Schmidt, which keeps each column's sign."""
    basis, triangle = np.linalg.qr(columns)
    return basis * np.where(triangle.diagonal() < 0, -1, 1)


def planned_output(x: Field, rank: int, *, centred: bool) -> tuple[FeatureMap, ...]:
    whitening = Whitening(placeholder(x.width) if centred else None)
    return whitening.maps(x.dtype, placeholder(x.width, rank))


def plan_whitening(
    features: Features, resources: Resources, *, whiten: bool
) -> tuple[Steps, Whitening]:
    """The step that whitens, if any, and a placeholder for what it finds."""
    if not whiten:
        return {}, Whitening()
    x = features.fields["x"]
    seconds = rates.solver_seconds(ROOT_WORK * x.width**3, 1, "cpu")
    client = Client(between=40 * x.width**2, seconds=seconds)
    plan = plan_passes(features, [(_summing(x), 1)], resources, client)
    planned = Whitening(placeholder(x.width), placeholder(x.width, x.width))
    return {"estimator whitening": ("", plan)}, planned


def find_whitening(features: Features, runner: Runner, rank: int, *, whiten: bool) -> Whitening:
    if not whiten:
        return Whitening()
    x = features.fields["x"]
    ((_, plan),) = plan_whitening(features, runner.resources, whiten=True)[0].values()
    runner.progress.step("estimator: whitening")
    with Stream(features, plan, runner) as stream:

        def compute() -> Whitening:
            (scatter,) = stream.run(_summing(x))
            return Whitening.of(scatter.mean, scatter.matrix / scatter.rows, x.dtype, rank)

        return stream.once("whitening", compute)


def _summing(x: Field) -> Pass:
    return Pass((Covariance(("x",), x.dtype.name),))
