"""Moments and directions of data exactly as given: nothing is centred or scaled unless asked."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, Literal

import numpy as np
import xarray

from lofistream.data.labels import Encoded, Labels
from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.runner import Runner
from lofistream.engine.stream import Stream, run_once
from lofistream.errors import InputError, LofiWarning, suggest
from lofistream.features.affine import Cast, working_dtype
from lofistream.features.weights import Table, Weigh
from lofistream.lofi.labelling import fit_weights
from lofistream.lofi.layers.filter import Filter, find_filter
from lofistream.lofi.layers.routes import check_rank, choose_route
from lofistream.lofi.layers.task import LayerTask
from lofistream.lofi.rank.noise import NoiseTask
from lofistream.lofi.settings import LayerSettings, SolverSettings, WeightsName
from lofistream.lofi.tensor_cores import Precision, tensor_core_rule
from lofistream.naming import split_seed
from lofistream.settings import Natural, Settings
from lofistream.sums.contrasts import Contrasts
from lofistream.sums.moments import Linear, Quadratic
from lofistream.user_code import named_function

_WHERE = [field.name for field in fields(Execution)]


class _Options(Settings):
    """The keywords of `moments`, apart from those of `Execution`."""

    x: str = "x"
    y: str = "y"
    absent: Literal["error", "fill"] = "error"
    precision: Precision = "auto"
    weights: WeightsName = "raw"
    center: bool = False
    lift: dict[str, Any] | str | None = None
    seed: Natural = 0


def moments(data: Any, **options: Any) -> xarray.Dataset:
    """linear[feature] = Ê[y x] and quadratic[feature, feature2] = Ê[y x xᵀ], in one pass.

    `data` is a store's path, an xarray Dataset, or a pair (x, y) of NumPy, CuPy or Dask arrays.
    Rows are flattened. With y[sample, label], both gain a leading axis `label`.

    x, y: the arrays' names in a store or Dataset.
    weights, center: put "tanh" of y, or "module:function" of it, in its place; subtract the mean.
    lift, seed: first lift x, with a layer's keys: lift={"width": 2000}, lift="hermite" or
        lift={"lift": "hermite", "degree": 3}.
    precision: of the products; float32 by default, unless x needs float64. On a GPU, "tf32"
        is several times faster and keeps about three digits of each term.
    absent: "fill" reads a store's absent chunks as its fill value.
    client, cluster, memory, ...: where to run; see `Execution`.
    """
    execution, asked = _parsed(options, "moments")
    with _opened(data, execution, asked, "moments") as (features, runner):
        weigh = fit_weights(features.source, named_function(asked.weights), asked.center, runner)
        features = features.weighted(weigh)
        labels = features.fields["w"].width
        rounded = asked.precision == "tf32" and runner.resources.device == "cuda"
        work = Pass((Linear(), *map(Quadratic, range(labels))), tensor_cores=rounded)
        linear, *quadratic = run_once(features, work, runner, "summing the moments")
    axes: tuple[str, ...] = ("label",) if features.fields["y"].shape else ()
    matrices = _stacked(quadratic)
    return xarray.Dataset(
        {
            "linear": _variable(linear if axes else linear[0], *axes, "feature"),
            "quadratic": _variable(matrices if axes else matrices[0], *axes, "feature", "feature2"),
        },
        attrs={"rows": features.rows, **runner.progress.effort.since()},
    )


def directions(
    data: Any,
    rank: int,
    *,
    order: str | None = None,
    route: str = "auto",
    tolerance: float | None = None,
    max_passes: int = 200,
    block: int | None = None,
    null_draws: int = 0,
    **options: Any,
) -> xarray.Dataset:
    """The leading eigenpairs of C = Ê[y x xᵀ], by "magnitude" or the "largest" algebraic value.

    Returns vectors[feature, direction], eigenvalues and residuals ‖C v − λ v‖, with the attributes
    converged, resolved, numerical_rank, passes, route and tensor_cores. By default directions
    inside the noise bulk are not resolved from each other; a `tolerance` resolves every one to that
    share of its eigenvalue. `route` is "dense", "matrix-free" or "auto". On a GPU, TF32 is used
    and checked unless precision="float32". Other keywords are as for `moments`.

    With y[sample, label], the vectors are those of M = Σ_a C_a², and the eigenvalues M's roots.

    weights="learned" estimates the best weights from the rows, and takes the "largest" values.
    null_draws=19 tests each direction against null labels, at 5%. It adds p_values and edges, and
    the attributes significant (how many leading directions are real) and noise_edge.
    """
    execution, asked = _parsed(options, "directions")
    keys = {"rank": rank, "null_draws": null_draws} | ({"order": order} if order else {})
    layer = _filter_settings(keys, asked)
    solver = SolverSettings.parse(
        {"route": route, "tolerance": tolerance, "max_passes": max_passes, "block": block},
        "directions",
    )
    with _opened(data, execution, asked, "directions") as (features, runner):
        found = _filter(features, layer, solver, asked, runner)
    if doubt := found.doubt("The solver", "max_passes"):
        warnings.warn(doubt, LofiWarning, stacklevel=2)
    pairs = found.pairs
    dataset = xarray.Dataset(
        {
            "vectors": _variable(pairs.vectors, "feature", "direction"),
            "eigenvalues": _variable(pairs.values, "direction"),
            "residuals": _variable(pairs.residuals, "direction"),
        },
        attrs={
            "rows": features.rows,
            "converged": pairs.converged,
            "resolved": pairs.resolved,
            "numerical_rank": pairs.numerical_rank,
            "passes": found.passes,
            "route": found.route,
            "tensor_cores": found.tensor_cores,
            **runner.progress.effort.since(),
        },
    )
    if test := found.significance:
        dataset.update(
            {
                key: _variable(np.asarray(getattr(test, key)), "direction")
                for key in ("p_values", "edges")
            }
        )
        dataset.attrs |= {"significant": test.count, "noise_edge": test.edge}
    return dataset


def _variable(values: np.ndarray, *axes: str) -> xarray.Variable:
    """Without the fast path, xarray imports dask.array to inspect `values`: a third of a second."""
    return xarray.Variable(axes, values, fastpath=True)


def _stacked(matrices: list[np.ndarray]) -> np.ndarray:
    """Each is dropped from the list once it is copied: the budget has room for one set only."""
    if len(matrices) == 1:
        return matrices[0][None]
    stack = np.empty((len(matrices), *matrices[0].shape))
    while matrices:
        last = matrices.pop()
        stack[len(matrices)] = last
    return stack


def _parsed(options: dict[str, Any], caller: str) -> tuple[Execution, _Options]:
    known = {*_WHERE, *_Options.model_fields}
    for key in options.keys() - known:
        near = {*known, *SolverSettings.model_fields, "rank", "order", "null_draws"} - {key}
        raise InputError(f"{caller} has no keyword {key!r}. {suggest(key, sorted(near))}")
    execution = Execution(**{key: options.pop(key) for key in _WHERE if key in options})
    asked = _Options.parse(options, caller)
    if asked.weights == "auto":
        raise InputError(f'{caller} does not guess the task. Give weights="raw" or "tanh".')
    return execution, asked


@contextmanager
def _opened(
    data: Any, execution: Execution, asked: _Options, caller: str
) -> Iterator[tuple[Features, Runner]]:
    """The rows in the working precision, with any lift that was asked for."""
    source = open_data(data, asked.x, asked.y, absent=asked.absent)
    if source.fields["y"].dtype.kind not in "biuf":
        raise InputError(f"{caller} multiplies by y, but y holds text. Give numbers, such as ±1.")
    precision = working_dtype(source.fields["x"].dtype, asked.precision).name
    features = Features(source, (Cast(precision),))
    with execution.runner(source.device) as runner:
        if asked.lift is not None:
            keys = {"lift": asked.lift} if isinstance(asked.lift, str) else asked.lift
            settings = LayerSettings.parse({**keys, "rank": None}, f"{caller}: lift")
            activation = named_function(settings.activation)
            seed = split_seed(asked.seed, "lift", 0)
            task = LayerTask(0, settings, SolverSettings(), "raw", activation, seed, 0)
            features = features.then(*task.fit(features, runner).maps)
        yield features, runner


def _filter_settings(keys: dict[str, Any], asked: _Options) -> LayerSettings:
    weighing = {"weights": asked.weights, "center": asked.center}
    layer = LayerSettings.parse({**keys, **weighing, "linear": False}, "directions")
    if layer.rank == "auto":
        raise InputError(
            'directions has no prediction for rank="auto" to serve. Give a generous rank, and '
            "null_draws=19 to count the significant directions."
        )
    if layer.weights == "learned" and layer.null_draws:
        raise InputError(
            "Learned weights have seen the labels, so null_draws needs rows that are held out. "
            "Use a pipeline's layer, which does that."
        )
    return layer


def _filter(
    features: Features,
    layer: LayerSettings,
    solver: SolverSettings,
    asked: _Options,
    runner: Runner,
) -> Filter:
    """Unlike a pipeline's layer, it leaves vector labels unwhitened and projects nothing."""
    check_rank(layer.given_rank, features.fields["x"].width, features.rows, "rank")
    seed, labels = split_seed(asked.seed, "solver", 0), features.fields["y"].width
    contrasts = Contrasts(labels) if labels > 1 else None
    if layer.weights == "learned":
        weigh = _learned_weights(features, layer.given_rank, solver, seed, runner)
    elif contrasts and layer.order != "magnitude":
        raise InputError(f"order needs one label a row, but y has {labels}. Remove it.")
    else:
        weigh = fit_weights(features.source, named_function(layer.weights), layer.center, runner)
    rule = tensor_core_rule(asked.precision, solver.tolerance)
    route = choose_route(features, layer, solver, seed, runner.resources, rule, contrasts=contrasts)
    runner.progress.expect(route.plan.estimate.seconds)

    def solve(driver: Runner) -> Filter:
        with Stream(route.features.weighted(weigh), route.plan, driver) as stream:
            found = find_filter(stream, route, layer, driver.progress, "directions")
        if not layer.null_draws:
            return found
        driver.progress.step("directions: finding the noise edge from null labels")
        how = (layer.null_draws, layer.order, split_seed(seed, "null"))
        noise, pairs = NoiseTask(*how, tensor_cores=found.tensor_cores), found.pairs
        test = noise.test(features, weigh, pairs.values, pairs.vectors, driver, contrasts)
        return found.tested(test)

    return runner.drive(solve)


def _learned_weights(
    features: Features, rank: int, solver: SolverSettings, seed: int, runner: Runner
) -> Weigh:
    # SciPy's solvers are slow to import.
    from lofistream.multiindex.eigenvectors.weight_learning import Learning

    labels = Labels(features.fields["y"].shape)
    learning = Learning.for_filter(rank, labels, solver, seed)
    encoded = Features(Encoded(features.source, labels), features.maps)
    return Weigh(Table(*runner.drive(partial(learning.table, encoded))))
