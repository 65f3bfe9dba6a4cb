"""One round of backward correction: which filter columns go, and what takes their place."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lofistream.arrays.device import Array
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import placeholder
from lofistream.engine import rates
from lofistream.engine.choosing import all_fitting
from lofistream.engine.passes import Features
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream
from lofistream.features.backward import Backward, Reread
from lofistream.features.reversible import Reversible, Weights
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.lofi.correction.signals import Signals
from lofistream.lofi.layers.routes import route_names
from lofistream.lofi.settings import SolverSettings
from lofistream.naming import split_seed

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
        matrix.reshape(weights.taps, len(forward), -1)[:, columns] = rows
        return _Layer(Weights(basis, matrix, weights.scale, forward), sizes, importance)

    def rescaled(self, lift: Reversible, before: "_Layer") -> Weights:
        """With the c that gives the pre-activations their old mean square again."""
        weights, scale = self.weights, lift.scale(self.weights, before.sizes, self.sizes)
        return replace(weights, matrix=weights.matrix * (weights.scale / scale), scale=scale)


@dataclass(frozen=True)
class _Gradient:
    """A = Ê[δ zᵀ] at one boundary. As an operator it is AᵀA, for its right singular vectors."""

    signals: Signals
    stream: Stream
    index: int
    formed: Array | None

    def __matmul__(self, block: Array) -> Array:
        if self.formed is not None:
            return matmul(self.formed.T, matmul(self.formed, block))
        signals, dtype = self.signals, self.signals.backward.coefficients.dtype
        for product in (signals.gradient, signals.transposed):
            work = product(self.index, block.astype(dtype, order="C"))
            (block,) = signals.run_on_device(self.stream, work)
        return block


@dataclass(frozen=True)
class Swapping:
    """Boundaries are numbered as in `Signals`, from `backward.lowest`."""

    backward: Backward
    features: Features
    fraction: float
    step: float
    solver: SolverSettings
    lift_seed: int
    solver_seed: int

    def plan(self, resources: Resources) -> tuple[str, Plan]:
        """Forming each A takes one pass, and pays where the rows' signals cannot be cached."""
        routes = route_names(self.solver.route)[::-1]
        plans = all_fitting(routes, lambda route: (route, self._plan(route, resources)))
        return min(plans, key=lambda each: each[1].estimate.seconds)

    def run(self, runner: Runner) -> tuple[Weights, ...]:
        """The new weights. Every boundary reads the signal of the network as the round began."""
        (route, plan), signals = self.plan(runner.resources), self._signals
        with Stream(signals.streamed, plan, runner) as stream:
            spreads = stream.once("columns", partial(signals.run, stream, signals.measuring))
            squares = [each.variance + each.mean**2 for each in spreads]
            before = [
                _Layer(weights, np.sqrt(sizes), importance)
                for weights, sizes, importance in zip(
                    self.backward.weights, squares[::2], squares[1::2], strict=True
                )
            ]
            layers = list(before)
            for index in reversed(self._boundaries):
                around = slice(max(index - 1, 0), index + 1)
                swap = partial(self._swap, stream, route, index, tuple(layers[around]))
                layers[around] = stream.once(f"boundary{index}", swap)
        return tuple(map(_Layer.rescaled, layers, self.backward.layers, before))

    def _swap(
        self, stream: Stream, route: str, index: int, layers: tuple[_Layer, ...]
    ) -> tuple[_Layer, ...]:
        signals, dtype = self._signals, self.backward.coefficients.dtype
        right = stream.once("right", partial(self._right_vectors, stream, route, index))
        if not (count := right.shape[1]):  # nothing is left to explain
            return layers
        left, squares = signals.run(stream, signals.gradient(index, right, sizes=True))
        left /= np.linalg.norm(left, axis=0)
        if not index:  # with no filter below, AᵀU is the right vectors themselves
            return (self._paired(index, layers[0], left, right, squares),)

        # The lower layer reads the inputs that the signal depends on,
        (lower, upper), below = layers, self.backward.layers[index - 1]
        rng = np.random.default_rng(split_seed(self.lift_seed, index - 1))
        entries = rng.standard_normal((lower.weights.taps, count, lower.weights.units), np.float32)
        columns, rows = lower.weakest(count), below.rows(lower.weights, entries.astype(dtype))
        lower = lower.swapped(columns, right, squares, rows, self.step)

        # and the upper one gets what of its output predicts the signal, paired with those units.
        reread = Reread(index - 1, below, lower.weights, columns)
        (paired,) = signals.run(stream, signals.pairing(index, left.astype(dtype), reread))
        paired = (paired / (np.abs(paired).max() or 1)).astype(dtype)
        (squares,) = signals.run(stream, signals.sizing(index, paired, reread))
        return lower, self._paired(index, upper, left, paired, squares)

    def _paired(
        self, index: int, layer: _Layer, left: np.ndarray, paired: np.ndarray, squares: np.ndarray
    ) -> _Layer:
        lift = self.backward.layers[index]
        entries = np.multiply.outer(lift.pairing(layer.weights), math.sqrt(len(left)) * left.T)
        rows = lift.rows(layer.weights, entries)
        return layer.swapped(layer.weakest(left.shape[1]), paired, squares, rows, self.step)

    def _right_vectors(self, stream: Stream, route: str, index: int) -> np.ndarray:
        lanczos, signals, formed = self._lanczos(index), self._signals, None
        if route == "dense":
            (formed,) = signals.run_on_device(stream, signals.gradient(index))
        steps = max(self.solver.max_passes // 2, 1) if self.solver.tolerance else _STEPS
        with client_threads(self._work(route, index)), stream.keeping(route) as keeper:
            operator = _Gradient(signals, stream, index, formed)
            pairs = lanczos.solve(operator, lanczos.start(stream.device), steps, keeper=keeper)
        vectors = pairs.vectors[:, : pairs.numerical_rank]
        return vectors.astype(self.backward.coefficients.dtype, order="C")

    @property
    def _signals(self) -> Signals:
        return Signals(self.backward, self.features)

    @property
    def _boundaries(self) -> range:
        return range(self.backward.lowest, len(self.backward.layers))

    def _lanczos(self, index: int) -> Lanczos:
        lower, upper = (self.backward.weights[i].basis for i in (max(index - 1, 0), index))
        columns, inputs = min(lower.shape[1], upper.shape[1]), len(lower)
        count = min(max(round(self.fraction * columns), 1), columns // LEAST_COLUMNS)
        rounding = max((8 * float(np.finfo(lower.dtype).eps)) ** 1.5, 1e-13)
        goal = Goal(count, "largest", self.solver.tolerance or 1e-2, None, rounding)
        block = min(count + 8, inputs)
        capacity = Lanczos.least_capacity(inputs, count, block)
        return Lanczos(goal, inputs, block, capacity, split_seed(self.solver_seed, index - 1))

    def _work(self, route: str, index: int) -> float:
        """Of a Lanczos step, in float32 operations."""
        lanczos, units = self._lanczos(index), self.backward.weights[index].units
        rows = 16 * lanczos.capacity + 8 * units * (route == "dense")
        return rows * lanczos.dimension * lanczos.block + 12 * lanczos.capacity**3

    def _plan(self, route: str, resources: Resources) -> Plan:
        backward, signals, dtype = self.backward, self._signals, self.backward.coefficients.dtype
        passes, held, work = [(signals.measuring, 1)], 0, 0.0
        steps = _STEPS * (4 if self.solver.tolerance else 1)
        for index in self._boundaries:
            lanczos, upper = self._lanczos(index), backward.weights[index]
            block, left, paired = (
                placeholder(rows, lanczos.block, dtype=dtype)
                for rows in (lanczos.dimension, upper.units, len(upper.basis))
            )
            if route == "dense":
                passes.append((signals.gradient(index), 1))
            else:
                passes.append((signals.gradient(index, block), steps))
                passes.append((signals.transposed(index, left), steps))
            passes.append((signals.gradient(index, block, sizes=True), 1))
            if index:
                lower = backward.layers[index - 1], backward.weights[index - 1]
                reread = Reread(index - 1, *lower, placeholder(lanczos.goal.rank, dtype=np.int64))
                passes.append((signals.pairing(index, left, reread), 1))
                passes.append((signals.sizing(index, paired, reread), 1))
            held = max(held, lanczos.nbytes + 32 * (upper.taps * left.size + paired.size))
            work += steps * self._work(route, index)
        seconds = rates.solver_seconds(work, steps * len(backward.layers), resources.device)
        return plan_passes(signals.streamed, passes, resources, Client(held, 0, seconds))
