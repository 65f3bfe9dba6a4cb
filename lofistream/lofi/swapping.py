"""One round of backward correction: which filter columns go, and what takes their place."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.errors import BudgetError
from lofistream.features.reversible import Backward, Reread, Weights
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.lofi.settings import SolverSettings
from lofistream.naming import split_seed
from lofistream.sums.crosses import Cross, Squares
from lofistream.sums.spread import Spread

LEAST_COLUMNS = 4  # so that two swaps of a column each leave half of them
_STEPS = 3  # of Lanczos by default: any directions near the leading ones will do


@dataclass(frozen=True)
class _Layer:
    """A layer within a round."""

    weights: Weights
    sizes: np.ndarray  # √Ê g² of each column
    importance: np.ndarray  # infinite for a column that this round has made

    def weakest(self, count: int) -> np.ndarray:
        """The least important columns, short of leaving under half of them to the forward fit."""
        order = np.argsort(self.importance, kind="stable")
        forward = self.weights.forward[order]
        spare = forward.sum() - math.ceil(len(order) / 2)
        return order[~forward | (forward.cumsum() <= spare)][:count]

    def swapped(
        self,
        columns: np.ndarray,
        vectors: np.ndarray,
        squares: np.ndarray,
        rows: np.ndarray,
        step: float,
    ) -> "_Layer":
        """`vectors`, of mean `squares`, are sized by the forward columns that stay. Sizing them
        by earlier corrections would let `step` compound from round to round."""
        weights, sizes, importance = self.weights, self.sizes.copy(), self.importance.copy()
        basis, matrix, forward = (
            a.copy() for a in (weights.basis, weights.matrix, weights.forward)
        )
        forward[columns], importance[columns] = False, np.inf
        sizes[columns] = step * sizes[forward].mean() * (squares > 0)
        basis[:, columns] = vectors * (sizes[columns] / np.sqrt(np.where(squares > 0, squares, 1)))
        matrix[columns] = rows
        return _Layer(Weights(basis, matrix, weights.scale, forward), sizes, importance)

    def rescaled(self) -> Weights:
        """With the c that gives pre-activations of mean square 1 again."""
        weights, scale = self.weights, float(np.linalg.norm(self.sizes)) or 1.0
        return replace(weights, matrix=weights.matrix * (weights.scale / scale), scale=scale)


@dataclass(frozen=True)
class _Gradient:
    """A = Ê[δ zᵀ] at one boundary. As an operator it is AᵀA, for its right singular vectors."""

    stream: Stream
    index: int
    formed: Array | None

    def __matmul__(self, block: Array) -> Array:
        if self.formed is not None:
            return matmul(self.formed.T, matmul(self.formed, block))
        signal, z = _names(self.index)
        dtype = self.stream.features.fields[z].dtype
        for left, right in ((signal, z), (z, signal)):
            work = Pass((Cross(left, right, block.astype(dtype, order="C")),))
            (block,) = self.stream.run_on_device(work)
        return block


@dataclass(frozen=True)
class Swapping:
    backward: Backward
    fraction: float
    step: float
    solver: SolverSettings
    lift_seed: int
    solver_seed: int

    def plan(self, features: Features, resources: Resources) -> tuple[str, Plan]:
        """Forming each A takes one pass, and pays where the rows' signals cannot be cached."""
        plans, refusals, route = [], [], self.solver.route
        for name in ["matrix-free", "dense"] if route == "auto" else [route]:
            try:
                plans.append((name, self._plan(name, features.then(self.backward), resources)))
            except BudgetError as error:
                refusals.append(error)
        if not plans:
            raise refusals[0]
        return min(plans, key=lambda each: each[1].estimate.seconds)

    def run(self, features: Features, runner: Runner) -> tuple[Weights, ...]:
        """The new weights. Every boundary reads the signal of the network as the round began."""
        route, plan = self.plan(features, runner.resources)
        with Stream(features.then(self.backward), plan, runner) as stream:
            spreads = stream.once("columns", partial(stream.run, self._measuring))
            squares = [each.variance + each.mean**2 for each in spreads]
            layers = [
                _Layer(weights, np.sqrt(sizes), importance)
                for weights, sizes, importance in zip(
                    self.backward.weights, squares[::2], squares[1::2], strict=True
                )
            ]
            for index in reversed(range(len(layers) - 1)):
                swap = partial(self._swap, stream, route, index, *layers[index : index + 2])
                layers[index : index + 2] = stream.once(f"boundary{index}", swap)
        return tuple(layer.rescaled() for layer in layers)

    def _swap(
        self, stream: Stream, route: str, index: int, lower: _Layer, upper: _Layer
    ) -> tuple[_Layer, _Layer]:
        signal, z = _names(index)
        below, above = self.backward.layers[index : index + 2]
        dtype = lower.weights.basis.dtype
        right = stream.once("right", partial(self._right_vectors, stream, route, index))
        if not (count := right.shape[1]):  # nothing is left to explain
            return lower, upper
        left, squares = stream.run(Pass((Cross(signal, z, right), Squares(z, right))))
        left /= np.linalg.norm(left, axis=0)

        # The lower layer reads the inputs that the signal depends on,
        rng = np.random.default_rng(split_seed(self.lift_seed, index))
        entries = rng.standard_normal((count, lower.weights.matrix.shape[1]), np.float32)
        columns, rows = lower.weakest(count), below.rows(lower.weights, entries.astype(dtype))
        lower = lower.swapped(columns, right, squares, rows, self.step)

        # and the upper one gets what of its output predicts the signal, paired with those units.
        reread = (Reread(index, below, lower.weights, columns),)
        (paired,) = stream.run(Pass((Cross("x", signal, left.astype(dtype)),), reread))
        paired = (paired / (np.abs(paired).max() or 1)).astype(dtype)
        (squares,) = stream.run(Pass((Squares("x", paired),), reread))
        rows = above.rows(upper.weights, math.sqrt(len(left)) * left.T)
        return lower, upper.swapped(upper.weakest(count), paired, squares, rows, self.step)

    def _right_vectors(self, stream: Stream, route: str, index: int) -> np.ndarray:
        lanczos, formed = self._lanczos(index), None
        if route == "dense":
            (formed,) = stream.run_on_device(Pass((Cross(*_names(index)),)))
        steps = max(self.solver.max_passes // 2, 1) if self.solver.tolerance else _STEPS
        with client_threads(self._work(route, index)), stream.keeping(route) as keeper:
            operator = _Gradient(stream, index, formed)
            pairs = lanczos.solve(operator, lanczos.start(stream.device), steps, keeper=keeper)
        vectors = pairs.vectors[:, : pairs.numerical_rank]
        return vectors.astype(self.backward.coefficients.dtype, order="C")

    @property
    def _measuring(self) -> Pass:
        places = range(len(self.backward.layers))
        return Pass(tuple(Spread(f"{name}{i}") for i in places for name in ("filtered", "effect")))

    def _lanczos(self, index: int) -> Lanczos:
        lower, upper = self.backward.weights[index : index + 2]
        columns, inputs = min(len(lower.matrix), len(upper.matrix)), len(lower.basis)
        count = min(max(round(self.fraction * columns), 1), columns // LEAST_COLUMNS)
        rounding = max((8 * float(np.finfo(lower.basis.dtype).eps)) ** 1.5, 1e-13)
        goal = Goal(count, "largest", self.solver.tolerance or 1e-2, None, rounding)
        block = min(count + 8, inputs)
        capacity = Lanczos.least_capacity(inputs, count, block)
        return Lanczos(goal, inputs, block, capacity, split_seed(self.solver_seed, index))

    def _work(self, route: str, index: int) -> float:
        """Of a Lanczos step, in float32 operations."""
        lanczos, units = self._lanczos(index), self.backward.weights[index + 1].matrix.shape[1]
        rows = 16 * lanczos.capacity + 8 * units * (route == "dense")
        return rows * lanczos.dimension * lanczos.block + 12 * lanczos.capacity**3

    def _plan(self, route: str, features: Features, resources: Resources) -> Plan:
        passes, held, work = [(self._measuring, 1)], 0, 0.0
        backward, dtype = self.backward, self.backward.coefficients.dtype
        steps = _STEPS * (4 if self.solver.tolerance else 1)
        for index, weights in enumerate(backward.weights[:-1]):
            (signal, z), lanczos = _names(index), self._lanczos(index)
            block, left, paired = (
                placeholder(rows, lanczos.block, dtype=dtype)
                for rows in (
                    lanczos.dimension,
                    features.fields[signal].width,
                    weights.matrix.shape[1],
                )
            )
            columns = placeholder(lanczos.goal.rank, dtype=np.int64)
            reread = (Reread(index, backward.layers[index], weights, columns),)
            if route == "dense":
                passes.append((Pass((Cross(signal, z),)), 1))
            else:
                passes += [
                    (Pass((c,)), steps) for c in (Cross(signal, z, block), Cross(z, signal, left))
                ]
            passes += [
                (Pass((Cross(signal, z, block), Squares(z, block))), 1),
                (Pass((Cross("x", signal, left),), reread), 1),
                (Pass((Squares("x", paired),), reread), 1),
            ]
            held = max(held, lanczos.nbytes + 32 * (left.size + paired.size))
            work += steps * self._work(route, index)
        seconds = rates.solver_seconds(work, steps * len(backward.layers), resources.device)
        return plan_passes(features, passes, resources, Client(held, 0, seconds))


def _names(index: int) -> tuple[str, str]:
    """Of δ and z at a boundary."""
    return f"signal{index}", f"input{index}"
