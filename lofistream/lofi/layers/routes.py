"""Choosing how to find a filter's directions: the dense route or the matrix-free one."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lofistream.arrays.device import Array, Device
from lofistream.arrays.tile import Field, placeholder
from lofistream.engine import rates
from lofistream.engine.passes import Features, Pass, Statistic
from lofistream.engine.plan import Plan
from lofistream.engine.planner import Client, plan_passes
from lofistream.engine.resources import Resources
from lofistream.errors import BudgetError, InputError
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
    """The faster of the routes that fit. Only the dense one forms the features of a view.

    With `positions`, the filter is of the channels of the map that they make of `features`.
    """
    names = ["dense", "matrix-free"] if solver.route == "auto" else [solver.route]
    if not (layer.solve_rank or layer.rank):  # only u is needed
        names = ["matrix-free"]
    choices = tensor_core_choices(rule, features.fields["x"].dtype, resources)
    # Whoever asks for the dense route gets its own default tolerance, which TF32 cannot meet.
    tight = (solver.route, solver.tolerance, rule) == ("dense", None, "if faster")
    if tight or not (layer.solve_rank or layer.rank) or solver.max_passes == 1:
        choices = (False,)
    if contrasts:  # M squares the spread of the spectrum, which leaves TF32 too few digits
        choices, steps = (False,), max(solver.max_passes // 2, 1)
        solver = solver.model_copy(update={"max_passes": steps})
    routes, refusals = [], []
    for name, tensor_cores in itertools.product(names, choices):
        streamed, view = (features, View()) if name == "dense" else features.viewed()
        x = positions.row if positions else streamed.fields["x"]
        goal = _goal("matrix-free" if tensor_cores else name, x.dtype, layer, solver, contrasts)
        width, device = view.feature_count(x), resources.device
        for lanczos in _solvers(name, width, view, goal, layer, solver, seed, device):
            try:
                draft = (name, streamed, view, lanczos, tensor_cores, contrasts, positions)
                routes.append(_plan_route(*draft, layer, solver, resources, sequels(view, x)))
                break
            except BudgetError as error:
                refusals.append(error)
    if not routes:
        raise min(refusals, key=lambda error: error.needed)
    # A cap on passes that the matrix-free route is likely to hit is worth some time on the other.
    capped = [route.max_steps < _expected_steps(route.lanczos) for route in routes]
    times = [r.plan.estimate.seconds * (1 + 3 * c) + c for r, c in zip(routes, capped, strict=True)]
    return routes[times.index(min(times))]


def _goal(
    route: str,
    dtype: np.dtype,
    layer: LayerSettings,
    solver: SolverSettings,
    contrasts: Contrasts | None,
) -> Goal:
    tolerance, patience = (solver.tolerance, None) if solver.tolerance else _DEFAULT_GOALS[route]
    # Where M is formed, in float64, C's rounding is squared with C. In a streamed product it is
    # not, but lies mostly along the strongest directions, which soon leave the block.
    power = {"dense": 2, "matrix-free": 1.5}[route] if contrasts else 1
    rounding = max((8 * float(np.finfo(dtype).eps)) ** power, 1e-13)
    return Goal(layer.solve_rank or layer.given_rank, layer.order, tolerance, patience, rounding)


def _solvers(
    route: str,
    width: int,
    view: View,
    goal: Goal,
    layer: LayerSettings,
    solver: SolverSettings,
    seed: int,
    device: Device,
) -> list[Lanczos]:
    """Solvers in order of falling speed and memory."""
    rank = goal.rank
    most = rank + layer.linear  # one more direction stands in for a linear one that vanishes
    smallest = math.ceil(most / solver.max_passes) if route == "matrix-free" else 1
    # Half the rank resolves a decaying spectrum in about seven steps.
    best = max(16 if route == "dense" else 8, 4 * math.ceil(rank / 8))
    if device == "cuda":  # up to here, a product takes no longer than reading its rows
        best = 32 * math.ceil(best / 32)
    if type(view) is not View:  # a pass costs in proportion to its block, so narrower is cheaper
        best = max(4, math.ceil(rank / 2))
    blocks = [best, max(best // 2, 4), max(best // 8, 4)]
    if route == "dense" and width <= max(_DIRECT_WIDTH[device], 4 * rank):
        blocks.insert(0, width)
    solvers = []
    for wanted in [solver.block] if solver.block else blocks:
        block = min(max(wanted, smallest), width)
        least = Lanczos.least_capacity(width, most, block)
        roomy = min(width, max(least, most + 8 * block, min(most + 32 * block, 768)))
        if route == "matrix-free":  # the basis grows by one block a pass
            roomy = min(roomy, least + solver.max_passes * block)
        solvers += [Lanczos(goal, width, block, capacity, seed) for capacity in (roomy, least)]
    return solvers


def _plan_route(
    name: str,
    features: Features,
    view: View,
    lanczos: Lanczos,
    tensor_cores: bool,
    contrasts: Contrasts | None,
    positions: Positions | None,
    layer: LayerSettings,
    solver: SolverSettings,
    resources: Resources,
    sequels: list[Sequel],
) -> Route:
    width, block, steps = lanczos.dimension, lanczos.block, _expected_steps(lanczos)
    basis = min(lanczos.capacity, steps * block)
    work = 2 * (8 * width * basis * block + 6 * basis**3)  # float64
    linear, rank = first_order(view) if layer.linear else (), lanczos.goal.rank
    dtype, device = features.fields["x"].dtype, resources.device
    weighted, weighing = features.weighted(Weigh()), contrasts.maps if contrasts and linear else ()
    over = positions.over if positions else lambda work: work
    if name == "dense":
        passes = [(Pass((*linear, *quadratics(contrasts, width)), weighing), 1)]
        work, between = steps * (work + 4 * width**2 * max(block, 32)), lanczos.nbytes
        if contrasts:  # forming M, one C_a at a time, beside the sums
            work += contrasts.count * (2 * width + 400) * width**2
            between += 48 * width**2 + over(passes[0][0]).cost(weighted.fields).partial
        client = Client(between=between, seconds=rates.solver_seconds(work, steps, device))
        max_steps = 10_000
    else:
        vectors = placeholder(width, block, dtype=dtype)
        product = contrasts.fan_out(vectors, view) if contrasts else Product(vectors, view)
        together = bool(rank) and not (layer.linear and layer.deflate)
        max_steps = solver.max_passes - tensor_cores
        repeats = min(steps, max_steps) - together if rank else 0
        passes = [(Pass(linear + (product,) * together, weighing), 1), (Pass((product,)), repeats)]
        held = lanczos.nbytes
        if contrasts and rank:
            blocks = placeholder(contrasts.count, width, block, dtype=dtype)
            passes.append((Pass((contrasts.fan_in(blocks, view),)), repeats + together))
            held += (3 if layer.deflate else 2) * 8 * blocks.size
        client = Client(held, 0, rates.solver_seconds(repeats * work, repeats, device))
    if contrasts and linear:  # the SVD of Ê[w zᵀ], and then V₀
        client = replace(client, held=client.held + 48 * contrasts.count * width)
    exact = []
    if tensor_cores:  # the pass that checks them
        exact.append((Pass((Product(placeholder(width, rank + 1, dtype=dtype), view),)), 1))
    for sequel in sequels:
        (passes if sequel.rounds_too else exact).extend(sequel.passes)
        held, seconds = max(client.held, sequel.client.held), client.seconds + sequel.client.seconds
        client = Client(held, client.between, seconds)
    passes = [(replace(each, tensor_cores=tensor_cores), count) for each, count in passes]
    plan = plan_passes(weighted, [(over(p), n) for p, n in passes + exact], resources, client)
    plain_goal = _goal(name, dtype, layer, solver, contrasts)
    return Route(
        name, features, view, lanczos, max_steps, work, tensor_cores, plain_goal, plan, contrasts
    )


def _expected_steps(lanczos: Lanczos) -> int:
    """Seen at the default tolerance: 7 steps of block 64, 13 of block 8, and more in the bulk."""
    goal, block = lanczos.goal, lanczos.block
    steps = (5 if block >= 32 else 12) * max(1, math.log(goal.tolerance) / math.log(1e-2))
    return min(math.ceil(steps + 1.5 * goal.rank / block), math.ceil(lanczos.dimension / block))
