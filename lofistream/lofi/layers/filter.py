"""The filter: the direction of u = Ê[w z], and the leading eigenvectors of C = Ê[w z zᵀ].

Vector labels have a u and a C for each contrast: then the span of the u, and M = Σ_a C_a².
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lofistream.arrays.device import Array, to_device, to_host
from lofistream.engine.passes import Pass, Statistic
from lofistream.engine.progress import Progress
from lofistream.engine.resources import client_threads
from lofistream.engine.stream import Stream
from lofistream.linalg.convergence import Verdict
from lofistream.linalg.lanczos import Eigenpairs, State
from lofistream.linalg.operator import BelowRounding, Deflated, SymmetricOperator
from lofistream.linalg.orthogonal import fix_signs, orthonormalize_in_order
from lofistream.linalg.tiers import in_tiers
from lofistream.lofi.layers.routes import Route, first_order, quadratics
from lofistream.lofi.layers.significance import Significance
from lofistream.lofi.settings import LayerSettings
from lofistream.sums.contrasts import Contrasts, StreamedSquares
from lofistream.sums.operators import StreamedMoment

# u counts as zero below this share of its bound, √(Ê w² · Ê‖z‖²).
_VANISHING = 1e-7


@dataclass(frozen=True)
class Filter:
    linear: np.ndarray  # [feature, direction]: u/‖u‖, a basis of the u of vector labels, or none
    pairs: Eigenpairs
    route: str
    passes: int
    noise_edge: float | None = None
    significant: int | None = None  # how many leading directions are real
    tensor_cores: bool = False  # whether TF32 products found it
    significance: Significance | None = None  # where those two come from; older records lack it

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
        return replace(self, pairs=pairs)

    def tested(self, found: Significance) -> "Filter":
        return replace(self, noise_edge=found.edge, significant=found.count, significance=found)

    def doubt(self, subject: str, setting: str) -> str | None:
        """A warning, if the directions are less than what was asked for."""
        pairs, rank = self.pairs, len(self.pairs.values)
        if self.significant == 0:
            beyond = " beyond its linear direction" * bool(self.linear.size)
            if (test := self.significance) and test.strengths[0] > test.edges[0]:
                return (
                    f"{subject} found nothing{beyond} that holds on held-out rows: its leading "
                    "eigenvector may only fit the noise that earlier layers have learnt."
                )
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
    lanczos, rounded, contrasts = route.lanczos, route.tensor_cores, route.contrasts
    state = lanczos.start(stream.device)
    removed = state.basis[:, :0].copy()

    def streamed() -> StreamedMoment | StreamedSquares:
        if contrasts:
            return StreamedSquares(stream, route.view, contrasts, removed)
        return StreamedMoment(stream, route.view, tensor_cores=rounded)

    # The first pass finds u together with C, or with C's first product unless that must wait for u.
    first = first_order(route.view) if layer.linear else ()
    second: tuple[Statistic[Any], ...] = ()
    if route.name == "dense":
        second = quadratics(contrasts, lanczos.dimension)
    elif lanczos.goal.rank and not (layer.linear and layer.deflate):
        second = (streamed().statistic(lanczos.next_block(state)),)
    progress.step(f"{subject}: pass 1, {route.name} route")
    weighing = contrasts.maps if contrasts and first else ()
    sums = stream.run_on_device(Pass(second + first, weighing, tensor_cores=rounded))

    linear = np.zeros((lanczos.dimension, 0))
    if first:
        with client_threads(20 * sums[-3].size * min(sums[-3].shape)):
            linear = _directions(contrasts, *to_host(sums[-3:]))
    rank = min(lanczos.goal.rank + (layer.linear and not linear.size), lanczos.dimension)
    if not rank:
        nothing = Eigenpairs(np.zeros(0), linear[:, :0], np.zeros(0), 0, True, 0, 0)
        return Filter(linear, nothing, route.name, stream.passes)
    if layer.deflate:
        removed = to_device(linear, stream.device)
    operator: SymmetricOperator = streamed()
    exact: SymmetricOperator = StreamedMoment(stream, route.view)
    if route.name == "dense":
        with client_threads(route.work):
            operator = contrasts.squares(sums[: len(second)], removed) if contrasts else sums[0]
    elif second:
        state = lanczos.advance(state, streamed().completed(sums[0]))
    del sums
    if removed.size:
        operator, exact = Deflated(operator, removed), Deflated(exact, removed)

    def report(state: State, verdict: Verdict) -> None:
        if route.name != "dense":
            progress.step(
                f"{subject}: {verdict.resolved} of {rank} resolved after pass {stream.passes}"
            )

    def solve(operator: SymmetricOperator, state: State, found: int, steps: int) -> Eigenpairs:
        """For the directions after the first `found`, with `steps` taken already."""
        solver = replace(lanczos, goal=replace(lanczos.goal, rank=rank - found))
        most, checking = max(route.max_steps - steps, 1), exact if rounded else None

        def run() -> Eigenpairs:
            with client_threads(route.work), stream.keeping("lanczos") as keeper:
                return solver.solve(operator, state, most, report, checking, keeper)

        return stream.once(f"{route.name}-{found}" + "-tf32" * rounded, run)

    def beyond(strong: np.ndarray, steps: int) -> Eigenpairs:
        weak = Deflated(operator, to_device(strong, stream.device))
        return solve(weak, lanczos.start(stream.device), strong.shape[1], steps)

    pairs = solve(operator, state, 0, 0)
    if contrasts and route.name != "dense" and stream.features.fields["x"].dtype == np.float32:
        pairs = in_tiers(pairs, beyond)
    pairs = _strengths(pairs) if contrasts else pairs
    return Filter(linear, pairs, route.name, stream.passes, tensor_cores=rounded)


def _directions(
    contrasts: Contrasts | None,
    u: np.ndarray,
    feature_square: np.ndarray,
    weight_square: np.ndarray,
) -> np.ndarray:
    """An orthonormal basis of the rows of u [label, feature], strongest first."""
    least = _VANISHING * math.sqrt(feature_square[0] * weight_square[0])
    if contrasts:
        _, sizes, right = np.linalg.svd(u, full_matrices=False)
        return fix_signs(right[: min(np.count_nonzero(sizes > least), contrasts.rank)].T)
    length = float(np.linalg.norm(u))
    return u.T / length if length > least else u.T[:, :0]


def _strengths(pairs: Eigenpairs) -> Eigenpairs:
    """M's eigenvalues as their roots, which are in C's units, each with a bound on its error."""
    values, most = np.sqrt(pairs.values.clip(0)), np.sqrt(pairs.residuals)
    residuals = pairs.residuals / np.maximum(values, most).clip(np.finfo(float).tiny)
    return replace(pairs, values=values, residuals=residuals)
