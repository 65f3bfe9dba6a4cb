"""Leading eigenvectors of L(B) = Ê[x (xᵀB) T(y)], on matrices B [feature, coordinate].

T(y) = Σ_a w_a(y) E_a for fixed symmetric `units` E_a. With one coordinate, L is Ê[w x xᵀ].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, to_device
from lofistream.arrays.tile import Fields, Tile, placeholder
from lofistream.engine import rates
from lofistream.engine.choosing import all_fitting, first_fitting
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources, client_threads
from lofistream.engine.stream import Stream
from lofistream.features.base import FeatureMap
from lofistream.features.views import View
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Eigenpairs, Lanczos
from lofistream.linalg.operator import SymmetricOperator
from lofistream.lofi.layers.routes import DENSE_STEPS, route_names, streamed_on
from lofistream.lofi.settings import SolverSettings
from lofistream.multiindex.whitening import Whitening
from lofistream.sums.moments import Product, Quadratic

SCALAR = np.ones((1, 1, 1))  # the units of a scalar weight
_TYPICAL_STEPS = 30  # weights with a long negative tail make for slow steps
_DIRECT_WIDTH = 256
_GOALS = {"matrix-free": (1e-2, 3e-3), "dense": (1e-4, 1e-3)}  # tolerance and patience
Passes = Sequence[tuple[Pass, int]]


def symmetric_units(rank: int) -> np.ndarray:
    """The units for which w is T's upper triangle, row by row."""
    rows, columns = np.triu_indices(rank)
    units, each = np.zeros((len(rows), rank, rank)), np.arange(len(rows))
    units[each, rows, columns] = units[each, columns, rows] = 1
    return units


def weight_matrices(w: Array, units: Array) -> Array:
    """T [row, coordinate, coordinate]."""
    return (w @ units.reshape(len(units), -1)).reshape(len(w), *units.shape[1:])


@dataclass(frozen=True)
class MatrixProduct(Product):
    """L(B) for each B of a block [feature, coordinate · column]."""

    units: Array = field(kw_only=True)

    def term(self, tile: Tile) -> Array:
        x = tile.flat()
        rows, weights = self.view.prepare(x), weight_matrices(tile["w"], self.units).astype(x.dtype)
        scores = self.view.times(rows, self._packed).reshape(len(x), weights.shape[1], -1)
        return self.view.transposed(rows, (weights @ scores).reshape(len(x), -1))

    def cost(self, fields: Fields) -> Cost:
        size = 12 * self.units[0].size + 8 * self.block.shape[1]
        return super().cost(fields) + Cost(traffic=8 * size, scratch=size)


@dataclass(frozen=True)
class _Applied:
    """A function of a block, as a SymmetricOperator."""

    function: Callable[[Array], Array]

    def __matmul__(self, block: Array) -> Array:
        return self.function(block)


@dataclass(frozen=True)
class Problem:
    weighing: tuple[FeatureMap, ...]  # which add w
    units: np.ndarray
    count: int  # of eigenvectors
    order: str = "largest"


