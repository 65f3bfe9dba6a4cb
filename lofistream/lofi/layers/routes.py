"""Choosing how to find a filter's directions: the dense route or the matrix-free one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lofistream.arrays.device import Array
from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.choosing import all_fitting, first_fitting
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.errors import InputError
from lofistream.features.views import View
from lofistream.features.weights import Weigh
from lofistream.linalg.convergence import Goal
from lofistream.linalg.lanczos import Lanczos
from lofistream.lofi.settings import LayerSettings, SolverSettings
from lofistream.lofi.tensor_cores import Rule, tensor_core_choices
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.moments import Linear, MeanSquare, Product, Quadratic
from lofistream.sums.positions import Positions

# Default tolerance and patience. Products with a formed matrix are cheap, so ask more of them.
_DEFAULT_GOALS = {"matrix-free": (1e-2, 3e-3), "dense": (1e-5, 1e-4)}
_DIRECT_WIDTH = {"cpu": 512, "cuda": 1024}
DENSE_STEPS = 10_000  # the most, on a formed matrix
_Passes = list[tuple[Pass, int]]


@dataclass(frozen=True)
class Sequel:
    """Passes that follow the solver's, and share its plan and caches."""

    passes: Sequence[tuple[Pass, int]]
    client: Client = Client()
    rounds_too: bool = False  # whether they use tensor cores where the solver did


@dataclass(frozen=True)
class Route:
    name: str
    features: Features  # what its passes stream
    view: View
    lanczos: Lanczos
    max_steps: int
    work: float  # the solver's float32 operations from one pass to the next
    tensor_cores: bool
    plain_goal: Goal  # without them
    plan: Plan
    contrasts: Contrasts | None = None  # of vector labels, whose matrix is M in place of C

    def without_tensor_cores(self) -> "Route":
        lanczos = replace(self.lanczos, goal=self.plain_goal)
        return replace(self, lanczos=lanczos, tensor_cores=False)


def route_names(asked: str) -> tuple[str, ...]:
    return ("dense", "matrix-free") if asked == "auto" else (asked,)


def streamed_on(route: str, features: Features) -> tuple[Features, View]:
    """What a route's passes stream. Only the dense one forms the features of a view."""
    return (features, View()) if route == "dense" else features.viewed()


def first_order(view: View) -> tuple[Statistic[Array], ...]:
    return Linear(view), MeanSquare("x", view), MeanSquare("w")


def quadratics(contrasts: Contrasts | None, width: int) -> tuple[Statistic[Any], ...]:
    return contrasts.quadratics(width) if contrasts else (Quadratic(),)


def check_rank(rank: int, width: int, rows: int, setting: str, summed: str = "rows") -> None:
    for limit, what in ((width, "features that it filters"), (rows, summed)):
        if rank > limit:
            raise InputError(f"{setting} is {rank:,}, above the {limit:,} {what}. Lower it.")


