"""The filter: the direction of u = Ê[w z], and the leading eigenvectors of C = Ê[w z zᵀ]."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lofistream.arrays.device import Array, to_device, to_host
from lofistream.engine.passes import Pass
from lofistream.engine.progress import Progress
from lofistream.engine.resources import client_threads
from lofistream.engine.stream import Stream
from lofistream.linalg.convergence import Verdict
from lofistream.linalg.lanczos import Eigenpairs, State
from lofistream.linalg.operator import BelowRounding, Deflated, SymmetricOperator
from lofistream.linalg.orthogonal import orthonormalize_in_order
from lofistream.lofi.routes import Route, first_order
from lofistream.lofi.settings import LayerSettings
from lofistream.sums.moments import Quadratic
from lofistream.sums.operators import StreamedMoment

# u counts as zero below this share of its bound, √(Ê w² · Ê‖z‖²).
_VANISHING = 1e-7


@dataclass(frozen=True)
class Filter:
    linear: np.ndarray  # u/‖u‖ as [feature, 1], or [feature, 0] without one
    pairs: Eigenpairs
    route: str
    passes: int
    noise_edge: float | None = None
    significant: int | None = None  # how many eigenvalues are beyond the edge
    tensor_cores: bool = False  # whether TF32 products found it

    def leading(self, rank: int) -> "Filter":
        """The same filter with only its first `rank` eigenpairs."""
        pairs = self.pairs
        pairs = replace(
            pairs,
            values=pairs.values[:rank],
            vectors=pairs.vectors[:, :rank],
            residuals=pairs.residuals[:rank],
            resolved=min(pairs.resolved, rank),
            numerical_rank=min(pairs.numerical_rank, rank),
        )
        return replace(
            self, pairs=pairs, significant=self.significant and min(self.significant, rank)
        )

    def against(self, edge: float, order: str) -> "Filter":
        strengths = np.abs(self.pairs.values) if order == "magnitude" else self.pairs.values
        return replace(self, noise_edge=edge, significant=int((strengths > edge).sum()))

    def doubt(self, subject: str, setting: str) -> str | None:
        """A warning, if the directions are less than what was asked for."""
        pairs, rank = self.pairs, len(self.pairs.values)
        if self.significant == 0:
            beyond = " beyond its linear direction" * bool(self.linear.size)
            return (
                f"{subject} found nothing{beyond}: its leading eigenvalue, "
                f"{pairs.values[0]:.3g}, is inside the noise edge, {self.noise_edge:.3g}, that "
                "random labels reach. Its eigenvectors are noise; more rows may reveal some."
            )
        if not pairs.converged:
            return (
                f"{subject} did not converge in {self.passes} passes: {pairs.resolved} of {rank} "
                f"directions are resolved, and the largest residual is {pairs.residuals.max():.3g} "
                f"beside a leading eigenvalue of {pairs.values[0]:.3g}. Raise {setting}."
            )
        if pairs.numerical_rank < rank:
            return (
                f"{subject} found only {pairs.numerical_rank} of {rank} eigenvalues above rounding "
                "error; the other directions are arbitrary. Lower the rank."
            )
        return None


def filter_basis(linear: Array, vectors: Array, dtype: np.dtype) -> np.ndarray:
    """V: the linear direction and then the others, made orthonormal in that order."""
    basis = orthonormalize_in_order(linear, vectors, math.sqrt(np.finfo(dtype).eps))
    return to_host(basis.astype(dtype, order="C"))


def find_filter(
    stream: Stream, route: Route, layer: LayerSettings, progress: Progress, subject: str
) -> Filter:
    def rounded() -> Filter | Literal[False]:
        try:
            return _solve(stream, route, layer, progress, subject)
        except BelowRounding:
            progress.note(f"{subject}: TF32 moved a direction past the tolerance; using float32.")
            return False

    if route.tensor_cores and (found := stream.once("tf32", rounded)):
        return found
    return _solve(stream, route.without_tensor_cores(), layer, progress, subject)


def _solve(
    stream: Stream, route: Route, layer: LayerSettings, progress: Progress, subject: str
) -> Filter:
    lanczos, rounded = route.lanczos, route.tensor_cores
    streamed = StreamedMoment(stream, route.view, tensor_cores=rounded)
    state = lanczos.start(stream.device)
    operator: SymmetricOperator = streamed
    exact: SymmetricOperator = StreamedMoment(stream, route.view)

    # The first pass finds u together with C, or with C's first product unless that must wait for u.
    statistics = first_order(route.view) if layer.linear else ()
    waits = not lanczos.goal.rank or (layer.linear and layer.deflate)
    progress.step(f"{subject}: pass 1, {route.name} route")
    if route.name == "dense":
        *sums, operator = stream.run_on_device(
            Pass((*statistics, Quadratic()), tensor_cores=rounded)
        )
    elif not waits:
        work = Pass(
            (*statistics, streamed.statistic(lanczos.next_block(state))), tensor_cores=rounded
        )
        *sums, product = stream.run_on_device(work)
        state = lanczos.advance(state, product)
    else:
        sums = stream.run(Pass(statistics))

    linear = _direction(*to_host(sums)) if layer.linear else np.zeros((lanczos.dimension, 0))
    rank = min(lanczos.goal.rank + (layer.linear and not linear.size), lanczos.dimension)
    if not rank:
        nothing = Eigenpairs(np.zeros(0), linear[:, :0], np.zeros(0), 0, True, 0, 0)
        return Filter(linear, nothing, route.name, stream.passes)
    if layer.deflate and linear.size:
        removed = to_device(linear, stream.device)
        operator, exact = Deflated(operator, removed), Deflated(exact, removed)

    def report(state: State, verdict: Verdict) -> None:
        if route.name != "dense":
            progress.step(
                f"{subject}: {verdict.resolved} of {rank} resolved after pass {stream.passes}"
            )

    lanczos = replace(lanczos, goal=replace(lanczos.goal, rank=rank))
    with client_threads(route.work), stream.keeping(route.name + "-tf32" * rounded) as keeper:
        checking = exact if rounded else None
        pairs = lanczos.solve(operator, state, route.max_steps, report, checking, keeper)
    return Filter(linear, pairs, route.name, stream.passes, tensor_cores=rounded)


def _direction(u: np.ndarray, feature_square: np.ndarray, weight_square: np.ndarray) -> np.ndarray:
    length = float(np.linalg.norm(u))
    if length <= _VANISHING * math.sqrt(feature_square[0] * weight_square[0]):
        return u.T[:, :0]
    return u.T / length