@dataclass(frozen=True)
class Search:
    """A route, and how problems are solved on it."""

    name: str
    features: Features  # what its passes stream
    view: View
    solver: SolverSettings
    seed: int
    whitening: Whitening  # of x, whose features are only centred
    roomy: bool = True  # whether the Lanczos basis may grow well past its least size

    @property
    def width(self) -> int:
        """Of the white features, which eigenvectors are in."""
        return self.whitening.width(self._streamed_width)

    @property
    def _streamed_width(self) -> int:
        return self.view.feature_count(self.features.fields["x"])

    def scoring(self, directions: np.ndarray) -> FeatureMap:
        """From the streamed rows to their scores along white directions."""
        dtype = self.features.fields["x"].dtype
        return self.view.projection(self.whitening.outward(directions).astype(dtype, "C"))

    def solve(self, stream: Stream, problem: Problem, name: str) -> Eigenpairs:
        """Vectors are [feature · coordinate, direction]. `name` is that of its checkpoints."""
        units, root = to_device((problem.units, self.whitening.root), stream.device)
        if root is not None and self.name != "dense":  # no more digits than the rows' products keep
            root = root.astype(self.features.fields["x"].dtype)

        def streamed(block: Array) -> Array:
            work = Pass((self._product(block, units),), problem.weighing)
            return stream.run_on_device(work)[0]

        def formed(moments: list[Array], block: Array) -> Array:
            shape = (len(block), units.shape[1], -1)
            terms = (units[a] @ (c @ block).reshape(shape) for a, c in enumerate(moments))
            return sum(term.reshape(block.shape) for term in terms)

        def whitened(multiply: Callable[[Array], Array], block: Array) -> Array:
            flat = block.reshape(self.width, -1)  # [feature, coordinate · column]
            if root is None:
                return multiply(flat).reshape(block.shape)
            product = multiply(root @ flat.astype(root.dtype)).astype(root.dtype)
            return (root.T @ product).astype(block.dtype).reshape(block.shape)

        def compute() -> Eigenpairs:
            multiply: Callable[[Array], Array] = streamed
            if self.name == "dense":
                multiply = partial(formed, stream.run_on_device(_forming(problem)))
            return self.iterate(stream, _Applied(partial(whitened, multiply)), problem)

        return stream.once(f"{name}-{self.name}", compute)

    def iterate(self, stream: Stream, operator: SymmetricOperator, problem: Problem) -> Eigenpairs:
        lanczos = self.lanczos(problem)
        most = DENSE_STEPS if self.name == "dense" else self.solver.max_passes
        with client_threads(self.step_work(problem)), stream.keeping("lanczos") as keeper:
            return lanczos.solve(operator, lanczos.start(stream.device), most, keeper=keeper)

    def lanczos(self, problem: Problem) -> Lanczos:
        coordinates, dense = problem.units.shape[1], self.name == "dense"
        dimension = self.width * coordinates
        count = min(problem.count, dimension)
        asked, dtype = self.solver.tolerance, self.features.fields["x"].dtype
        tolerance, patience = (asked, None) if asked else _GOALS[self.name]
        goal = Goal(count, problem.order, tolerance, patience, 8 * float(np.finfo(dtype).eps))
        block = self.solver.block or max(8 // coordinates, 4, math.ceil(count / 2))
        block = max(block, math.ceil(count / self.solver.max_passes))
        block = dimension if dense and dimension <= _DIRECT_WIDTH else min(block, dimension)
        capacity = Lanczos.least_capacity(dimension, count, block) + 24 * block * self.roomy
        return Lanczos(goal, dimension, block, min(capacity, dimension), self.seed)

    def step_work(self, problem: Problem) -> float:
        """The solver's float32 operations from one product to the next."""
        lanczos = self.lanczos(problem)
        work = lanczos.step_work(_TYPICAL_STEPS // 2)
        matrices = len(problem.units) * (self.name == "dense") + 2 * bool(self.whitening.nbytes)
        return work + 4 * matrices * self.width * lanczos.dimension * max(lanczos.block, 32)

    def plan(self, problems: Sequence[Problem], further: Passes, resources: Resources) -> Plan:
        passes, held, between, seconds = list(further), 0, 0, 0.0
        for problem in problems:
            lanczos = self.lanczos(problem)
            steps = min(_TYPICAL_STEPS, math.ceil(lanczos.dimension / lanczos.block))
            work = steps * self.step_work(problem)
            seconds += rates.solver_seconds(work, steps, resources.device)
            if self.name == "dense":
                passes.append((_forming(problem), 1))
                between = max(between, lanczos.nbytes)
                continue
            block = placeholder(self._streamed_width, problem.units.shape[1] * lanczos.block)
            product = Pass((self._product(block, problem.units),), problem.weighing)
            passes.append((product, min(steps, self.solver.max_passes)))
            held = max(held, lanczos.nbytes)
        client = Client(held + 3 * self.whitening.nbytes // 2, between, seconds)
        return plan_passes(self.features, passes, resources, client)

    def _product(self, block: Array, units: Array) -> Statistic[Array]:
        block = block.astype(self.features.fields["x"].dtype, order="C")
        if units.size == 1:
            return Product(block, self.view)
        return MatrixProduct(block, self.view, units=units)


def _forming(problem: Problem) -> Pass:
    return Pass(tuple(map(Quadratic, range(len(problem.units)))), problem.weighing)


def choose_search(
    features: Features,
    whitening: Whitening,
    solver: SolverSettings,
    seed: int,
    plan: Callable[[Search], Plan],
) -> tuple[Search, Plan]:
    """The faster of the routes for which `plan` finds room."""
    centred = whitening.centred(features)

    def roomiest(name: str) -> tuple[Search, Plan]:
        search = Search(name, *streamed_on(name, centred), solver, seed, whitening)
        return first_fitting((search, replace(search, roomy=False)), lambda way: (way, plan(way)))

    fitting = all_fitting(route_names(solver.route), roomiest)
    return min(fitting, key=lambda pair: pair[1].estimate.seconds)


def unconverged(pairs: Eigenpairs) -> tuple[str, ...]:
    text = (
        f"The estimator did not converge in {pairs.steps} steps: {pairs.resolved} of "
        f"{len(pairs.values)} directions are resolved. Raise solver.max_passes."
    )
    return () if pairs.converged else (text,)