def choose_route(
    features: Features,
    layer: LayerSettings,
    solver: SolverSettings,
    seed: int,
    resources: Resources,
    rule: Rule,
    sequels: Callable[[View, Field], list[Sequel]] = lambda *_: [],
    contrasts: Contrasts | None = None,
    positions: Positions | None = None,
) -> Route:
    """The faster of the routes that fit.

    With `positions`, the filter is of the channels of the map that they make of `features`.
    """
    if contrasts:  # a step is two passes
        solver = solver.model_copy(update={"max_passes": max(solver.max_passes // 2, 1)})
    problem = _Problem(features, layer, solver, seed, resources, sequels, contrasts, positions)
    ways = itertools.product(problem.route_names(), problem.tensor_core_choices(rule))
    return min(all_fitting(ways, lambda way: problem.route(*way)), key=_likely_seconds)


def _likely_seconds(route: Route) -> float:
    """A cap on passes that one route is likely to hit is worth some time on the other."""
    capped = route.max_steps < _expected_steps(route.lanczos)
    return route.plan.estimate.seconds * (1 + 3 * capped) + capped


def _expected_steps(lanczos: Lanczos) -> int:
    """Seen at the default tolerance: 7 steps of block 64, 13 of block 8, and more in the bulk."""
    goal, block = lanczos.goal, lanczos.block
    steps = (5 if block >= 32 else 12) * max(1, math.log(goal.tolerance) / math.log(1e-2))
    return min(math.ceil(steps + 1.5 * goal.rank / block), math.ceil(lanczos.dimension / block))


@dataclass(frozen=True)
class _Problem:
    """All that the routes to one filter have in common."""

    features: Features
    layer: LayerSettings
    solver: SolverSettings
    seed: int
    resources: Resources
    sequels: Callable[[View, Field], list[Sequel]]
    contrasts: Contrasts | None
    positions: Positions | None

    @property
    def _rank(self) -> int:
        return self.layer.solve_rank or self.layer.given_rank

    @property
    def _dtype(self) -> np.dtype:
        return self.features.fields["x"].dtype

    def route_names(self) -> tuple[str, ...]:
        """Without a rank only u is needed, and no matrix."""
        return route_names(self.solver.route) if self._rank else ("matrix-free",)

    def tensor_core_choices(self, rule: Rule) -> tuple[bool, ...]:
        solver = self.solver
        # Whoever asks for the dense route gets its own default tolerance, which TF32 cannot meet.
        tight = (solver.route, solver.tolerance, rule) == ("dense", None, "if faster")
        # M squares the spread of the spectrum, which leaves TF32 too few digits.
        if tight or self.contrasts or not self._rank or solver.max_passes == 1:
            return (False,)
        return tensor_core_choices(rule, self._dtype, self.resources)

    def route(self, name: str, tensor_cores: bool) -> Route:
        """With the fastest solver that fits."""
        streamed, view = streamed_on(name, self.features)
        x = self.positions.row if self.positions else streamed.fields["x"]
        weighted, sequels = streamed.weighted(Weigh()), self.sequels(view, x)
        dense = name == "dense"

        def planned(lanczos: Lanczos) -> Route:
            max_steps = DENSE_STEPS if dense else self.solver.max_passes - tensor_cores
            if dense:
                passes, client, work = self._dense(lanczos, weighted)
            else:
                passes, client, work = self._matrix_free(lanczos, view, max_steps)
            if self.contrasts and self.layer.linear:  # the SVD of Ê[w zᵀ], and then V₀
                size = 48 * self.contrasts.count * lanczos.dimension
                client = replace(client, held=client.held + size)
            exact = []
            if tensor_cores:  # the pass that checks them
                vectors = placeholder(lanczos.dimension, self._rank + 1, dtype=self._dtype)
                exact.append((Pass((Product(vectors, view),)), 1))
            for sequel in sequels:
                (passes if sequel.rounds_too else exact).extend(sequel.passes)
                held = max(client.held, sequel.client.held)
                client = replace(client, held=held, seconds=client.seconds + sequel.client.seconds)
            passes = [(replace(each, tensor_cores=tensor_cores), n) for each, n in passes] + exact
            passes = [(self._over(each), n) for each, n in passes]
            plan = plan_passes(weighted, passes, self.resources, client)
            return Route(
                name, streamed, view, lanczos, max_steps, work, tensor_cores, self._goal(name),
                plan, self.contrasts,
            )  # fmt: skip

        goal = self._goal("matrix-free" if tensor_cores else name)
        return first_fitting(self._solvers(goal, view.feature_count(x), view, dense), planned)

    def _goal(self, route: str) -> Goal:
        asked = self.solver.tolerance
        tolerance, patience = (asked, None) if asked else _DEFAULT_GOALS[route]
        # Where M is formed, in float64, C's rounding is squared with C. In a streamed product it is
        # not, but lies mostly along the strongest directions, which soon leave the block.
        power = {"dense": 2, "matrix-free": 1.5}[route] if self.contrasts else 1
        rounding = max((8 * float(np.finfo(self._dtype).eps)) ** power, 1e-13)
        return Goal(self._rank, self.layer.order, tolerance, patience, rounding)

    def _solvers(self, goal: Goal, width: int, view: View, dense: bool) -> Iterator[Lanczos]:
        """In order of falling speed and memory."""
        solver, rank, device = self.solver, goal.rank, self.resources.device
        most = rank + self.layer.linear  # one more stands in for a linear direction that vanishes
        smallest = 1 if dense else math.ceil(most / solver.max_passes)
        # Passes are scarce: half the rank resolves a decaying spectrum in about seven. On a formed
        # matrix in a CPU's memory, the basis costs more than the products, so both are kept small.
        cheap = dense and device == "cpu"
        best = 4 * max(math.ceil(rank / (16 if cheap else 8)), 1)
        if type(view) is View:  # up to these, a product takes little longer than reading its rows
            best = 32 * math.ceil(best / 32) if device == "cuda" else max(16 if dense else 8, best)
        blocks = [best, max(best // 2, 4), max(best // 8, 4)]
        if dense and width <= max(_DIRECT_WIDTH[device], 8 * rank):
            blocks.insert(0, width)
        for wanted in [solver.block] if solver.block else blocks:
            block = min(max(wanted, smallest), width)
            least = Lanczos.least_capacity(width, most, block)
            ample = 0 if cheap else min(most + 32 * block, 768)
            roomy = min(width, max(least, most + 8 * block, ample))
            if not dense:  # the basis grows by one block a pass
                roomy = min(roomy, least + solver.max_passes * block)
            for capacity in (roomy, least):
                yield Lanczos(goal, width, block, capacity, self.seed)

    def _dense(self, lanczos: Lanczos, weighted: Features) -> tuple[_Passes, Client, float]:
        """The passes, the solver's part, and its float32 operations between two passes."""
        width, contrasts, steps = lanczos.dimension, self.contrasts, _expected_steps(lanczos)
        forming = self._first_pass(View(), quadratics(contrasts, width))
        products = 4 * width**2 * max(lanczos.block, 32)
        work, between = steps * (lanczos.step_work(steps) + products), lanczos.nbytes
        if contrasts:  # forming M, one C_a at a time, beside the sums
            work += contrasts.count * (2 * width + 400) * width**2
            between += 48 * width**2 + self._over(forming).cost(weighted.fields).partial
        seconds = rates.solver_seconds(work, steps, self.resources.device)
        return [(forming, 1)], Client(between=between, seconds=seconds), work

    def _matrix_free(
        self, lanczos: Lanczos, view: View, max_steps: int
    ) -> tuple[_Passes, Client, float]:
        """As `_dense`."""
        contrasts, steps, held = self.contrasts, _expected_steps(lanczos), lanczos.nbytes
        vectors = placeholder(lanczos.dimension, lanczos.block, dtype=self._dtype)
        product = contrasts.fan_out(vectors, view) if contrasts else Product(vectors, view)
        together = bool(self._rank) and not (self.layer.linear and self.layer.deflate)
        repeats = min(steps, max_steps) - together if self._rank else 0
        passes = [(self._first_pass(view, (product,) * together), 1), (Pass((product,)), repeats)]
        if contrasts and self._rank:
            blocks = placeholder(contrasts.count, *vectors.shape, dtype=self._dtype)
            passes.append((Pass((contrasts.fan_in(blocks, view),)), repeats + together))
            held += (3 if self.layer.deflate else 2) * 8 * blocks.size
        work = lanczos.step_work(steps)
        seconds = rates.solver_seconds(repeats * work, repeats, self.resources.device)
        return passes, Client(held=held, seconds=seconds), work

    def _first_pass(self, view: View, second_order: tuple[Statistic[Any], ...]) -> Pass:
        if not self.layer.linear:
            return Pass(second_order)
        weighing = self.contrasts.maps if self.contrasts else ()
        return Pass(first_order(view) + second_order, weighing)

    def _over(self, work: Pass) -> Pass:
        return self.positions.over(work) if self.positions else work
