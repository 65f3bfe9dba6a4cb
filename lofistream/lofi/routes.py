"""Choosing how to find a filter's directions: the dense route or the matrix-free one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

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
from lofistream.sums.moments import Linear, MeanSquare, Product, Quadratic

# Default tolerance and patience. Products with a formed matrix are cheap, so ask more of them.
_DEFAULT_GOALS = {"matrix-free": (1e-2, 3e-3), "dense": (1e-5, 1e-4)}
_DIRECT_WIDTH = 512


@dataclass(frozen=True)
class Sequel:
    """Passes that follow the solver's, and share its plan and caches."""

    passes: Sequence[tuple[Pass, int]]
    client: Client = Client()


@dataclass(frozen=True)
class Route:
    name: str
    features: Features  # what its passes stream
    view: View
    lanczos: Lanczos
    max_steps: int
    work: float  # the solver's float32 operations from one pass to the next
    plan: Plan


def first_order(view: View) -> tuple[Statistic[np.ndarray], ...]:
    return Linear(view), MeanSquare("x", view), MeanSquare("w")


def check_rank(rank: int, width: int, rows: int, setting: str) -> None:
    for limit, what in ((width, "features that it filters"), (rows, "rows")):
        if rank > limit:
            raise InputError(f"{setting} is {rank:,}, above the {limit:,} {what}. Lower it.")


def choose_route(
    features: Features,
    layer: LayerSettings,
    solver: SolverSettings,
    seed: int,
    resources: Resources,
    sequels: Callable[[View, Field], list[Sequel]] = lambda *_: [],
) -> Route:
    """The faster of the routes that fit. Only the dense one forms the features of a view."""
    names = ["dense", "matrix-free"] if solver.route == "auto" else [solver.route]
    if not (layer.solve_rank or layer.rank):  # only u is needed
        names = ["matrix-free"]
    routes, refusals = [], []
    for name in names:
        streamed, view = (features, View()) if name == "dense" else features.viewed()
        x = streamed.fields["x"]
        for lanczos in _solvers(name, features.fields["x"], view, layer, solver, seed):
            try:
                later = sequels(view, x)
                routes.append(
                    _plan_route(name, streamed, view, lanczos, layer, solver, resources, later)
                )
                break
            except BudgetError as error:
                refusals.append(error)
    if not routes:
        raise min(refusals, key=lambda error: error.needed)
    # A cap on passes that the matrix-free route is likely to hit is worth some time on the other.
    capped = [route.max_steps < _expected_steps(route.lanczos) for route in routes]
    times = [r.plan.estimate.seconds * (1 + 3 * c) + c for r, c in zip(routes, capped, strict=True)]
    return routes[times.index(min(times))]


def _solvers(
    route: str, x: Field, view: View, layer: LayerSettings, solver: SolverSettings, seed: int
) -> list[Lanczos]:
    """Solvers in order of falling speed and memory."""
    rank = layer.solve_rank or layer.rank or 0
    tolerance, patience = (solver.tolerance, None) if solver.tolerance else _DEFAULT_GOALS[route]
    rounding = max(8 * float(np.finfo(x.dtype).eps), 1e-13)
    goal = Goal(rank, layer.order, tolerance, patience, rounding)
    most = rank + layer.linear  # one more direction stands in for a linear one that vanishes
    smallest = math.ceil(most / solver.max_passes) if route == "matrix-free" else 1
    # Half the rank resolves a decaying spectrum in about seven steps.
    best = max(16 if route == "dense" else 8, 4 * math.ceil(rank / 8))
    if type(view) is not View:  # a pass costs in proportion to its block, so narrower is cheaper
        best = max(4, math.ceil(rank / 2))
    blocks = [best, max(best // 2, 4), max(best // 8, 4)]
    if route == "dense" and x.width <= max(_DIRECT_WIDTH, 4 * rank):
        blocks.insert(0, x.width)
    solvers = []
    for wanted in [solver.block] if solver.block else blocks:
        block = min(max(wanted, smallest), x.width)
        least = Lanczos.least_capacity(x.width, most, block)
        roomy = min(x.width, max(least, most + 8 * block, min(most + 32 * block, 768)))
        if route == "matrix-free":  # the basis grows by one block a pass
            roomy = min(roomy, least + solver.max_passes * block)
        solvers += [Lanczos(goal, x.width, block, capacity, seed) for capacity in (roomy, least)]
    return solvers


def _plan_route(
    name: str,
    features: Features,
    view: View,
    lanczos: Lanczos,
    layer: LayerSettings,
    solver: SolverSettings,
    resources: Resources,
    sequels: list[Sequel],
) -> Route:
    width, block, steps = lanczos.dimension, lanczos.block, _expected_steps(lanczos)
    basis = min(lanczos.capacity, steps * block)
    work = 2 * (8 * width * basis * block + 6 * basis**3)  # float64
    linear, rank = first_order(view) if layer.linear else (), lanczos.goal.rank
    if name == "dense":
        passes = [(Pass((*linear, Quadratic())), 1)]
        work = steps * (work + 4 * width**2 * max(block, 32))
        client, max_steps = Client(between=lanczos.nbytes, seconds=work / rates.CORE_FLOPS), 10_000
    else:
        product = Product(placeholder(width, block, dtype=features.fields["x"].dtype), view)
        together = bool(rank) and not (layer.linear and layer.deflate)
        repeats = min(steps, solver.max_passes) - together if rank else 0
        passes = [(Pass(linear + (product,) * together), 1), (Pass((product,)), repeats)]
        client = Client(held=lanczos.nbytes, seconds=repeats * work / rates.CORE_FLOPS)
        max_steps = solver.max_passes
    for sequel in sequels:
        passes += sequel.passes
        held, seconds = max(client.held, sequel.client.held), client.seconds + sequel.client.seconds
        client = Client(held, client.between, seconds)
    plan = plan_passes(features.weighted(Weigh()), passes, resources, client)
    return Route(name, features, view, lanczos, max_steps, work, plan)


def _expected_steps(lanczos: Lanczos) -> int:
    """Seen at the default tolerance: 7 steps of block 64, 13 of block 8, and more in the bulk."""
    goal, block = lanczos.goal, lanczos.block
    steps = (5 if block >= 32 else 12) * max(1, math.log(goal.tolerance) / math.log(1e-2))
    return min(math.ceil(steps + 1.5 * goal.rank / block), math.ceil(lanczos.dimension / block))
